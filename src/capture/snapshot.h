/* One snapshot of a plan: the digest of each chunk, and where each block is staged. */
#pragma once

#include "plan/plan.h"

struct sf_chunk_state {
    struct sf_digest digest;
    uint32_t non_finite; /* how many of its values are */
    bool torn;           /* it changed while it was being copied */

    /* The chunk history sets these three before the capture starts. */
    bool settled;   /* it was the same in the last two snapshots */
    bool candidate; /* the store has it already, if its digest is still `candidate_digest` */
    struct sf_digest candidate_digest;

    bool unchanged; /* it is a candidate, and the digests match */
    bool in_slot;   /* its slot has it already, from an earlier snapshot */
};

struct sf_block {
    const struct sf_block_layout *layout;
    struct sf_slot *slot;             /* or NULL */
    struct sf_spare_area *spare_area; /* or NULL: the block is read from its tensors */
    uint8_t *spare;                   /* its place in that area */
    /* If a NIC reads it from the spare, with no slot: of each MiB of each of its stretches. */
    const struct sf_digest *gpudirect_digests;
    struct sf_block *next;
    struct sf_io io;
};

/* Whole pages of a block that hold changed chunks. Pages with none lie between two stretches. */
struct sf_stretch {
    size_t first_chunk, end_chunk; /* the first and the last of these have changed */
    size_t offset, size;           /* within the block */
};

/* As in struct sf_options. */
typedef bool (*sf_collectives_check)(char *problem, size_t problem_bytes);

struct sf_snapshot {
    const struct sf_plan *plan;
    struct sf_chunk_state *chunks;
    struct sf_block *blocks;
    size_t candidate_count;
    sf_collectives_check check_collectives;
    bool stage_all;  /* unchanged chunks are staged too */
    bool repacked;   /* the packer writes it, so the blocks are not written as they are */
    bool compressed; /* by the packer */
    bool may_retake; /* if it is dropped, the next step can take its place */
};

/* Retains the plan. Close the snapshot after a failure too. */
sf_status sf_snapshot_open(struct sf_snapshot *snapshot, const struct sf_plan *plan);
void sf_snapshot_close(struct sf_snapshot *snapshot);

/* Whether any chunk of the block must be staged, so that it needs a slot. */
bool sf_snapshot_stages_block(const struct sf_snapshot *snapshot, const struct sf_block *block);

/* Moves on to the block's next stretch, or from {0} to its first. Returns false if there is none.
 */
bool sf_snapshot_next_stretch(const struct sf_snapshot *snapshot, const struct sf_block *block,
                              struct sf_stretch *stretch);

/*
 * These add up to zero over all ranks only if, in every group, the replicated chunks have the same
 * bytes and the same writers.
 */
struct sf_digest sf_snapshot_digest_replicated(const struct sf_snapshot *snapshot);

/*
 * Fails with SF_TORN, and names the torn tensors. If copying them at the call will help, it adds
 * them to `unstable`. If not, it clears `may_retake`.
 */
sf_status sf_snapshot_fail_torn(struct sf_snapshot *snapshot, struct sf_tensor_set *unstable);

static inline bool sf_snapshot_stages(const struct sf_snapshot *snapshot, size_t chunk)
{
    return snapshot->stage_all || !snapshot->chunks[chunk].unchanged;
}

/* Stands for a chunk's bytes and their place in a slot. It is a hint: the check still follows. */
static inline uint64_t sf_chunk_mark(const struct sf_snapshot *snapshot,
                                     const struct sf_block *block, size_t chunk)
{
    return snapshot->chunks[chunk].digest.low ^ sf_offset_in(snapshot->plan, block->layout, chunk);
}

/* Compares a candidate with its stored copy, once its digest is known. */
static inline void sf_chunk_diff(struct sf_chunk_state *chunk)
{
    /* No other chunk's flag is written, since with no candidates the writer reads them at once. */
    if (chunk->candidate)
        chunk->unchanged = sf_digest_equal(chunk->candidate_digest, chunk->digest);
}

/* The manifest's entry for a chunk that is stored where the plan puts it. */
static inline struct sf_chunk sf_planned_chunk(const struct sf_snapshot *snapshot, size_t number)
{
    struct sf_chunk chunk = snapshot->plan->manifest.chunks[number];
    chunk.digest = snapshot->chunks[number].digest;
    return chunk;
}
