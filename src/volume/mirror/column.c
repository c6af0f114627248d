/* Builds a column's index from the writes that pass through it. */
#include "volume/mirror/column.h"

enum { SPARE_ENTRIES = 120 };

/* Each write may end a chunk early. With more writes than there is room for, all is read back. */
uint64_t sf_column_stored_bytes(uint64_t data_bytes, uint64_t stripe_bytes)
{
    size_t entries = 2 * (data_bytes / sf_min(SF_CHUNK_BYTES, stripe_bytes)) + SPARE_ENTRIES;
    return sf_index_segment_bytes(&(struct sf_index){.count = entries, .data_bytes = data_bytes});
}

static size_t room_of(const struct sf_column *column)
{
    return sf_index_room(column->segment->size - column->data_bytes);
}

void sf_column_note(struct sf_column *column, pthread_mutex_t *lock, const struct sf_io *io)
{
    for (size_t at = 0; at < io->size; at += SF_CHUNK_BYTES) {
        struct sf_chunk chunk = {.offset = io->offset + at,
                                 .stored_bytes = (uint32_t)sf_min(SF_CHUNK_BYTES, io->size - at)};
        chunk.digest = sf_digest_of(io->data + at, chunk.stored_bytes);
        pthread_mutex_lock(lock);
        /* What is noted must be all since some moment, or a digest might be of older bytes. */
        if (column->written_count >= room_of(column) ||
            sf_grow(&column->written, column->written_count, &column->written_capacity,
                    sizeof chunk) != SF_OK)
            column->written_count = 0;
        else
            column->written[column->written_count++] = chunk;
        pthread_mutex_unlock(lock);
    }
}

static int offset_order(const void *a, const void *b)
{
    return SF_COMPARE(((const struct sf_chunk *)a)->offset, ((const struct sf_chunk *)b)->offset);
}

static uint64_t end_of(const struct sf_chunk *chunk)
{
    return chunk->offset + chunk->stored_bytes;
}

sf_status sf_column_shorten(struct sf_column *column, uint64_t data_bytes, uint64_t stripe_bytes)
{
    struct sf_segment *segment = column->segment;
    /* A server's client may have written past the new end. */
    for (size_t i = 0; i < column->written_count; i++)
        if (end_of(&column->written[i]) > data_bytes)
            column->written_count = 0;
    column->data_bytes = data_bytes;
    uint64_t size = sf_column_stored_bytes(data_bytes, stripe_bytes);
    return size == segment->size ? SF_OK : segment->volume->ops->shorten(segment, size);
}

/* Of two writes that overlap, it is not known which came last. */
static void forget_overlaps(struct sf_column *column)
{
    struct sf_chunk *all = column->written;
    size_t kept = 0;
    uint64_t reached = 0;
    sf_sort(all, column->written_count, sizeof *all, offset_order);
    for (size_t i = 0; i < column->written_count; i++) {
        struct sf_chunk chunk = all[i];
        if (chunk.offset >= reached &&
            (i + 1 == column->written_count || all[i + 1].offset >= end_of(&chunk)))
            all[kept++] = chunk;
        reached = sf_max(reached, end_of(&chunk));
    }
    column->written_count = kept;
}

static size_t count_chunks(const struct sf_column *column)
{
    size_t count = column->written_count;
    uint64_t at = 0;
    for (size_t i = 0; i < column->written_count; at = end_of(&column->written[i++]))
        count += sf_divide_up(column->written[i].offset - at, SF_CHUNK_BYTES);
    return count + sf_divide_up(column->data_bytes - at, SF_CHUNK_BYTES);
}

static sf_status fill_index(const struct sf_column *column, struct sf_index *index,
                            uint8_t **buffer)
{
    uint64_t at = 0;
    for (size_t i = 0, next = 0; i < index->count; at = end_of(&index->chunks[i++])) {
        uint64_t known_at =
            next < column->written_count ? column->written[next].offset : column->data_bytes;
        if (known_at == at && next < column->written_count) {
            index->chunks[i] = column->written[next++];
            continue;
        }
        size_t size = sf_min(SF_CHUNK_BYTES, known_at - at);
        if (!*buffer && !(*buffer = sf_allocate_for_io(SF_CHUNK_BYTES)))
            return sf_fail_memory();
        SF_TRY(sf_segment_read(column->segment, at, *buffer, size));
        index->chunks[i] =
            (struct sf_chunk){at, (uint32_t)size, SF_CODEC_NONE, sf_digest_of(*buffer, size)};
    }
    return SF_OK;
}

sf_status sf_column_seal(struct sf_column *column)
{
    forget_overlaps(column);
    if (count_chunks(column) > room_of(column))
        column->written_count = 0;
    struct sf_index index = {.count = count_chunks(column), .data_bytes = column->data_bytes};
    index.chunks = sf_allocate(index.count, sizeof *index.chunks);
    uint8_t *buffer = NULL;
    sf_status status = index.chunks ? fill_index(column, &index, &buffer) : sf_fail_memory();
    if (status == SF_OK)
        status = sf_index_seal(column->segment, &index);
    column->sealed = column->sealed_here = status == SF_OK;
    free(buffer);
    free(index.chunks);
    return status;
}
