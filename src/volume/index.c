/* Writes and checks the index at the end of a segment. */
#include "volume/index.h"

#include "base/codec.h"

#define MAGIC UINT64_C(0x6d72666c6c697473)
/* The size is limited, or any client could make a server take gigabytes. */
#define MAX_SERVED_INDEX_BYTES (32 * SF_MIB)
enum { TRAILER_BYTES = 64, DIGEST_BYTES = 16, SPARE_ENTRIES = 128 };

void sf_put_chunk(struct sf_encoder *out, const struct sf_chunk *chunk)
{
    sf_put_u64(out, chunk->offset);
    sf_put_u32(out, chunk->stored_bytes);
    sf_put_u32(out, chunk->codec);
    sf_put_digest(out, chunk->digest);
}

struct sf_chunk sf_get_chunk(struct sf_decoder *in)
{
    struct sf_chunk chunk;
    chunk.offset = sf_get_u64(in);
    chunk.stored_bytes = sf_get_u32(in);
    chunk.codec = sf_get_u32(in);
    chunk.digest = sf_get_digest(in);
    in->failed |= chunk.offset > INT64_MAX / 2 || chunk.stored_bytes == 0 ||
                  chunk.stored_bytes > SF_CHUNK_BYTES;
    return chunk;
}

static size_t tail_bytes(size_t count)
{
    return sf_align_up(count * SF_CHUNK_ENTRY_BYTES + TRAILER_BYTES, SF_IO_ALIGN);
}

uint64_t sf_index_segment_bytes(const struct sf_index *index)
{
    return index->data_bytes + tail_bytes(index->count);
}

/* Wraps to a huge number if the chunk runs into what follows it. */
uint64_t sf_index_padding(const struct sf_index *index, size_t number)
{
    const struct sf_chunk *chunk = &index->chunks[number];
    uint64_t next = number + 1 < index->count ? chunk[1].offset : index->data_bytes;
    return next - chunk->offset - chunk->stored_bytes;
}

/* With the name in it, a file that is whole but is another's counts as damaged. */
static struct sf_digest digest_of_trailer(const uint8_t *trailer, const char *name)
{
    uint8_t bytes[TRAILER_BYTES + SF_SEGMENT_NAME_BYTES];
    size_t length = strlen(name);
    memcpy(bytes, trailer, TRAILER_BYTES - DIGEST_BYTES);
    memcpy(bytes + TRAILER_BYTES - DIGEST_BYTES, name, length + 1);
    return sf_digest_of(bytes, TRAILER_BYTES - DIGEST_BYTES + length);
}

size_t sf_index_room(uint64_t bytes)
{
    return (bytes - TRAILER_BYTES) / SF_CHUNK_ENTRY_BYTES;
}

sf_status sf_index_write(struct sf_segment *segment, const struct sf_index *index)
{
    size_t size = segment->size - index->data_bytes;
    struct sf_encoder out = {.data = sf_allocate_for_io(size), .capacity = size};
    SF_CHECK_MEMORY(out.data);
    for (size_t i = 0; i < index->count; i++)
        sf_put_chunk(&out, &index->chunks[i]);
    size_t trailer = out.size = size - TRAILER_BYTES;
    sf_put_u64(&out, MAGIC);
    sf_put_u64(&out, SF_FORMAT_VERSION);
    sf_put_u64(&out, index->count);
    sf_put_u64(&out, index->data_bytes);
    sf_put_digest(&out, sf_digest_of(out.data, trailer));
    sf_put_digest(&out, digest_of_trailer(out.data + trailer, segment->name));
    sf_status status = sf_segment_write(segment, index->data_bytes, out.data, size);
    free(out.data);
    return status;
}

sf_status sf_index_seal(struct sf_segment *segment, const struct sf_index *index)
{
    SF_TRY(sf_index_write(segment, index));
    return segment->volume->ops->seal(segment);
}

static sf_status read_trailer(struct sf_segment *segment, struct sf_index *index,
                              struct sf_digest *entries_digest)
{
    if (segment->size == 0 || segment->size % SF_IO_ALIGN != 0)
        return sf_fail(SF_DAMAGED, "%s has the wrong length", segment->name);
    _Alignas(SF_IO_ALIGN) uint8_t page[SF_IO_ALIGN];
    SF_TRY(sf_segment_read(segment, segment->size - sizeof page, page, sizeof page));

    const uint8_t *trailer = page + sizeof page - TRAILER_BYTES;
    struct sf_decoder in = {.at = trailer, .left = TRAILER_BYTES};
    uint64_t magic = sf_get_u64(&in);
    uint64_t version = sf_get_u64(&in);
    index->count = sf_get_u64(&in);
    index->data_bytes = sf_get_u64(&in);
    *entries_digest = sf_get_digest(&in);
    struct sf_digest stored = sf_get_digest(&in);
    if (magic != MAGIC || !sf_digest_equal(stored, digest_of_trailer(trailer, segment->name)))
        return sf_fail(SF_DAMAGED, "the end of %s is cut off, damaged or another file's",
                       segment->name);
    if (version != SF_FORMAT_VERSION)
        return sf_fail_newer(segment->name);
    if (index->count > SF_MAX_CHUNKS || index->data_bytes >= segment->size ||
        index->data_bytes % SF_IO_ALIGN != 0 || sf_index_segment_bytes(index) > segment->size ||
        segment->size - index->data_bytes >
            tail_bytes(sf_min(SF_MAX_CHUNKS,
                              SPARE_ENTRIES + index->data_bytes / SF_IO_ALIGN * 2 + index->count)))
        return sf_fail(SF_DAMAGED, "%s has the wrong length", segment->name);
    return SF_OK;
}

static bool decode_entries(const uint8_t *tail, struct sf_index *index)
{
    struct sf_decoder in = {.at = tail, .left = index->count * SF_CHUNK_ENTRY_BYTES};
    for (size_t i = 0; i < index->count; i++)
        index->chunks[i] = sf_get_chunk(&in);
    for (size_t i = 0; i < index->count; i++)
        in.failed |= sf_index_padding(index, i) > SF_MAX_PADDING_BYTES;
    return !in.failed && (index->count > 0 ? index->chunks[0].offset : index->data_bytes) == 0;
}

sf_status sf_index_read(struct sf_segment *segment, struct sf_index *index)
{
    struct sf_index found;
    struct sf_digest expected;
    SF_TRY(read_trailer(segment, &found, &expected));
    size_t size = segment->size - found.data_bytes;
    if (segment->volume->served && size > MAX_SERVED_INDEX_BYTES)
        return sf_fail(SF_UNSUPPORTED,
                       "%s has over a million chunks, too many for a server to check. Use "
                       "`stillframe cp` to read it all",
                       segment->name);
    uint8_t *tail = aligned_alloc(SF_IO_ALIGN, size);
    found.chunks = sf_allocate(found.count, sizeof *found.chunks);
    sf_status status = tail && found.chunks ? sf_segment_read(segment, found.data_bytes, tail, size)
                                            : sf_fail_memory();
    if (status == SF_OK && !(sf_digest_equal(expected, sf_digest_of(tail, size - TRAILER_BYTES)) &&
                             decode_entries(tail, &found)))
        status = sf_fail(SF_DAMAGED, "the index of %s is damaged", segment->name);
    free(tail);
    if (status == SF_OK)
        *index = found;
    else
        free(found.chunks);
    return status;
}

static uint64_t end_of(const struct sf_index *index, size_t number)
{
    return sf_align_up(number + 1 < index->count ? index->chunks[number + 1].offset
                                                 : index->data_bytes,
                       SF_IO_ALIGN);
}

struct sf_span sf_index_span(const struct sf_index *index, size_t first, uint64_t most_bytes)
{
    struct sf_span span = {first, first + 1,
                           index->chunks[first].offset / SF_IO_ALIGN * SF_IO_ALIGN, 0};
    while (span.end < index->count && end_of(index, span.end) - span.offset <= most_bytes)
        span.end++;
    span.size = end_of(index, span.end - 1) - span.offset;
    return span;
}

sf_status sf_chunk_check(const struct sf_segment *segment, const struct sf_chunk *chunk,
                         const uint8_t *data)
{
    if (chunk->codec > SF_CODEC_FLOAT)
        return sf_fail_newer(segment->name);
    if (chunk->codec == SF_CODEC_FLOAT
            ? sf_codec_intact(data, chunk->stored_bytes)
            : sf_digest_equal(chunk->digest, sf_digest_of(data, chunk->stored_bytes)))
        return SF_OK;
    return sf_fail(SF_DAMAGED, "the chunk at byte %" PRIu64 " of %s does not match its digest",
                   chunk->offset, segment->name);
}

sf_status sf_span_read(struct sf_segment *segment, const struct sf_index *index,
                       const struct sf_span *span, struct sf_io io)
{
    io.offset = span->offset;
    io.size = span->size;
    SF_TRY(sf_segment_transfer(segment, io));
    for (size_t i = span->first; i < span->end; i++) {
        const struct sf_chunk *chunk = &index->chunks[i];
        const uint8_t *data = io.data + (chunk->offset - span->offset);
        SF_TRY(sf_chunk_check(segment, chunk, data));
        if (!sf_all_zero(data + chunk->stored_bytes, sf_index_padding(index, i)))
            return sf_fail(SF_DAMAGED, "the padding of %s is damaged", segment->name);
    }
    return SF_OK;
}
