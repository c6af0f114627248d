/* Opens a GPU for capturing, and queues the kernels that digest its chunks. */
#include "capture/gpu_capture.h"

sf_status sf_gpu_capture_launch(struct sf_gpu_capture *gpu, void *stream, enum sf_kernel kernel,
                                size_t first_task, size_t end_task, void **event)
{
    struct sf_device *device = gpu->device;
    SF_TRY(device->ops->launch(device, stream, kernel, gpu->list.tasks + first_task,
                               end_task - first_task));
    sf_status status = device->ops->record_event(device, stream, event);
    /* With no event, nothing could tell later when the kernel is done with the tasks. */
    if (status != SF_OK)
        (void)device->ops->await_stream(device, stream);
    return status;
}

sf_status sf_gpu_capture_digest_ahead(struct sf_gpu_capture *gpu, void *stream)
{
    if (gpu->task_count == gpu->unstable_tasks)
        return SF_OK;
    SF_TRY(sf_check_not_recording(gpu->device, stream));
    SF_TRY(sf_gpu_capture_launch(gpu, stream, SF_KERNEL_DIGEST, gpu->unstable_tasks,
                                 gpu->task_count, &gpu->digested));
    gpu->ahead = true;
    gpu->ahead_stream = stream;
    return SF_OK;
}

void sf_gpu_capture_forget_ahead(struct sf_gpu_capture *gpu)
{
    /* The kernel must be done with the tasks before they change. A failure here will show again. */
    if (gpu->ahead)
        (void)gpu->device->ops->await_event(gpu->device, gpu->digested);
    gpu->ahead = false;
}

static void find_blocks(struct sf_gpu_capture *gpu, struct sf_snapshot *snapshot, size_t *chunks,
                        size_t *unstable_chunks)
{
    const struct sf_plan *plan = snapshot->plan;
    gpu->snapshot = snapshot;
    gpu->block_count = gpu->unstable_blocks = *chunks = *unstable_chunks = 0;
    for (size_t i = 0; i < plan->block_count; i++) {
        struct sf_block *block = &snapshot->blocks[i];
        if (block->layout->device != gpu->device->ordinal)
            continue;
        if (gpu->block_count++ == 0)
            gpu->blocks = block;
        gpu->unstable_blocks += !block->layout->stable;
    }
    for (size_t i = 0; i < plan->manifest.buffer_count; i++) {
        const struct sf_buffer *buffer = &plan->buffers[i];
        if (buffer->device != gpu->device->ordinal)
            continue;
        if (*chunks == 0)
            gpu->first_chunk = plan->manifest.first_chunk[i];
        *chunks += sf_buffer_chunks(buffer);
        *unstable_chunks += buffer->stable ? 0 : sf_buffer_chunks(buffer);
    }
}

static struct sf_kernel_task task_for(const struct sf_gpu_capture *gpu, size_t number)
{
    const struct sf_plan *plan = gpu->snapshot->plan;
    const struct sf_source *source = &plan->sources[gpu->first_chunk + number];
    return (struct sf_kernel_task){
        .source = source->data,
        .mask = plan->buffers[source->buffer].mask,
        .size = plan->manifest.chunks[gpu->first_chunk + number].stored_bytes};
}

static bool stable_tasks_match(const struct sf_gpu_capture *gpu, size_t count, size_t unstable)
{
    bool match = count == gpu->task_count && unstable == gpu->unstable_tasks;
    for (size_t i = unstable; match && i < count; i++) {
        const struct sf_kernel_task *queued = &gpu->list.tasks[i], wanted = task_for(gpu, i);
        match = queued->source == wanted.source && queued->size == wanted.size &&
                queued->mask == wanted.mask;
    }
    return match;
}

sf_status sf_gpu_capture_digest(struct sf_gpu_capture *gpu, struct sf_snapshot *snapshot,
                                void *stream)
{
    size_t count, unstable;
    find_blocks(gpu, snapshot, &count, &unstable);
    bool stable_done =
        gpu->ahead && gpu->ahead_stream == stream && stable_tasks_match(gpu, count, unstable);
    if (!stable_done)
        sf_gpu_capture_forget_ahead(gpu);
    gpu->task_count = gpu->unstable_tasks = 0;
    if (count == 0)
        return SF_OK;
    SF_TRY(sf_task_list_reserve(&gpu->list, gpu->device, count));
    gpu->task_count = count;
    gpu->unstable_tasks = unstable;
    for (size_t i = 0; i < (stable_done ? unstable : count); i++)
        gpu->list.tasks[i] = task_for(gpu, i);

    SF_TRY(sf_check_not_recording(gpu->device, stream));
    SF_TRY(sf_gpu_capture_launch(gpu, stream, SF_KERNEL_DIGEST, 0, stable_done ? unstable : count,
                                 &gpu->digested));
    /*
     * Until the GPU's capture starts, these digests too are ahead of a snapshot that may not come.
     */
    gpu->ahead = true;
    return SF_OK;
}

void sf_gpu_capture_start(struct sf_gpu_capture *gpu)
{
    gpu->ahead = false;
    gpu->taken = gpu->drained = 0;
    gpu->busy = gpu->task_count > 0;
    gpu->diffed = !gpu->busy;
    gpu->held = true;
    gpu->spare.used_bytes = gpu->wanted_bytes = 0;
    gpu->waited_seconds = 0;
}

sf_status sf_gpu_capture_open(struct sf_pipeline *pipeline, int ordinal, uint64_t spare_limit,
                              struct sf_gpu_capture **opened)
{
    struct sf_device *device;
    SF_TRY(sf_device_get(ordinal, &device));
    SF_TRY(device->ops->load_kernels(device));
    struct sf_gpu_capture *gpu = sf_allocate(1, sizeof *gpu);
    SF_CHECK_MEMORY(gpu);
    *gpu = (struct sf_gpu_capture){.pipeline = pipeline, .device = device};
    sf_status status = sf_spare_open(&gpu->spare, device, spare_limit);
    if (status == SF_OK)
        status = sf_thread_start(&gpu->thread, "sf-drain", sf_drain_run, gpu);
    if (status == SF_OK) {
        *opened = gpu;
        return SF_OK;
    }
    sf_spare_close(&gpu->spare);
    free(gpu);
    return status;
}

void sf_gpu_capture_close(struct sf_gpu_capture *gpu)
{
    pthread_join(gpu->thread, NULL);
    sf_gpu_capture_forget_ahead(gpu);
    sf_spare_close(&gpu->spare);
    sf_task_list_free(&gpu->list, gpu->device);
    sf_task_list_free(&gpu->checks, gpu->device);
    if (gpu->digested)
        gpu->device->ops->release_event(gpu->device, gpu->digested);
    free(gpu);
}
