/* Reading chunks at the drive's speed: several threads each read, check and pass on an extent. */
#pragma once

#include "store/read_ahead.h"
#include "store/unpacker.h"

/* A chunk to read, and the part of it that the caller wants somewhere. */
struct sf_piece {
    struct sf_segment *segment;
    struct sf_chunk chunk;
    uint32_t padding_bytes; /* zeros known to follow it */
    uint32_t whole_bytes;   /* of the chunk, unpacked */
    uint32_t skip_bytes, size_bytes;
    uint8_t *to;
    struct sf_device *device;  /* NULL for the host */
    struct sf_digest expected; /* of that part, for the caller to fill and use */
    size_t segment_number;
    bool unchecked; /* it is only carried along */
};

/* For two pieces of one segment. */
bool sf_pieces_share_chunk(const struct sf_piece *a, const struct sf_piece *b);

/* Aligned bytes of one segment, in which the chunk of every piece has been checked. */
struct sf_extent {
    uint64_t offset;
    size_t size;
    struct sf_region *buffer; /* that starts with them */
    struct sf_unpacker *unpacker;
    struct sf_piece *pieces;
    size_t piece_count;
};

static inline const uint8_t *sf_extent_chunk(const struct sf_extent *extent,
                                             const struct sf_piece *piece)
{
    return extent->buffer->data + (piece->chunk.offset - extent->offset);
}

static inline struct sf_io sf_extent_io(const struct sf_extent *extent, bool write)
{
    return (struct sf_io){.write = write,
                          .data = extent->buffer->data,
                          .offset = extent->offset,
                          .size = extent->size,
                          .region = extent->buffer};
}

struct sf_progress {
    void (*advance)(void *context, uint64_t bytes); /* or NULL; never two calls at once */
    void *context;
    const atomic_int *stopped; /* or NULL; once it is not 0, the reading ends with SF_CANCELLED */
};

struct sf_fetch {
    struct sf_piece *pieces; /* get sorted */
    size_t piece_count;
    sf_status (*deliver)(void *context, const struct sf_extent *extent); /* or NULL; any thread */
    void *context;
    struct sf_device *pin_for;   /* or NULL */
    uint64_t spare_bytes;        /* of that GPU, that may be borrowed for a NIC to write to */
    struct sf_read_ahead *ahead; /* or NULL */
    struct sf_progress progress;
    /* Set to a segment whose padding is not zero. That is damage, but it harms no chunk. */
    const struct sf_segment *dirty_padding;
};

sf_status sf_fetch_run(struct sf_fetch *fetch);
