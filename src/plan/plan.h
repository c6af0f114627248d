/*
 * Where each byte of a state goes. Overlapping tensors merge into buffers, buffers are cut into
 * chunks, and chunks are packed into blocks: one slot of staging memory, and one write, each.
 */
#pragma once

#include "plan/tensor_set.h"

struct sf_block {
    int device;
    bool stable; /* may stay where it is until the fence */
    size_t first_chunk, chunk_count;
    uint64_t offset; /* in the segment */
    size_t size;     /* 0 for host chunks that another rank stores: they are only digested */

    /* The capture's. */
    struct sf_slot *slot;
    struct sf_spare_area *spare_area; /* or NULL: the block is read from its tensors */
    uint8_t *spare;
    const struct sf_digest
        *gpudirect_digests; /* if it has no slot, since the NIC reads the spare */
    struct sf_block *next;
    struct sf_io io;
};

struct sf_buffer {
    const uint8_t *start;
    uint64_t size;
    uint64_t mask; /* as in base/finite.h; 0 unless it is watched */
    int device;
    bool stable;
    bool replicable; /* trained, whole, and large enough to be worth it */
    bool replicated; /* the same on all ranks, so each stores a slice of all such */
    uint32_t first_tensor, number;
};

/* What the manifest does not keep of a tensor as it was given. */
struct sf_given_tensor {
    const void *data;
    uint32_t flags;
};

struct sf_source {
    const uint8_t *data;
    uint32_t buffer, non_finite;
    bool torn;

    /* What earlier snapshots say of it. */
    bool settled;   /* the last two had it alike */
    bool candidate; /* the store has it already, if its digest is still this */
    struct sf_digest candidate_digest;

    bool unchanged; /* the capture has found that it is */
};

/* The ranks that store the shared buffers between them. This one need not be among them. */
struct sf_replica_group {
    uint32_t first, count;
};

struct sf_planning {
    const struct sf_tensor_set *unstable, *replicated; /* or NULL */
    uint64_t edition;                                  /* changes whenever those two do */
    uint64_t staging_limit;
    size_t slot_bytes; /* or 0 to choose */
    uint32_t rank;
    struct sf_replica_group replica_group;
    bool allow_non_finite;
};

struct sf_plan {
    /* Its digests and its segments' id come later. Segment 0 is this rank's own, and the others
     * are the manifests of the ranks that store the rest. */
    struct sf_manifest manifest;
    char *values;
    struct sf_given_tensor *given; /* of each tensor */
    uint64_t edition;
    struct sf_buffer *buffers; /* the host's, then each device's with the stable ones last */
    struct sf_source *sources; /* of each chunk */
    struct sf_block *blocks;   /* in that order too */
    size_t block_count, slot_count, slot_bytes;
    struct sf_replica_group replica_group;
    uint64_t state_bytes, own_bytes, data_bytes;
    size_t candidate_count;
    bool stage_all; /* unchanged chunks too */
    bool repacked;  /* the blocks are not written as they are */
};

/* Copies what it needs of `state`, except the tensors' memory. Free the plan after a failure too.
 */
sf_status sf_plan_build(const struct sf_state *state, const struct sf_planning *planning,
                        struct sf_plan *plan);
void sf_plan_free(struct sf_plan *plan);

/* Whether an earlier plan would be built again. If so, renew it: that takes the state's values. */
bool sf_plan_fits(const struct sf_plan *plan, const struct sf_state *state,
                  const struct sf_planning *planning);
sf_status sf_plan_renew(struct sf_plan *plan, const struct sf_state *state);

/* The last part of building: gives each chunk its segment and offset, and makes the blocks. */
sf_status sf_plan_lay_out(struct sf_plan *plan, uint32_t rank);

/* The chunks of the rank's own segment. The caller frees index->chunks. */
sf_status sf_plan_index(const struct sf_plan *plan, struct sf_index *index);
uint64_t sf_plan_segment_bytes(const struct sf_plan *plan);

/* The same on two ranks only if their shared chunks have the same bytes and owners. */
struct sf_digest sf_plan_digest_replicated(const struct sf_plan *plan);

static inline const char *sf_buffer_name(const struct sf_plan *plan, const struct sf_buffer *buffer)
{
    return plan->manifest.tensors[buffer->first_tensor].tensor.name;
}

static inline size_t sf_buffer_chunks(const struct sf_buffer *buffer)
{
    return sf_divide_up(buffer->size, SF_CHUNK_BYTES);
}

/* The buffer that this tensor is the first of, or NULL. Unlike theirs, the tensors' order is the
 * same on all ranks. */
static inline const struct sf_buffer *sf_buffer_led_by(const struct sf_plan *plan, size_t tensor)
{
    const struct sf_buffer *buffer = &plan->buffers[plan->manifest.tensors[tensor].buffer];
    return buffer->first_tensor == tensor ? buffer : NULL;
}

static inline bool sf_plan_stages(const struct sf_plan *plan, size_t chunk)
{
    return plan->stage_all || !plan->sources[chunk].unchanged;
}

/* Whether it needs a slot. */
bool sf_plan_stages_block(const struct sf_plan *plan, const struct sf_block *block);

/* Once the chunk's digest is known. */
static inline void sf_plan_diff(struct sf_plan *plan, size_t chunk)
{
    struct sf_source *source = &plan->sources[chunk];
    /* With none offered, the writer reads these without waiting. */
    if (source->candidate)
        source->unchanged =
            sf_digest_equal(source->candidate_digest, plan->manifest.chunks[chunk].digest);
}

/* What a chunk's offset is a multiple of. The GPU copies large ones faster so. */
static inline uint64_t sf_chunk_alignment(size_t size)
{
    return size < SF_IO_ALIGN ? 16 : 256;
}

/* Where a chunk lies within its block. */
static inline size_t sf_offset_in(const struct sf_plan *plan, const struct sf_block *block,
                                  size_t chunk)
{
    return plan->manifest.chunks[chunk].offset - block->offset;
}
