/* Writes and reads a segment as one piece. */
#include "volume/record.h"

static struct sf_index shape_of(size_t size)
{
    return (struct sf_index){.count = sf_divide_up(size, SF_CHUNK_BYTES),
                             .data_bytes = sf_align_up(size, SF_IO_ALIGN)};
}

uint64_t sf_record_stored_bytes(size_t size)
{
    struct sf_index index = shape_of(size);
    return size == 0 ? 0 : sf_index_segment_bytes(&index);
}

sf_status sf_record_fill(struct sf_segment *segment, const uint8_t *data, size_t size)
{
    struct sf_index index = shape_of(size);
    index.chunks = sf_allocate(index.count, sizeof *index.chunks);
    uint8_t *aligned = sf_allocate_for_io(size);
    sf_status status = index.chunks && aligned ? SF_OK : sf_fail_memory();
    if (status == SF_OK) {
        for (size_t i = 0; i < index.count; i++) {
            struct sf_chunk *chunk = &index.chunks[i];
            chunk->offset = i * SF_CHUNK_BYTES;
            chunk->stored_bytes = (uint32_t)sf_min(SF_CHUNK_BYTES, size - chunk->offset);
            chunk->digest = sf_digest_of(data + chunk->offset, chunk->stored_bytes);
        }
        memcpy(aligned, data, size);
        status = sf_segment_write(segment, 0, aligned, index.data_bytes);
    }
    if (status == SF_OK)
        status = sf_index_write(segment, &index);
    free(aligned);
    free(index.chunks);
    return status;
}

sf_status sf_record_write(struct sf_volume *volume, const char *name, const void *data, size_t size)
{
    struct sf_segment *segment;
    SF_TRY(volume->ops->create(volume, name, sf_record_stored_bytes(size), &segment));
    sf_status status = size == 0 ? SF_OK : sf_record_fill(segment, data, size);
    if (status == SF_OK)
        status = volume->ops->seal(segment);
    sf_segment_close(segment);
    return status;
}

static bool intact(const struct sf_index *index, const uint8_t *data, size_t *size)
{
    *size = 0;
    for (size_t i = 0; i < index->count; i++) {
        const struct sf_chunk *chunk = &index->chunks[i];
        if (chunk->offset != *size || chunk->codec != SF_CODEC_NONE ||
            !sf_digest_equal(chunk->digest, sf_digest_of(data + *size, chunk->stored_bytes)))
            return false;
        *size += chunk->stored_bytes;
    }
    return sf_all_zero(data + *size, index->data_bytes - *size);
}

sf_status sf_record_read_from(struct sf_segment *segment, size_t max_size, uint8_t **data,
                              size_t *size)
{
    if (segment->size > sf_record_stored_bytes(max_size))
        return sf_fail(SF_DAMAGED, "%s is larger than the limit of %s", segment->name,
                       sf_format_bytes(max_size).text);
    struct sf_index index;
    SF_TRY(sf_index_read(segment, &index));
    uint8_t *whole = sf_allocate_for_io(index.data_bytes);
    sf_status status =
        whole ? sf_segment_read(segment, 0, whole, index.data_bytes) : sf_fail_memory();
    if (status == SF_OK && !intact(&index, whole, size))
        status = sf_fail(SF_DAMAGED, "%s does not match its digest", segment->name);
    free(index.chunks);
    if (status == SF_OK)
        *data = whole;
    else
        free(whole);
    return status;
}

sf_status sf_record_read(struct sf_volume *volume, const char *name, size_t max_size,
                         uint8_t **data, size_t *size)
{
    struct sf_segment *segment;
    SF_TRY(volume->ops->open(volume, name, &segment));
    sf_status status = sf_record_read_from(segment, max_size, data, size);
    sf_segment_close(segment);
    return status;
}
