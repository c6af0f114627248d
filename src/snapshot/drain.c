/* A lane's thread: copies its blocks to staging memory. */
#include "snapshot/lane.h"

/* The most that one of the user's own copies, such as loss.item(), ever queues behind. */
#define PACE_BYTES (16 * SF_MIB)

/* Memory that was freed under the snapshot cannot be copied. The check then finds it torn. */
static sf_status copy_out(struct sf_device *device, uint8_t *to, const uint8_t *from, size_t size,
                          size_t *queued_bytes)
{
    while (size > 0) {
        size_t part = sf_min(size, PACE_BYTES - *queued_bytes);
        sf_status status = device->ops->copy(device, SF_TO_HOST, to, from, part);
        if (status != SF_INVALID)
            SF_TRY(status);
        *queued_bytes = (*queued_bytes + part) % PACE_BYTES;
        if (*queued_bytes == 0)
            SF_TRY(device->ops->await_copies(device));
        to += part;
        from += part;
        size -= part;
    }
    return SF_OK;
}

static sf_status queue_block(struct sf_lane *lane, const struct sf_block *block)
{
    const struct sf_plan *plan = lane->plan;
    uint8_t *slot = block->slot->buffer.data;
    size_t queued_bytes = 0;
    if (block->spare_area) {
        SF_TRY(lane->device->ops->await_mark(lane->device, block->spare_area->filled));
        return copy_out(lane->device, slot, block->spare, block->size, &queued_bytes);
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
                        plan->sources[first].data, size, &queued_bytes));
    }
    return SF_OK;
}

static sf_status drain_block(struct sf_lane *lane, const struct sf_block *block)
{
    sf_status status = block->slot ? queue_block(lane, block) : SF_OK;
    sf_status waited = lane->device->ops->await_copies(lane->device);
    return status == SF_OK ? waited : status;
}

/* Entered and left with the lock. */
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

    while (lane->taken < lane->block_count) {
        /* The host's blocks get slots first, because the call is waiting for them. */
        while (lane->held || !sf_flow_can_start_block(flow) || flow->host_taken < flow->host_blocks)
            sf_await(&flow->monitor);
        struct sf_block *block = &lane->blocks[lane->taken++];
        sf_flow_start_block(flow, block);
        sf_unlock(&flow->monitor);
        status = drain_block(lane, block);
        sf_lock(&flow->monitor);
        sf_error_keep(&flow->error, status);
        lane->drained++;
        sf_queue_push(&flow->staged, block);
        sf_notify(&flow->monitor);
    }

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
