/* Makes a GPU's tensors safe to change: it moves blocks to the spare, or waits for the drain. */
#include "capture/gpu_capture.h"

#define POLL_SECONDS 0.0002

/*
 * Whether a block before `end` has yet to leave its tensors. The callers of these helpers hold the
 * pipeline's lock.
 */
static bool exposed(const struct sf_gpu_capture *gpu, size_t end)
{
    for (size_t i = gpu->drained; gpu->busy && i < end; i++)
        if (!gpu->blocks[i].spare_area)
            return true;
    return false;
}

static sf_status fill_spare(struct sf_gpu_capture *gpu, struct sf_spare_area *area, size_t first,
                            size_t end, void *stream)
{
    const struct sf_block *last = &gpu->blocks[end - 1];
    size_t first_task = gpu->blocks[first].layout->first_chunk - gpu->first_chunk;
    size_t end_task = last->layout->end_chunk - gpu->first_chunk;
    /* Between the blocks may lie chunks that another rank stores. */
    for (size_t i = first_task; i < end_task; i++)
        gpu->list.tasks[i].copy_to = NULL;
    for (size_t i = first; i < end; i++) {
        struct sf_block *block = &gpu->blocks[i];
        block->spare = gpu->spare.region.data + gpu->spare.used_bytes;
        gpu->spare.used_bytes += block->layout->size;
        for (size_t chunk = block->layout->first_chunk; chunk < block->layout->end_chunk; chunk++)
            gpu->list.tasks[chunk - gpu->first_chunk].copy_to =
                block->spare + sf_offset_in(gpu->snapshot->plan, block->layout, chunk);
    }
    gpu->spare_peak_bytes = sf_max(gpu->spare_peak_bytes, gpu->spare.used_bytes);
    SF_TRY(sf_gpu_capture_launch(gpu, stream, SF_KERNEL_COPY, first_task, end_task, &area->filled));
    for (size_t i = first; i < end; i++)
        gpu->blocks[i].spare_area = area;
    return SF_OK;
}

/* The first of the blocks before `end` that are free to move and fit, together, in `room`. */
static size_t first_movable(const struct sf_gpu_capture *gpu, size_t end, uint64_t room,
                            uint64_t *bytes)
{
    size_t first = end;
    for (*bytes = 0; first > gpu->taken; first--) {
        const struct sf_block *block = &gpu->blocks[first - 1];
        if (block->spare_area || block->layout->size > room - *bytes)
            break;
        *bytes += block->layout->size;
    }
    return first;
}

/* Moves the last blocks, so that the drain meanwhile shortens the wait for the first ones. */
static bool move_to_spare(struct sf_gpu_capture *gpu, enum sf_moment moment, size_t end,
                          void *stream)
{
    struct sf_pipeline *pipeline = gpu->pipeline;
    struct sf_spare *spare = &gpu->spare;
    uint64_t bytes, wanted_bytes;
    if (pipeline->error.status != SF_OK ||
        first_movable(gpu, end, UINT64_MAX, &wanted_bytes) == end)
        return false;
    size_t first = first_movable(gpu, end, spare->region.size - spare->used_bytes, &bytes);
    if (bytes < wanted_bytes)
        gpu->wanted_bytes = sf_max(gpu->wanted_bytes, spare->used_bytes) + wanted_bytes;
    sf_status status =
        first < end ? fill_spare(gpu, &spare->areas[moment], first, end, stream) : SF_OK;
    sf_error_keep(&pipeline->error, status);
    sf_notify(&pipeline->monitor);
    return first < end && status == SF_OK;
}

/* With GPUDirect and a spare that the user has made large enough, no byte need touch the host. */
static bool wants_all_in_spare(const struct sf_gpu_capture *gpu)
{
    if (!gpu->spare.chosen || gpu->block_count == 0)
        return false;
    size_t size = 0;
    for (size_t i = 0; i < gpu->block_count; i++)
        size += gpu->blocks[i].layout->size;
    struct sf_region wanted = {.size = gpu->spare.region.size};
    return size <= wanted.size && sf_pipeline_reaches(gpu->pipeline, gpu->snapshot, &wanted);
}

/* The wait for the digests is not counted, since the GPU is still at the program's own work. */
static void await_drain(struct sf_gpu_capture *gpu, size_t end, bool moved_what_fits)
{
    bool avoidable = moved_what_fits && gpu->wanted_bytes > 0 && gpu->diffed;
    double since = sf_now_seconds();
    sf_pipeline_hold_training(gpu->pipeline, gpu->taken >= end, POLL_SECONDS);
    if (avoidable)
        gpu->waited_seconds += sf_now_seconds() - since;
}

static bool would_idle(struct sf_gpu_capture *gpu, void *stream)
{
    sf_unlock(&gpu->pipeline->monitor);
    bool idle = gpu->device->ops->stream_state(gpu->device, stream) == SF_STREAM_IDLE;
    sf_lock(&gpu->pipeline->monitor);
    return idle;
}

/*
 * This waits on the host. Parking the stream on a value that a later CUDA call releases would
 * deadlock with lazy kernel loading.
 */
double sf_gpu_capture_protect(struct sf_gpu_capture *gpu, enum sf_protection protection,
                              void *stream)
{
    struct sf_pipeline *pipeline = gpu->pipeline;
    size_t end = protection == SF_PROTECT_UNSTABLE ? gpu->unstable_blocks : gpu->block_count;
    bool at_call = protection == SF_PROTECT_UNSTABLE || protection == SF_PROTECT_ALL;
    bool may_move = protection == SF_PROTECT_STABLE;
    double idle_since = sf_now_seconds();
    size_t to_move = at_call && wants_all_in_spare(gpu) ? gpu->block_count : end;
    sf_lock(&pipeline->monitor);
    bool moved =
        at_call && exposed(gpu, to_move) && move_to_spare(gpu, SF_AT_CALL, to_move, stream);
    if (gpu->held)
        sf_notify(&pipeline->monitor);
    gpu->held = false;
    while (exposed(gpu, end)) {
        if (may_move && would_idle(gpu, stream)) {
            may_move = false;
            idle_since = sf_now_seconds();
            if (exposed(gpu, end))
                move_to_spare(gpu, SF_AT_FENCE, end, stream);
        } else {
            await_drain(gpu, end, !may_move);
        }
    }
    sf_unlock(&pipeline->monitor);
    /* The drain waits for the same event, and reports any failure. */
    if (protection == SF_PROTECT_ALL && gpu->task_count > 0)
        (void)gpu->device->ops->await_event(gpu->device, moved ? gpu->spare.areas[SF_AT_CALL].filled
                                                               : gpu->digested);
    return may_move ? 0 : sf_now_seconds() - idle_since;
}
