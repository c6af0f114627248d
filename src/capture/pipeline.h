/*
 * The blocks of one snapshot on their way, shared by the capture's threads under one lock.
 *
 *   GPU --lane--> staged --worker: check--> ready --writer--> finished
 *   GPU --lane: check in the spare------> ready
 *   host --worker: copy and digest--------> ready
 *
 * Chunks that the store may have already are first sifted by their digests, and only those that
 * have changed move. Every block reaches `finished`. After a failure it does so with no work done.
 */
#pragma once

#include "capture/staging.h"
#include "plan/plan.h"

struct sf_block_queue {
    struct sf_block *first, *last;
    size_t count;
};

struct sf_flow {
    struct sf_monitor monitor;
    struct sf_staging staging;
    struct sf_volume *volume;
    struct sf_plan *plan; /* NULL between snapshots */
    size_t host_blocks, host_taken, host_copied, finished;
    size_t sift_taken, sifted; /* of the host's blocks */
    size_t completing;         /* blocks that workers have */
    size_t direct_out;         /* blocks that a NIC may be reading from a spare */
    struct sf_block_queue staged, ready;
    struct sf_error error;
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

static inline bool sf_flow_can_start_block(const struct sf_flow *flow, const struct sf_block *block)
{
    return flow->staging.free || flow->error.status != SF_OK ||
           !sf_plan_stages_block(flow->plan, block);
}

/* Gives the block a slot, unless it needs none or the snapshot has failed. */
static inline void sf_flow_start_block(struct sf_flow *flow, struct sf_block *block)
{
    block->slot = flow->error.status == SF_OK && sf_plan_stages_block(flow->plan, block)
                      ? sf_staging_take(&flow->staging)
                      : NULL;
}

/* The training thread's wait. It counts as a stall if it is for want of a slot. */
static inline void sf_flow_hold_training(struct sf_flow *flow, bool all_started, double seconds)
{
    bool starved = !all_started && !flow->staging.free;
    double start = sf_now_seconds();
    sf_await_until(&flow->monitor, start + seconds);
    if (starved)
        flow->stalled_seconds += sf_now_seconds() - start;
}

/* An image in the memory tier needs every byte to pass through the host, and so does repacking. */
static inline bool sf_flow_reaches(const struct sf_flow *flow, const struct sf_plan *plan,
                                   struct sf_region *region)
{
    return flow->staging.room.images == 0 && !plan->repacked &&
           sf_volume_reaches(flow->volume, region);
}
