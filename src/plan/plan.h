/*
 * The plan says where each byte of a state goes. Overlapping tensors merge into buffers, buffers
 * are cut into chunks of 1 MiB, and chunks are packed into blocks. A block takes one slot of
 * staging memory, and one write.
 *
 * A plan never changes once it is built, so several snapshots and threads can use it at once.
 */
#pragma once

#include "plan/tensor_set.h"

struct sf_block_layout {
    int device;
    bool stable; /* may stay in its tensors until the fence */
    size_t first_chunk, end_chunk;
    uint64_t offset; /* in the segment */
    size_t size;     /* 0 for host chunks that another rank stores, which are only digested */
};

struct sf_buffer {
    const uint8_t *start;
    uint64_t size;
    uint64_t mask; /* as in base/finite.h; 0 unless it is checked for non-finite values */
    int device;
    bool stable;
    bool replicable; /* trained, whole, and large enough to be compared between ranks */
    bool replicated; /* the same on all ranks, so each rank stores a slice */
    uint32_t first_tensor, number;
};

/* The fields of a caller's tensor that the manifest does not keep. */
struct sf_given_tensor {
    const void *data;
    uint32_t flags;
};

/* Where a chunk lies in the program's memory. */
struct sf_source {
    const uint8_t *data;
    uint32_t buffer;
};

/* The ranks that store the replicated buffers between them. This rank need not be one. */
struct sf_replica_group {
    uint32_t first, count;
};

struct sf_planning {
    const struct sf_tensor_set *unstable, *replicated; /* or NULL */
    uint64_t edition;                                  /* changes whenever either set does */
    uint64_t staging_limit;
    size_t slot_bytes; /* or 0 to choose */
    uint32_t rank;
    struct sf_replica_group replica_group;
    bool allow_non_finite;
};

struct sf_plan {
    /*
     * It lacks what differs between snapshots: digests, values, and the segments' id. Segment 0 is
     * this rank's data, and the others are the manifests of the ranks that store the rest.
     */
    struct sf_manifest manifest;
    struct sf_given_tensor *given;  /* of each tensor */
    struct sf_buffer *buffers;      /* the host's, then each device's with the stable ones last */
    struct sf_source *sources;      /* of each chunk */
    struct sf_block_layout *blocks; /* in the buffers' order */
    size_t block_count, slot_count, slot_bytes;
    struct sf_replica_group replica_group;
    uint64_t edition, state_bytes, own_bytes, data_bytes;
    atomic_uint references;
};

/* Copies all that it needs of `state`, except the tensors' memory. The caller releases the plan. */
sf_status sf_plan_build(const struct sf_state *state, const struct sf_planning *planning,
                        const struct sf_plan **plan);

/* Any thread may call these. The last release frees the plan, and releasing NULL does nothing. */
const struct sf_plan *sf_plan_retain(const struct sf_plan *plan);
void sf_plan_release(const struct sf_plan *plan);

/* Whether sf_plan_build() would make this very plan again. */
bool sf_plan_fits(const struct sf_plan *plan, const struct sf_state *state,
                  const struct sf_planning *planning);

/* The last part of building: gives each chunk its segment and offset, and makes the blocks. */
sf_status sf_plan_lay_out(struct sf_plan *plan, uint32_t rank);

/* The size of this rank's data segment, if the blocks are written as they are. */
uint64_t sf_plan_segment_bytes(const struct sf_plan *plan);

static inline const char *sf_buffer_name(const struct sf_plan *plan, const struct sf_buffer *buffer)
{
    return plan->manifest.tensors[buffer->first_tensor].tensor.name;
}

static inline size_t sf_buffer_chunks(const struct sf_buffer *buffer)
{
    return sf_divide_up(buffer->size, SF_CHUNK_BYTES);
}

/*
 * The buffer whose first tensor this is, or NULL. Walking the tensors so visits the buffers in an
 * order that is the same on all ranks.
 */
static inline const struct sf_buffer *sf_buffer_led_by(const struct sf_plan *plan, size_t tensor)
{
    const struct sf_buffer *buffer = &plan->buffers[plan->manifest.tensors[tensor].buffer];
    return buffer->first_tensor == tensor ? buffer : NULL;
}

/* A chunk's offset is a multiple of this, since the GPU copies aligned chunks faster. */
static inline uint64_t sf_chunk_alignment(size_t size)
{
    return size < SF_IO_ALIGN ? 16 : 256;
}

/* Where a chunk lies within its block. */
static inline size_t sf_offset_in(const struct sf_plan *plan, const struct sf_block_layout *block,
                                  size_t chunk)
{
    return plan->manifest.chunks[chunk].offset - block->offset;
}
