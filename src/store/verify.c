/* Reads every byte of a snapshot, and copies it if asked to. */
#include "store/verify.h"

#include "base/log.h"
#include "store/attempt.h"
#include "store/lineage.h"
#include "store/part.h"
#include "volume/record.h"

struct scan {
    struct sf_volume *volume;
    struct sf_catalog *from, *to; /* or NULL */
    struct sf_progress progress;
    bool *blemished; /* or NULL */
};

static bool is_known_intact(const struct sf_catalog *catalog, const struct sf_name *name)
{
    return catalog &&
           sf_find(name, catalog->intact, catalog->intact_count, sizeof *name, sf_name_order);
}

static sf_status note_intact(struct sf_catalog *catalog, const struct sf_name *name)
{
    if (!catalog || is_known_intact(catalog, name))
        return SF_OK;
    SF_TRY(
        sf_grow(&catalog->intact, catalog->intact_count, &catalog->intact_capacity, sizeof *name));
    size_t at = catalog->intact_count++;
    for (; at > 0 && sf_name_order(&catalog->intact[at - 1], name) > 0; at--)
        catalog->intact[at] = catalog->intact[at - 1];
    catalog->intact[at] = *name;
    return SF_OK;
}

static sf_status unpack_and_copy(void *copy, const struct sf_extent *extent)
{
    for (const struct sf_piece *at = extent->pieces; at < extent->pieces + extent->piece_count;
         at++) {
        const uint8_t *data = sf_extent_chunk(extent, at);
        if (!at->unchecked)
            SF_TRY(sf_unpack(extent->unpacker, at->segment, &at->chunk,
                             sf_codec_size(data, at->chunk.stored_bytes), &data));
    }
    sf_status status = copy ? sf_segment_transfer(copy, sf_extent_io(extent, true)) : SF_OK;
    return status == SF_NOT_FOUND ? SF_IO : status;
}

/* It marks a failure as the destination's, so that it is never taken for damage to the source. */
static sf_status at_destination(const struct scan *scan, sf_status status)
{
    if (status != SF_OK)
        sf_error_prefix("cannot copy to %s", scan->to->volume->location);
    return status == SF_NOT_FOUND ? SF_IO : status;
}

/* Sets `needed` unless the destination has the segment; clears away a copy that was cut off. */
static sf_status make_way(const struct scan *scan, const struct sf_name *name, bool *needed)
{
    *needed = !sf_catalog_has(scan->to, name, true);
    if (!*needed || !sf_catalog_has(scan->to, name, false))
        return SF_OK;
    struct sf_volume *volume = scan->to->volume;
    return at_destination(scan, volume->ops->remove(volume, sf_name_format(name).text, false));
}

/* With `used`, a flag for each chunk, it checks only those. */
static sf_status read_segment(const struct scan *scan, struct sf_segment *segment,
                              const struct sf_index *index, const bool *used,
                              struct sf_segment *copy)
{
    struct sf_fetch fetch = {.pieces = sf_allocate(index->count, sizeof *fetch.pieces),
                             .deliver = unpack_and_copy,
                             .context = copy,
                             .progress = scan->progress};
    SF_CHECK_MEMORY(fetch.pieces);
    for (size_t i = 0; i < index->count; i++)
        if (!used || used[i] || copy)
            fetch.pieces[fetch.piece_count++] =
                (struct sf_piece){.segment = segment,
                                  .unchecked = used && !used[i],
                                  .chunk = index->chunks[i],
                                  .padding_bytes = (uint32_t)sf_index_padding(index, i)};
    sf_status status = sf_fetch_run(&fetch);
    free(fetch.pieces);
    if (status == SF_OK && fetch.dirty_padding)
        return sf_fail(SF_DAMAGED, "the padding of %s is damaged", segment->name);
    return status;
}

/* After damage was found: reads it again, and minds only the chunks that the part names. */
static sf_status read_used(const struct scan *scan, const struct sf_part *part, size_t number,
                           struct sf_segment *copy)
{
    const struct sf_index *index = &part->indexes[number];
    struct sf_error damage = {0};
    sf_error_keep(&damage, SF_DAMAGED);
    bool *used = sf_allocate(index->count, sizeof *used);
    SF_CHECK_MEMORY(used);
    size_t count = 0;
    for (size_t i = 0; i < part->manifest.chunk_count; i++) {
        if (part->manifest.chunk_segments[i] == number) {
            used[sf_part_indexed(part, i) - index->chunks] = true;
            count++;
        }
    }
    sf_status status = count < index->count
                           ? read_segment(scan, part->segments[number], index, used, copy)
                           : sf_error_raise(&damage);
    free(used);
    SF_TRY(status);
    sf_warn("%s, in a part that this snapshot does not use. Check the drive", damage.message);
    if (scan->blemished)
        *scan->blemished = true;
    return SF_OK;
}

/* A bucket may finish a killed job's upload of this very file while it is being copied. */
static sf_status seal_copy(struct sf_segment *copy, const struct sf_index *index, bool *made)
{
    struct sf_volume *volume = copy->volume;
    sf_status status = sf_index_seal(copy, index);
    *made = status == SF_OK;
    return status == SF_EXISTS && volume->in_bucket && !volume->redundant
               ? sf_volume_look_for(volume, copy->name)
               : status;
}

static sf_status scan_segment(const struct scan *scan, const struct sf_part *part, size_t number)
{
    struct sf_segment *segment = part->segments[number];
    struct sf_segment *copy = NULL;
    const struct sf_name *name = &part->manifest.segments[number];
    bool needed = false;
    if (scan->to)
        SF_TRY(make_way(scan, name, &needed));
    if (!needed && is_known_intact(scan->from, name))
        return SF_OK;
    if (needed) {
        struct sf_volume *volume = scan->to->volume;
        SF_TRY(
            at_destination(scan, volume->ops->create(volume, segment->name, segment->size, &copy)));
    }
    sf_status status = read_segment(scan, segment, &part->indexes[number], NULL, copy);
    bool whole = status == SF_OK;
    if (status == SF_DAMAGED)
        status = read_used(scan, part, number, copy);
    if (status == SF_OK && copy)
        status = at_destination(scan, seal_copy(copy, &part->indexes[number], &needed));
    sf_segment_close(copy);
    if (status != SF_OK || !whole)
        return status;
    SF_TRY(note_intact(scan->from, name));
    return note_intact(needed ? scan->to : NULL, name);
}

static sf_status scan_part(const struct scan *scan, const struct sf_part *part,
                           const struct sf_name *name)
{
    const struct sf_manifest *manifest = &part->manifest;
    SF_TRY(sf_part_check_indexes(part));
    /* A segment that another rank wrote is read with that rank's part. */
    for (size_t i = 0; i < manifest->segment_count; i++)
        if (manifest->segments[i].rank == name->rank)
            SF_TRY(scan_segment(scan, part, i));
    if (!scan->to)
        return SF_OK;
    bool needed;
    SF_TRY(make_way(scan, name, &needed));
    return needed
               ? at_destination(scan, sf_record_write(scan->to->volume, sf_name_format(name).text,
                                                      manifest->text, part->manifest_bytes))
               : SF_OK;
}

static sf_status scan_parts(const struct scan *scan, const struct sf_commit *commit)
{
    for (size_t rank = 0; rank < commit->manifest_count; rank++) {
        struct sf_part part;
        sf_status status = sf_part_open(scan->volume, commit, rank, &part);
        if (status == SF_OK)
            status = scan_part(scan, &part, &commit->manifests[rank].name);
        sf_part_close(&part);
        SF_TRY(status);
    }
    return SF_OK;
}

sf_status sf_copy_parts(struct sf_volume *from, const struct sf_commit *commit,
                        struct sf_catalog *to)
{
    return scan_parts(&(struct scan){.volume = from, .to = to}, commit);
}

/*
 * A job that began at the destination would take a commit that it never resumed from into its
 * history.
 */
static sf_status check_no_job_began(struct sf_catalog *to)
{
    uint32_t before = sf_own_attempt(to);
    SF_TRY(sf_catalog_refresh(to));
    return sf_own_attempt(to) > before
               ? sf_fail(SF_EXISTS,
                         "a job has begun to write there. Stop it, or copy to a new location")
               : SF_OK;
}

static sf_status scan_snapshot(const struct scan *scan, const struct sf_commit *commit)
{
    SF_TRY(scan_parts(scan, commit));
    if (!scan->to)
        return SF_OK;
    bool needed;
    SF_TRY(make_way(scan, &(struct sf_name){.kind = SF_KIND_COMMIT, .id = commit->id}, &needed));
    if (!needed)
        return SF_OK;
    SF_TRY(at_destination(scan, check_no_job_began(scan->to)));
    SF_TRY(at_destination(scan, sf_commit_write(scan->to->volume, commit)));
    SF_TRY(at_destination(scan, sf_mark_committed(scan->to, commit->id.attempt)));
    return at_destination(scan, sf_catalog_refresh(scan->to));
}

static sf_status scan_listed(struct sf_catalog *from, struct sf_listed *listed,
                             struct sf_catalog *to, struct sf_progress progress)
{
    SF_TRY(sf_catalog_load(from, listed));
    if (listed->status != SF_OK)
        return SF_OK;
    struct scan scan = {.volume = from->volume,
                        .from = from,
                        .to = to,
                        .progress = progress,
                        .blemished = &listed->blemished};
    return sf_catalog_blame(from, listed, scan_snapshot(&scan, listed->commit));
}

sf_status sf_verify(struct sf_catalog *catalog, struct sf_listed *listed,
                    struct sf_progress progress)
{
    return scan_listed(catalog, listed, NULL, progress);
}

static sf_status check_copy(struct sf_catalog *to, struct sf_id id, struct sf_progress progress,
                            bool *intact)
{
    struct sf_listed copy = {.id = id};
    sf_status status = sf_verify(to, &copy, progress);
    *intact = copy.status == SF_OK;
    sf_commit_free(copy.commit);
    free(copy.problem);
    return status;
}

/* Other snapshots may share a segment, so one goes only if it is damaged itself. */
static sf_status remove_if_unfit(struct sf_catalog *to, const struct sf_name *name, bool shared)
{
    struct sf_volume *volume = to->volume;
    struct sf_name_text file = sf_name_format(name);
    struct sf_segment *segment = NULL;
    struct sf_index index = {0};
    sf_status status = shared ? volume->ops->open(volume, file.text, &segment) : SF_DAMAGED;
    if (status == SF_OK)
        status = sf_index_read(segment, &index);
    if (status == SF_OK)
        status = read_segment(&(struct scan){.volume = volume}, segment, &index, NULL, NULL);
    free(index.chunks);
    sf_segment_close(segment);
    return status == SF_DAMAGED || status == SF_NOT_FOUND
               ? volume->ops->remove(volume, file.text, true)
               : status;
}

static bool others_name(const struct sf_catalog *catalog, struct sf_id id,
                        const struct sf_name *name)
{
    for (size_t i = 0; name->kind == SF_KIND_DATA && i < catalog->snapshot_count; i++) {
        const struct sf_commit *commit = catalog->snapshots[i].commit;
        for (size_t j = 0; commit && sf_id_order(commit->id, id) != 0 && j < commit->segment_count;
             j++)
            if (sf_name_order(&commit->segments[j], name) == 0)
                return true;
    }
    return false;
}

static sf_status replace_copy(struct sf_catalog *from, struct sf_listed *listed,
                              struct sf_catalog *to, struct sf_progress progress)
{
    /* A damaged copy is still worth more than none. */
    SF_TRY(sf_verify(from, listed, progress));
    if (listed->status != SF_OK)
        return SF_OK;
    SF_TRY(sf_catalog_load_all(to));
    for (size_t i = 0; i < sf_commit_file_count(listed->commit); i++) {
        struct sf_name name = sf_commit_file(listed->commit, i);
        SF_TRY(remove_if_unfit(to, &name, others_name(to, listed->id, &name)));
    }
    SF_TRY(sf_catalog_refresh(to));
    return scan_listed(from, listed, to, progress);
}

sf_status sf_copy(struct sf_catalog *from, struct sf_listed *listed, struct sf_catalog *to,
                  struct sf_progress progress, enum sf_copy_outcome *outcome)
{
    *outcome = SF_COPY_MADE;
    SF_TRY(sf_catalog_load(from, listed));
    if (listed->status != SF_OK)
        return SF_OK;
    bool any_there = false;
    for (size_t i = 0; i < sf_commit_file_count(listed->commit); i++) {
        struct sf_name name = sf_commit_file(listed->commit, i);
        bool there = sf_catalog_has(to, &name, true);
        any_there |= there;
        if (there && name.kind == SF_KIND_COMMIT)
            *outcome = SF_COPY_PRESENT;
    }
    if (*outcome == SF_COPY_MADE)
        SF_TRY(scan_listed(from, listed, to, progress));
    if (!any_there || listed->status != SF_OK)
        return SF_OK;
    bool intact;
    SF_TRY(check_copy(to, listed->id, progress, &intact));
    if (intact)
        return SF_OK;
    *outcome = SF_COPY_REPLACED;
    return replace_copy(from, listed, to, progress);
}
