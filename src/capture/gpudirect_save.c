/*
 * GPUDirect for a save. The NIC reads the spare, so the GPU makes the checks that the host would.
 */
#include "capture/gpu_capture.h"

/* The first tasks stay zero, and padding is copied from them. */
enum { ZERO_TASKS = SF_MAX_PADDING_BYTES / sizeof(struct sf_kernel_task) + 1 };

struct run {
    struct sf_gpu_capture *gpu;
    struct sf_block *first, *end;
    struct sf_kernel_task *tasks;
};

static sf_status run_kernel(const struct run *run, enum sf_kernel kernel,
                            const struct sf_kernel_task *end)
{
    return sf_device_run(run->gpu->device, kernel, run->tasks, (size_t)(end - run->tasks));
}

/* Zeroes all of a stretch but its changed chunks. Returns the next free task. */
static struct sf_kernel_task *zero_stretch(const struct run *run, const struct sf_block *block,
                                           const struct sf_stretch *stretch,
                                           struct sf_kernel_task *task)
{
    const struct sf_snapshot *snapshot = run->gpu->snapshot;
    size_t from = stretch->offset;
    for (size_t i = stretch->first_chunk; i <= stretch->end_chunk; i++) {
        bool past = i == stretch->end_chunk;
        if (!past && snapshot->chunks[i].unchanged)
            continue;
        size_t to =
            past ? stretch->offset + stretch->size : sf_offset_in(snapshot->plan, block->layout, i);
        if (to > from)
            *task++ = (struct sf_kernel_task){.source = (const uint8_t *)run->gpu->checks.tasks,
                                              .copy_to = block->spare + from,
                                              .size = (uint32_t)(to - from)};
        from = past ? to : to + snapshot->plan->manifest.chunks[i].stored_bytes;
    }
    return task;
}

static sf_status zero_padding(const struct run *run)
{
    struct sf_kernel_task *task = run->tasks;
    for (const struct sf_block *block = run->first; block < run->end; block++)
        for (struct sf_stretch it = {0}; sf_snapshot_next_stretch(run->gpu->snapshot, block, &it);)
            task = zero_stretch(run, block, &it, task);
    return run_kernel(run, SF_KERNEL_COPY, task);
}

/* Digests each changed chunk, to compare with the call's digest, and then each MiB, for the server.
 */
static sf_status digest_blocks(const struct run *run)
{
    const struct sf_snapshot *snapshot = run->gpu->snapshot;
    const struct sf_plan *plan = snapshot->plan;
    struct sf_kernel_task *task = run->tasks;
    for (const struct sf_block *block = run->first; block < run->end; block++) {
        for (size_t i = block->layout->first_chunk; i < block->layout->end_chunk; i++)
            if (!snapshot->chunks[i].unchanged)
                *task++ = (struct sf_kernel_task){.source = block->spare +
                                                            sf_offset_in(plan, block->layout, i),
                                                  .size = plan->manifest.chunks[i].stored_bytes};
        for (struct sf_stretch it = {0}; sf_snapshot_next_stretch(snapshot, block, &it);)
            for (size_t at = 0; at < it.size; at += SF_MIB)
                *task++ = (struct sf_kernel_task){.source = block->spare + it.offset + at,
                                                  .size = (uint32_t)sf_min(SF_MIB, it.size - at)};
    }
    return run_kernel(run, SF_KERNEL_DIGEST, task);
}

static bool collect(const struct run *run, struct sf_digest *digests)
{
    struct sf_chunk_state *chunks = run->gpu->snapshot->chunks;
    const struct sf_kernel_task *task = run->tasks;
    bool torn = false;
    for (struct sf_block *block = run->first; block < run->end; block++) {
        for (size_t i = block->layout->first_chunk; i < block->layout->end_chunk; i++)
            if (!chunks[i].unchanged && !sf_digest_equal((task++)->digest, chunks[i].digest))
                torn = chunks[i].torn = true;
        block->gpudirect_digests = digests;
        for (struct sf_stretch it = {0}; sf_snapshot_next_stretch(run->gpu->snapshot, block, &it);)
            for (size_t at = 0; at < it.size; at += SF_MIB)
                *digests++ = (task++)->digest;
    }
    return torn;
}

sf_status sf_gpudirect_prepare(struct sf_gpu_capture *gpu, size_t first, size_t end, bool *torn)
{
    struct run run = {gpu, &gpu->blocks[first], &gpu->blocks[end], NULL};
    struct sf_spare_area *area = run.first->spare_area;
    size_t chunks = 0, spans = 0;
    for (const struct sf_block *block = run.first; block < run.end; block++) {
        chunks += block->layout->end_chunk - block->layout->first_chunk;
        for (struct sf_stretch it = {0}; sf_snapshot_next_stretch(gpu->snapshot, block, &it);)
            spans += sf_divide_up(it.size, SF_MIB);
    }
    free(area->digests);
    SF_CHECK_MEMORY(area->digests = sf_allocate(spans, sizeof *area->digests));
    SF_TRY(sf_task_list_reserve(&gpu->checks, gpu->device, ZERO_TASKS + chunks + spans));
    memset(gpu->checks.tasks, 0, ZERO_TASKS * sizeof *gpu->checks.tasks);
    run.tasks = gpu->checks.tasks + ZERO_TASKS;

    SF_TRY(gpu->device->ops->await_event(gpu->device, area->filled));
    SF_TRY(zero_padding(&run));
    SF_TRY(digest_blocks(&run));
    *torn = collect(&run, area->digests);
    return SF_OK;
}
