/* Opens a part's manifest, segments and indexes. */
#include "store/part.h"

#include "store/peers.h"

sf_status sf_part_read_manifest(struct sf_volume *volume, const struct sf_commit *commit,
                                size_t rank, struct sf_part *part)
{
    *part = (struct sf_part){0};
    const struct sf_manifest_link *link = &commit->manifests[rank];
    SF_TRY(sf_manifest_read(volume, &link->name, commit->lacks_digests ? NULL : &link->digest,
                            &part->manifest, &part->manifest_bytes));
    return sf_resolve_peers(volume, &part->manifest);
}

/* This also bounds what a reader allocates by what the files really hold. */
static sf_status check_chunks_fit(const struct sf_part *part)
{
    const struct sf_manifest *manifest = &part->manifest;
    uint64_t room = 0;
    for (size_t i = 0; i < manifest->segment_count; i++)
        room += part->segments[i]->size;
    for (size_t i = 0; i < manifest->chunk_count; i++) {
        const struct sf_chunk *chunk = &manifest->chunks[i];
        const struct sf_segment *segment = part->segments[manifest->chunk_segments[i]];
        if (chunk->offset + chunk->stored_bytes > segment->size || chunk->stored_bytes > room)
            return sf_fail(SF_DAMAGED, "%s is cut short", segment->name);
        room -= chunk->stored_bytes;
    }
    return SF_OK;
}

sf_status sf_part_open(struct sf_volume *volume, const struct sf_commit *commit, size_t rank,
                       struct sf_part *part)
{
    SF_TRY(sf_part_read_manifest(volume, commit, rank, part));
    return sf_part_open_segments(volume, part);
}

sf_status sf_part_open_segments(struct sf_volume *volume, struct sf_part *part)
{
    size_t count = part->manifest.segment_count;
    part->segments = sf_allocate(count, sizeof(struct sf_segment *));
    part->indexes = sf_allocate(count, sizeof *part->indexes);
    SF_CHECK_MEMORY(part->segments && part->indexes);
    for (size_t i = 0; i < count; i++) {
        struct sf_name_text name = sf_name_format(&part->manifest.segments[i]);
        sf_status status = volume->ops->open(volume, name.text, &part->segments[i]);
        SF_TRY(status == SF_NOT_FOUND ? sf_fail(status, "%s is missing", name.text) : status);
        status = sf_index_read(part->segments[i], &part->indexes[i]);
        if (status != SF_DAMAGED)
            SF_TRY(status);
        sf_error_keep(&part->index_damage, status);
    }
    return check_chunks_fit(part);
}

void sf_part_close_segments(struct sf_part *part)
{
    for (size_t i = 0; part->segments && part->indexes && i < part->manifest.segment_count; i++) {
        sf_segment_close(part->segments[i]);
        free(part->indexes[i].chunks);
    }
    free(part->segments);
    free(part->indexes);
    part->segments = NULL;
    part->indexes = NULL;
}

void sf_part_close(struct sf_part *part)
{
    sf_part_close_segments(part);
    sf_manifest_free(&part->manifest);
    *part = (struct sf_part){0};
}

const struct sf_chunk *sf_part_indexed(const struct sf_part *part, size_t chunk)
{
    const struct sf_chunk *wanted = &part->manifest.chunks[chunk];
    const struct sf_index *index = &part->indexes[part->manifest.chunk_segments[chunk]];
    const struct sf_chunk *found =
        sf_find(wanted, index->chunks, index->count, sizeof *wanted, sf_chunk_order);
    return found && found->stored_bytes == wanted->stored_bytes && found->codec == wanted->codec &&
                   sf_digest_equal(found->digest, wanted->digest)
               ? found
               : NULL;
}

sf_status sf_part_check_indexes(const struct sf_part *part)
{
    SF_TRY(sf_error_raise(&part->index_damage));
    for (size_t i = 0; i < part->manifest.chunk_count; i++)
        if (!sf_part_indexed(part, i))
            return sf_fail(SF_DAMAGED, "%s is not the one that was committed",
                           part->segments[part->manifest.chunk_segments[i]]->name);
    return SF_OK;
}

struct sf_piece sf_part_piece(const struct sf_part *part, size_t chunk)
{
    size_t number = part->manifest.chunk_segments[chunk];
    const struct sf_index *index = &part->indexes[number];
    const struct sf_chunk *indexed = sf_part_indexed(part, chunk);
    return (struct sf_piece){
        .segment = part->segments[number],
        .segment_number = number,
        .chunk = part->manifest.chunks[chunk],
        .padding_bytes =
            indexed ? (uint32_t)sf_index_padding(index, (size_t)(indexed - index->chunks)) : 0,
    };
}
