/*
 * Where each byte of a state goes. Overlapping tensors merge into buffers, buffers are cut into
 * chunks, and chunks are packed into blocks: one slot of staging memory, and one write, each.
 */
#ifndef SF_SNAPSHOT_PLAN_H
#define SF_SNAPSHOT_PLAN_H

#include "snapshot/restless.h"

struct sf_block {
    int device;
    bool stable; /* may stay where it is until the fence */
    size_t first_chunk, chunk_count;
    uint64_t offset; /* in the segment */
    size_t size;

    /* The capture's. */
    struct sf_slot *slot;
    struct sf_spare_area *spare_area; /* or NULL: the block is read from its tensors */
    uint8_t *spare;
    const struct sf_digest *direct_digests; /* if it has no slot, since the NIC reads the spare */
    struct sf_block *next;
    struct sf_io io;
};

struct sf_source {
    const uint8_t *data;
    uint32_t buffer;
    bool torn;
};

struct sf_plan {
    struct sf_manifest manifest; /* its digests and its segment come later */
    struct sf_source *sources;   /* of each chunk */
    struct sf_block *blocks;     /* the host's, then each device's with the stable ones last */
    size_t block_count;
    size_t slot_bytes;
    uint64_t state_bytes, data_bytes;
    bool before_training; /* so the GPU memory that is free now may be about to be needed */
};

/* Copies what it needs of `state`, except the tensors' memory. Free the plan after a failure too.
 */
sf_status sf_plan_build(const struct sf_state *state, const struct sf_restless *restless,
                        uint64_t staging_limit, struct sf_plan *plan);
void sf_plan_free(struct sf_plan *plan);

/* Where a chunk lies within its block. */
static inline size_t sf_offset_in(const struct sf_plan *plan, const struct sf_block *block,
                                  size_t chunk)
{
    return plan->manifest.chunks[chunk].offset - block->offset;
}

#endif
