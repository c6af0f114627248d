/*
 * The end of every segment, which lets it be checked alone.
 *
 *   | chunks, zeros between | entries, 32 bytes each | zeros | trailer, 64 bytes |
 *   0                       ^ data_bytes: a multiple of 4096       so is the size ^
 *
 *   entry:   u64 offset, u32 stored_bytes, u32 codec, digest
 *   trailer: "stillfrm", u64 version, u64 entry count, u64 data_bytes,
 *            digest from data_bytes up to the trailer, digest of the trailer up to here and
 *            the segment's name
 */
#pragma once

#include "base/bytes.h"
#include "base/util.h"
#include "volume/volume.h"

#define SF_CHUNK_BYTES SF_MIB
enum {
    SF_FORMAT_VERSION = 1,
    SF_CODEC_NONE = 0,
    SF_CODEC_FLOAT = 1, /* base/codec.h */
    SF_MAX_CHUNKS = 1 << 25,
    SF_CHUNK_ENTRY_BYTES = 32,
    SF_MAX_PADDING_BYTES = 2 * SF_IO_ALIGN
};

struct sf_chunk {
    uint64_t offset;
    uint32_t stored_bytes, codec;
    struct sf_digest digest; /* of the bytes before any codec */
};

static inline int sf_chunk_order(const void *a, const void *b)
{
    return SF_COMPARE(((const struct sf_chunk *)a)->offset, ((const struct sf_chunk *)b)->offset);
}

struct sf_index {
    struct sf_chunk *chunks; /* by rising offset, the first at 0 */
    size_t count;
    uint64_t data_bytes;
};

uint64_t sf_index_segment_bytes(const struct sf_index *index);

/* The most entries that fit in so many bytes after the data. */
size_t sf_index_room(uint64_t tail_bytes);

/* The index fills the segment from data_bytes on. The second then seals it. */
sf_status sf_index_write(struct sf_segment *segment, const struct sf_index *index);
sf_status sf_index_seal(struct sf_segment *segment, const struct sf_index *index);

/* On success the caller frees index->chunks. */
sf_status sf_index_read(struct sf_segment *segment, struct sf_index *index);

/* How many zeros follow chunk `number`. */
uint64_t sf_index_padding(const struct sf_index *index, size_t number);

/* Chunks that follow one another, and the aligned bytes that hold them and their padding. */
struct sf_span {
    size_t first, end;
    uint64_t offset, size;
};

/* From chunk `first`: as many as fit `most_bytes`, and at least one. */
struct sf_span sf_index_span(const struct sf_index *index, size_t first, uint64_t most_bytes);

/* Reads it as `io` says, and checks it. */
sf_status sf_span_read(struct sf_segment *segment, const struct sf_index *index,
                       const struct sf_span *span, struct sf_io io);

/* SF_DAMAGED unless the bytes at `data` match its digest; or if they are packed, their own. */
sf_status sf_chunk_check(const struct sf_segment *segment, const struct sf_chunk *chunk,
                         const uint8_t *data);

void sf_put_chunk(struct sf_encoder *out, const struct sf_chunk *chunk);
struct sf_chunk sf_get_chunk(struct sf_decoder *in);

#define sf_fail_newer(name)                                                                        \
    sf_fail(SF_UNSUPPORTED, "%s was written by a newer stillframe. Upgrade to read it", name)
