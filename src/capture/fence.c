/* Making a lane's tensors safe to change. Callers of the helpers hold the flow's lock. */
#include "capture/gpu_capture.h"

#define POLL_SECONDS 0.0002

/* Whether a block before `end` has yet to leave its tensors. */
static bool exposed(const struct sf_lane *lane, size_t end)
{
    for (size_t i = lane->drained; lane->busy && i < end; i++)
        if (!lane->blocks[i].spare_area)
            return true;
    return false;
}

static sf_status fill_spare(struct sf_lane *lane, struct sf_spare_area *area, size_t first,
                            size_t end, void *stream)
{
    const struct sf_block *last = &lane->blocks[end - 1];
    size_t first_job = lane->blocks[first].first_chunk - lane->first_chunk;
    size_t end_job = last->first_chunk + last->chunk_count - lane->first_chunk;
    /* Between the blocks may lie chunks that another rank stores. */
    for (size_t i = first_job; i < end_job; i++)
        lane->list.jobs[i].copy_to = NULL;
    for (size_t i = first; i < end; i++) {
        struct sf_block *block = &lane->blocks[i];
        block->spare = lane->spare.region.data + lane->spare.used_bytes;
        lane->spare.used_bytes += block->size;
        for (size_t chunk = block->first_chunk; chunk < block->first_chunk + block->chunk_count;
             chunk++)
            lane->list.jobs[chunk - lane->first_chunk].copy_to =
                block->spare + sf_offset_in(lane->plan, block, chunk);
    }
    lane->spare_peak_bytes = sf_max(lane->spare_peak_bytes, lane->spare.used_bytes);
    SF_TRY(sf_lane_launch(lane, stream, SF_KERNEL_COPY, first_job, end_job, &area->filled));
    for (size_t i = first; i < end; i++)
        lane->blocks[i].spare_area = area;
    return SF_OK;
}

/* The first of the blocks before `end` that are free to move and fit, together, in `room`. */
static size_t first_movable(const struct sf_lane *lane, size_t end, uint64_t room, uint64_t *bytes)
{
    size_t first = end;
    for (*bytes = 0; first > lane->taken; first--) {
        const struct sf_block *block = &lane->blocks[first - 1];
        if (block->spare_area || block->size > room - *bytes)
            break;
        *bytes += block->size;
    }
    return first;
}

/* Moves the last blocks, so that the drain meanwhile shortens the wait for the first ones. */
static bool move_to_spare(struct sf_lane *lane, enum sf_moment moment, size_t end, void *stream)
{
    struct sf_flow *flow = lane->flow;
    struct sf_spare *spare = &lane->spare;
    uint64_t bytes, wanted_bytes;
    if (flow->error.status != SF_OK || first_movable(lane, end, UINT64_MAX, &wanted_bytes) == end)
        return false;
    size_t first = first_movable(lane, end, spare->region.size - spare->used_bytes, &bytes);
    if (bytes < wanted_bytes)
        lane->wanted_bytes = sf_max(lane->wanted_bytes, spare->used_bytes) + wanted_bytes;
    sf_status status =
        first < end ? fill_spare(lane, &spare->areas[moment], first, end, stream) : SF_OK;
    sf_error_keep(&flow->error, status);
    sf_notify(&flow->monitor);
    return first < end && status == SF_OK;
}

/* With GPUDirect and a spare that the user has made large enough, no byte need touch the host. */
static bool wants_all_in_spare(const struct sf_lane *lane)
{
    if (!lane->spare.chosen || lane->block_count == 0)
        return false;
    size_t size = 0;
    for (size_t i = 0; i < lane->block_count; i++)
        size += lane->blocks[i].size;
    struct sf_region wanted = {.size = lane->spare.region.size};
    return size <= wanted.size && sf_flow_reaches(lane->flow, lane->plan, &wanted);
}

/* Until the digests are done, the GPU is still at the program's own work. */
static void await_drain(struct sf_lane *lane, size_t end, bool moved_what_fits)
{
    bool avoidable = moved_what_fits && lane->wanted_bytes > 0 && lane->sifted;
    double since = sf_now_seconds();
    sf_flow_hold_training(lane->flow, lane->taken >= end, POLL_SECONDS);
    if (avoidable)
        lane->waited_seconds += sf_now_seconds() - since;
}

static bool would_idle(struct sf_lane *lane, void *stream)
{
    sf_unlock(&lane->flow->monitor);
    bool idle = lane->device->ops->stream_state(lane->device, stream) == SF_STREAM_IDLE;
    sf_lock(&lane->flow->monitor);
    return idle;
}

/*
 * This waits on the host. Parking the stream on a value that a later CUDA call releases would
 * deadlock with lazy kernel loading.
 */
double sf_lane_protect(struct sf_lane *lane, enum sf_protection protection, void *stream)
{
    struct sf_flow *flow = lane->flow;
    size_t end = protection == SF_PROTECT_UNSTABLE ? lane->unstable_blocks : lane->block_count;
    bool at_call = protection == SF_PROTECT_UNSTABLE || protection == SF_PROTECT_ALL;
    bool may_move = protection == SF_PROTECT_STABLE;
    double idle_since = sf_now_seconds();
    size_t to_move = at_call && wants_all_in_spare(lane) ? lane->block_count : end;
    sf_lock(&flow->monitor);
    bool moved =
        at_call && exposed(lane, to_move) && move_to_spare(lane, SF_AT_CALL, to_move, stream);
    if (lane->held)
        sf_notify(&flow->monitor);
    lane->held = false;
    while (exposed(lane, end)) {
        if (may_move && would_idle(lane, stream)) {
            may_move = false;
            idle_since = sf_now_seconds();
            if (exposed(lane, end))
                move_to_spare(lane, SF_AT_FENCE, end, stream);
        } else {
            await_drain(lane, end, !may_move);
        }
    }
    sf_unlock(&flow->monitor);
    /* The drain waits for the same mark, and reports any failure. */
    if (protection == SF_PROTECT_ALL && lane->job_count > 0)
        (void)lane->device->ops->await_mark(
            lane->device, moved ? lane->spare.areas[SF_AT_CALL].filled : lane->digested);
    return may_move ? 0 : sf_now_seconds() - idle_since;
}
