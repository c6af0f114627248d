/* A lane's thread: copies its blocks to staging memory. */
#include "snapshot/lane.h"

/*
 * One batch runs while the next is queued, which keeps the link busy. The two are the most that one
 * of the user's own copies, such as loss.item(), ever waits behind.
 */
#define BATCH_BYTES (8 * SF_MIB)

struct drain {
    struct sf_lane *lane;
    struct sf_block *landing; /* the block before this one, whose last batch may still run */
    size_t batch_bytes;
};

/* Needs the lock. */
static void pass_on(struct drain *drain)
{
    if (!drain->landing)
        return;
    drain->lane->drained++;
    sf_queue_push(&drain->lane->flow->staged, drain->landing);
    sf_notify(&drain->lane->flow->monitor);
    drain->landing = NULL;
}

/* Waits for the batch before this one. */
static sf_status end_batch(struct drain *drain)
{
    struct sf_lane *lane = drain->lane;
    void *before = lane->batches[0];
    SF_TRY(lane->device->ops->mark_copies(lane->device, &lane->batches[1]));
    lane->batches[0] = lane->batches[1];
    lane->batches[1] = before;
    drain->batch_bytes = 0;
    if (before)
        SF_TRY(lane->device->ops->await_mark(lane->device, before));
    sf_lock(&lane->flow->monitor);
    pass_on(drain);
    sf_unlock(&lane->flow->monitor);
    return SF_OK;
}

/* Memory that was freed under the snapshot cannot be copied. The check then finds it torn. */
static sf_status copy_out(struct drain *drain, uint8_t *to, const uint8_t *from, size_t size)
{
    struct sf_device *device = drain->lane->device;
    while (size > 0) {
        if (drain->batch_bytes == BATCH_BYTES)
            SF_TRY(end_batch(drain));
        size_t part = sf_min(size, BATCH_BYTES - drain->batch_bytes);
        sf_status status = device->ops->copy(device, SF_TO_HOST, to, from, part);
        if (status != SF_INVALID)
            SF_TRY(status);
        drain->batch_bytes += part;
        to += part;
        from += part;
        size -= part;
    }
    return SF_OK;
}

static sf_status queue_block(struct drain *drain, const struct sf_block *block)
{
    const struct sf_lane *lane = drain->lane;
    const struct sf_plan *plan = lane->plan;
    uint8_t *slot = block->slot->buffer.data;
    if (block->spare_area) {
        SF_TRY(lane->device->ops->await_mark(lane->device, block->spare_area->filled));
        SF_TRY(copy_out(drain, slot, block->spare, block->size));
        return end_batch(drain);
    }
    size_t end = block->first_chunk + block->chunk_count;
    for (size_t first = block->first_chunk, next; first < end; first = next) {
        size_t size = 0;
        for (next = first;
             next < end && plan->sources[next].buffer == plan->sources[first].buffer &&
             sf_offset_in(plan, block, next) == sf_offset_in(plan, block, first) + size;
             next++)
            size += plan->manifest.chunks[next].stored_bytes;
        SF_TRY(copy_out(drain, slot + sf_offset_in(plan, block, first), plan->sources[first].data,
                        size));
    }
    return end_batch(drain);
}

/* This and what follows are entered and left with the lock. */
static void land(struct drain *drain)
{
    struct sf_lane *lane = drain->lane;
    sf_unlock(&lane->flow->monitor);
    sf_status status = lane->device->ops->await_copies(lane->device);
    sf_lock(&lane->flow->monitor);
    sf_error_keep(&lane->flow->error, status);
    pass_on(drain);
}

static void drain_blocks(struct sf_lane *lane)
{
    struct sf_flow *flow = lane->flow;
    struct drain drain = {.lane = lane};
    while (lane->taken < lane->block_count) {
        /* The host's blocks get slots first, because the call is waiting for them. */
        if (lane->held || !sf_flow_can_start_block(flow) || flow->host_taken < flow->host_blocks) {
            if (drain.landing)
                land(&drain);
            else
                sf_await(&flow->monitor);
            continue;
        }
        struct sf_block *block = &lane->blocks[lane->taken++];
        sf_flow_start_block(flow, block);
        sf_unlock(&flow->monitor);
        sf_status status = block->slot ? queue_block(&drain, block) : SF_OK;
        sf_lock(&flow->monitor);
        sf_error_keep(&flow->error, status);
        if (drain.landing)
            land(&drain);
        drain.landing = block;
    }
    land(&drain);
}

static void serve(struct sf_lane *lane)
{
    struct sf_flow *flow = lane->flow;
    struct sf_device *device = lane->device;
    sf_unlock(&flow->monitor);
    sf_status status = device->ops->await_mark(device, lane->digested);
    for (size_t i = 0; status == SF_OK && i < lane->job_count; i++)
        lane->plan->manifest.chunks[lane->first_chunk + i].digest = lane->jobs[i].digest;
    sf_lock(&flow->monitor);
    sf_error_keep(&flow->error, status);
    drain_blocks(lane);

    while (lane->moving)
        sf_await(&flow->monitor);
    sf_unlock(&flow->monitor);
    /* After a failure, nothing else has waited for the kernels that still use the jobs. */
    for (int moment = 0; moment < SF_MOMENTS; moment++)
        if (lane->spare.areas[moment].filled)
            (void)device->ops->await_mark(device, lane->spare.areas[moment].filled);
    sf_spare_trim(&lane->spare);
    sf_lock(&flow->monitor);
    sf_lane_note_spare(lane);
    lane->busy = false;
    sf_notify(&flow->monitor);
}

void *sf_lane_run(void *context)
{
    struct sf_lane *lane = context;
    sf_lock(&lane->flow->monitor);
    while (!lane->flow->stopping) {
        if (lane->busy)
            serve(lane);
        else
            sf_await(&lane->flow->monitor);
    }
    sf_unlock(&lane->flow->monitor);
    return NULL;
}
