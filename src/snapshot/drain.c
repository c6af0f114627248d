/*
 * A lane's thread: copies its blocks to staging memory, one at a time. The copy stream must run dry
 * after each: while it has work, the GPU starts none of the user's own copies, such as loss.item().
 */
#include "snapshot/lane.h"

/* Memory that was freed under the snapshot cannot be copied. The check then finds it torn. */
static sf_status copy_out(struct sf_device *device, uint8_t *to, const uint8_t *from, size_t size)
{
    sf_status status = device->ops->copy(device, SF_TO_HOST, to, from, size);
    return status == SF_INVALID ? SF_OK : status;
}

static sf_status queue_block(struct sf_lane *lane, const struct sf_block *block)
{
    const struct sf_plan *plan = lane->plan;
    uint8_t *slot = block->slot->buffer.data;
    if (block->spare_area) {
        SF_TRY(lane->device->ops->await_mark(lane->device, block->spare_area->filled));
        return copy_out(lane->device, slot, block->spare, block->size);
    }
    size_t end = block->first_chunk + block->chunk_count;
    for (size_t first = block->first_chunk, next; first < end; first = next) {
        size_t size = 0;
        for (next = first;
             next < end && plan->sources[next].buffer == plan->sources[first].buffer &&
             sf_offset_in(plan, block, next) == sf_offset_in(plan, block, first) + size;
             next++)
            size += plan->manifest.chunks[next].stored_bytes;
        SF_TRY(copy_out(lane->device, slot + sf_offset_in(plan, block, first),
                        plan->sources[first].data, size));
    }
    return SF_OK;
}

/* This and what follows are entered and left with the lock. */
static void pass_on(struct sf_lane *lane, struct sf_block **copied)
{
    if (!*copied)
        return;
    lane->drained++;
    sf_queue_push(&lane->flow->staged, *copied);
    sf_notify(&lane->flow->monitor);
    *copied = NULL;
}

static void drain_blocks(struct sf_lane *lane)
{
    struct sf_flow *flow = lane->flow;
    struct sf_block *copied = NULL;
    while (lane->taken < lane->block_count) {
        /* The host's blocks get slots first, because the call is waiting for them. */
        while (lane->held || !sf_flow_can_start_block(flow) ||
               flow->host_taken < flow->host_blocks) {
            pass_on(lane, &copied);
            sf_await(&flow->monitor);
        }
        struct sf_block *block = &lane->blocks[lane->taken++];
        sf_flow_start_block(flow, block);
        /* A fence may be waiting for the block before, and the spare is slow to fill. */
        if (block->spare_area)
            pass_on(lane, &copied);
        sf_unlock(&flow->monitor);
        sf_status status = block->slot ? queue_block(lane, block) : SF_OK;
        sf_lock(&flow->monitor);
        sf_error_keep(&flow->error, status);
        /* Waking the workers is slow, so it is done while the next block is on the link. */
        pass_on(lane, &copied);
        sf_unlock(&flow->monitor);
        status = lane->device->ops->await_copies(lane->device);
        sf_lock(&flow->monitor);
        sf_error_keep(&flow->error, status);
        copied = block;
    }
    pass_on(lane, &copied);
}

static void drain(struct sf_lane *lane)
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
            drain(lane);
        else
            sf_await(&lane->flow->monitor);
    }
    sf_unlock(&lane->flow->monitor);
    return NULL;
}
