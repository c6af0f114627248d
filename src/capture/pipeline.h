/*
 * The blocks of one snapshot on their way, shared by the capture's threads under one lock.
 *
 *   GPU --drain--> staged --worker: check--> ready --writer--> finished
 *   GPU --drain: check in the spare--------> ready
 *   host --worker: copy and digest---------> ready
 *
 * Chunks that the store may have already are first compared by their digests, and only those that
 * have changed move. Every block reaches `finished`. After a failure it does so with no work done.
 */
#pragma once

#include "capture/snapshot.h"
#include "capture/staging.h"

struct sf_block_queue {
    struct sf_block *first, *last;
    size_t count;
};

struct sf_pipeline {
    struct sf_monitor monitor;
    struct sf_staging staging;
    struct sf_volume *volume;
    struct sf_snapshot *snapshot; /* NULL between snapshots */
    size_t host_blocks, host_taken, host_copied, finished;
    size_t diff_taken, diffed; /* of the host's blocks */
    size_t completing;         /* blocks that workers have */
    size_t gpudirect_out;      /* blocks that a NIC may be reading from a spare */
    struct sf_block_queue staged, ready;
    struct sf_error error;
    bool writer_began; /* to take blocks, so it has settled which chunks are unchanged */
    bool torn, stopping;
    double stalled_seconds;
};

static inline void sf_queue_push(struct sf_block_queue *queue, struct sf_block *block)
{
    block->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = block;
    queue->last = block;
    queue->count++;
}

static inline struct sf_block *sf_queue_pop(struct sf_block_queue *queue)
{
    struct sf_block *block = queue->first;
    if (!block)
        return NULL;
    queue->first = block->next;
    queue->count--;
    return block;
}

static inline bool sf_pipeline_can_start_block(const struct sf_pipeline *pipeline,
                                               const struct sf_block *block)
{
    return pipeline->staging.free || pipeline->error.status != SF_OK ||
           !sf_snapshot_stages_block(pipeline->snapshot, block);
}

/* Gives the block a slot, unless it needs none or the snapshot has failed. */
static inline void sf_pipeline_start_block(struct sf_pipeline *pipeline, struct sf_block *block)
{
    block->slot =
        pipeline->error.status == SF_OK && sf_snapshot_stages_block(pipeline->snapshot, block)
            ? sf_staging_take(&pipeline->staging, (size_t)(block - pipeline->snapshot->blocks))
            : NULL;
}

/* Makes the training thread wait. That counts as a stall if it is for want of a slot. */
static inline void sf_pipeline_hold_training(struct sf_pipeline *pipeline, bool all_started,
                                             double seconds)
{
    bool starved = !all_started && !pipeline->staging.free;
    double start = sf_now_seconds();
    sf_await_until(&pipeline->monitor, start + seconds);
    if (starved)
        pipeline->stalled_seconds += sf_now_seconds() - start;
}

/*
 * Whether a NIC can read the region. An image in memory and compression both need the bytes on the
 * host.
 */
static inline bool sf_pipeline_reaches(const struct sf_pipeline *pipeline,
                                       const struct sf_snapshot *snapshot, struct sf_region *region)
{
    return pipeline->staging.arena.images == 0 && !snapshot->compressed &&
           sf_volume_reaches(pipeline->volume, region);
}
