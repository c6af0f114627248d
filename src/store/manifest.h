/*
 * One rank's part of a snapshot. Tensors are views of buffers; a buffer is cut into chunks of
 * SF_CHUNK_BYTES; each chunk lies in some segment. After the data, the segments may name other
 * ranks' manifests: such a chunk is wherever that rank put it. Text ends with a zero byte.
 *
 *   u64 count, then each segment: text name
 *   u64 count, then each buffer:  u64 size
 *   each buffer's chunks:         u32 segment, then an entry as in a segment's index
 *   u64 count, u64 sum of dimensions, then each tensor:
 *       text name, text dtype, u32 item_bytes, i32 device, u32 flags, u32 dimensions,
 *       u64 buffer, u64 offset, i64 shape[], i64 strides[],
 *       and with SF_STORED_SHARD: i64 global_shape[], i64 global_offset[]
 *   text values
 */
#pragma once

#include "store/name.h"
#include "volume/index.h"

#define SF_MAX_VALUES_BYTES SF_GIB
#define SF_MAX_MANIFEST_BYTES (4 * SF_GIB)

enum { SF_MAX_SEGMENTS = 1 << 16, SF_MAX_PEERS = 64 };

/* Stored beside the flags of sf_tensor_flags. */
enum {
    SF_STORED_SHARD = 1 << 16,
    SF_STORED_UNSTABLE = 1 << 17, /* was said to be stable, and changed before a fence */
    SF_STORED_UNTRAINED = 1 << 18 /* without this or SF_TENSOR_TRAINED, it may be either */
};

struct sf_manifest {
    struct sf_name *segments;
    size_t segment_count;

    uint64_t *buffer_bytes;
    size_t *first_chunk; /* of each buffer */
    size_t buffer_count;

    struct sf_chunk *chunks;
    uint32_t *chunk_segments;
    size_t chunk_count;

    struct sf_stored_tensor *tensors;
    size_t tensor_count;
    const char *values;

    /* What the tensors and the values point into. */
    uint8_t *text;
    int64_t *numbers;
};

/* A tensor has up to this many lists in `numbers`, each as long as its dimensions. */
enum { SF_LISTS_PER_TENSOR = 4 };

/* The caller frees out->data. */
sf_status sf_manifest_encode(const struct sf_manifest *manifest, struct sf_encoder *out);

/* Takes over `data`. Free the manifest after a failure too. */
sf_status sf_manifest_decode(const char *name, uint8_t *data, size_t size,
                             struct sf_manifest *manifest);

/* Reads and decodes one, which must have that `digest` unless it is NULL. Sets its size too. */
sf_status sf_manifest_read(struct sf_volume *volume, const struct sf_name *name,
                           const struct sf_digest *digest, struct sf_manifest *manifest,
                           size_t *size);

/* How many of its segments come before the other ranks' manifests. */
size_t sf_manifest_data_segments(const struct sf_manifest *manifest);

/* Allocates the arrays for `chunk_count` chunks. */
sf_status sf_manifest_allocate_chunks(struct sf_manifest *manifest);

/* Sets first_chunk and chunk_count from the buffers' sizes. */
sf_status sf_manifest_number_chunks(struct sf_manifest *manifest);

void sf_manifest_free(struct sf_manifest *manifest);
