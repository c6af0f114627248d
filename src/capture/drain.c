/*
 * A lane's thread: copies its blocks to staging memory, one at a time. The copy stream must run dry
 * after each: while it has work, the GPU starts none of the user's own copies, such as loss.item().
 */
#include "capture/gpu_capture.h"

/* Memory that was freed under the snapshot cannot be copied. The check then finds it torn. */
static sf_status copy_out(struct sf_device *device, uint8_t *to, const uint8_t *from, size_t size)
{
    sf_status status = device->ops->copy(device, SF_TO_HOST, to, from, size);
    return status == SF_INVALID ? SF_OK : status;
}

/* The chunks from `first` on that one copy can take: they all move, and they lie side by side. */
static size_t run_from(const struct sf_plan *plan, const struct sf_block *block, size_t first,
                       size_t *size)
{
    size_t next = first;
    for (*size = 0; next < block->first_chunk + block->chunk_count; next++) {
        size_t at = sf_offset_in(plan, block, next) - sf_offset_in(plan, block, first);
        bool adjoins = plan->sources[next].buffer == plan->sources[first].buffer && at == *size;
        if (!sf_plan_stages(plan, next) || !(adjoins || block->spare_area))
            break;
        *size = at + plan->manifest.chunks[next].stored_bytes;
    }
    return sf_max(next, first + 1);
}

static sf_status queue_block(struct sf_lane *lane, const struct sf_block *block)
{
    const struct sf_plan *plan = lane->plan;
    uint8_t *slot = block->slot->buffer.data;
    if (block->spare_area)
        SF_TRY(lane->device->ops->await_mark(lane->device, block->spare_area->filled));
    size_t end = block->first_chunk + block->chunk_count;
    for (size_t first = block->first_chunk, next, size; first < end; first = next) {
        size_t at = sf_offset_in(plan, block, first);
        next = run_from(plan, block, first, &size);
        if (size > 0)
            SF_TRY(copy_out(lane->device, slot + at,
                            block->spare_area ? block->spare + at : plan->sources[first].data,
                            size));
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

static struct sf_block *copy_block(struct sf_lane *lane, struct sf_block *copied)
{
    struct sf_flow *flow = lane->flow;
    struct sf_block *block = &lane->blocks[lane->taken++];
    sf_flow_start_block(flow, block);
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
    return block;
}

/* Hands the next spare area's blocks straight to the writer, if its NIC can read them there. */
static void offer_spare(struct sf_lane *lane)
{
    struct sf_flow *flow = lane->flow;
    struct sf_spare_area *area = lane->blocks[lane->taken].spare_area;
    size_t first = lane->taken, end = first;
    while (end < lane->block_count && lane->blocks[end].spare_area == area)
        end++;
    bool wanted = flow->error.status == SF_OK, torn = false;
    sf_unlock(&flow->monitor);
    bool direct = wanted && sf_flow_reaches(flow, lane->plan, area->region);
    sf_status status = direct ? sf_lane_make_direct(lane, first, end, &torn) : SF_OK;
    sf_lock(&flow->monitor);
    sf_error_keep(&flow->error, status);
    flow->torn |= torn;
    if (!direct || status != SF_OK)
        return;
    for (size_t i = first; i < end; i++)
        sf_queue_push(&flow->ready, &lane->blocks[i]);
    flow->direct_out += end - first;
    lane->taken = lane->drained = end;
    sf_notify(&flow->monitor);
}

static void drain_blocks(struct sf_lane *lane)
{
    struct sf_flow *flow = lane->flow;
    struct sf_block *copied = NULL;
    const struct sf_spare_area *offered = NULL;
    while (lane->taken < lane->block_count) {
        const struct sf_spare_area *area = lane->blocks[lane->taken].spare_area;
        if (area && area != offered) {
            /* A fence may be waiting for the block before, and the spare is slow to fill. */
            pass_on(lane, &copied);
            offered = area;
            offer_spare(lane);
        } else if (lane->held || !sf_flow_can_start_block(flow, &lane->blocks[lane->taken]) ||
                   flow->host_taken < flow->host_blocks) {
            /* The host's blocks get slots first, because the call is waiting for them. */
            pass_on(lane, &copied);
            sf_await(&flow->monitor);
        } else {
            copied = copy_block(lane, copied);
        }
    }
    pass_on(lane, &copied);
}

static void drain(struct sf_lane *lane)
{
    struct sf_flow *flow = lane->flow;
    struct sf_device *device = lane->device;
    sf_unlock(&flow->monitor);
    sf_status status = device->ops->await_mark(device, lane->digested);
    for (size_t i = 0; status == SF_OK && i < lane->job_count; i++) {
        lane->plan->manifest.chunks[lane->first_chunk + i].digest = lane->list.jobs[i].digest;
        lane->plan->sources[lane->first_chunk + i].non_finite = lane->list.jobs[i].non_finite;
        sf_plan_sift(lane->plan, lane->first_chunk + i);
    }
    sf_lock(&flow->monitor);
    sf_error_keep(&flow->error, status);
    lane->sifted = true;
    if (lane->plan->offered_count > 0)
        sf_notify(&flow->monitor);
    drain_blocks(lane);

    while (flow->direct_out > 0)
        sf_await(&flow->monitor);
    sf_unlock(&flow->monitor);
    /* After a failure, nothing else has waited for the kernels that still use the jobs. */
    for (int moment = 0; moment < SF_MOMENTS; moment++)
        if (lane->spare.areas[moment].filled)
            (void)device->ops->await_mark(device, lane->spare.areas[moment].filled);
    sf_lock(&flow->monitor);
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
