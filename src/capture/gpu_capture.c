#include "capture/gpu_capture.h"

sf_status sf_lane_launch(struct sf_lane *lane, void *stream, enum sf_kernel kernel,
                         size_t first_job, size_t end_job, void **mark)
{
    struct sf_device *device = lane->device;
    SF_TRY(device->ops->launch(device, stream, kernel, lane->list.jobs + first_job,
                               end_job - first_job));
    sf_status status = device->ops->set_mark(device, stream, mark);
    /* With no mark, nothing could tell later when the kernel is done with the jobs. */
    if (status != SF_OK)
        (void)device->ops->await_stream(device, stream);
    return status;
}

sf_status sf_lane_digest_ahead(struct sf_lane *lane, void *stream)
{
    if (lane->job_count == lane->unstable_jobs)
        return SF_OK;
    SF_TRY(sf_check_not_recording(lane->device, stream));
    SF_TRY(sf_lane_launch(lane, stream, SF_KERNEL_DIGEST, lane->unstable_jobs, lane->job_count,
                          &lane->digested));
    lane->ahead = true;
    lane->ahead_stream = stream;
    return SF_OK;
}

void sf_lane_forget_ahead(struct sf_lane *lane)
{
    /* The kernel must be done with the jobs before they change. A failure will show again. */
    if (lane->ahead)
        (void)lane->device->ops->await_mark(lane->device, lane->digested);
    lane->ahead = false;
}

static void find_blocks(struct sf_lane *lane, struct sf_plan *plan, size_t *chunks,
                        size_t *unstable_chunks)
{
    lane->plan = plan;
    lane->block_count = lane->unstable_blocks = *chunks = *unstable_chunks = 0;
    for (size_t i = 0; i < plan->block_count; i++) {
        struct sf_block *block = &plan->blocks[i];
        if (block->device != lane->device->ordinal)
            continue;
        if (lane->block_count++ == 0)
            lane->blocks = block;
        lane->unstable_blocks += !block->stable;
    }
    for (size_t i = 0; i < plan->manifest.buffer_count; i++) {
        const struct sf_buffer *buffer = &plan->buffers[i];
        if (buffer->device != lane->device->ordinal)
            continue;
        if (*chunks == 0)
            lane->first_chunk = plan->manifest.first_chunk[i];
        *chunks += sf_buffer_chunks(buffer);
        *unstable_chunks += buffer->stable ? 0 : sf_buffer_chunks(buffer);
    }
}

static struct sf_job job_for(const struct sf_lane *lane, size_t number)
{
    const struct sf_plan *plan = lane->plan;
    const struct sf_source *source = &plan->sources[lane->first_chunk + number];
    return (struct sf_job){.source = source->data,
                           .mask = plan->buffers[source->buffer].mask,
                           .size = plan->manifest.chunks[lane->first_chunk + number].stored_bytes};
}

static bool stable_jobs_match(const struct sf_lane *lane, size_t count, size_t unstable)
{
    bool match = count == lane->job_count && unstable == lane->unstable_jobs;
    for (size_t i = unstable; match && i < count; i++) {
        const struct sf_job *queued = &lane->list.jobs[i], wanted = job_for(lane, i);
        match = queued->source == wanted.source && queued->size == wanted.size &&
                queued->mask == wanted.mask;
    }
    return match;
}

sf_status sf_lane_digest(struct sf_lane *lane, struct sf_plan *plan, void *stream)
{
    size_t count, unstable;
    find_blocks(lane, plan, &count, &unstable);
    bool stable_done =
        lane->ahead && lane->ahead_stream == stream && stable_jobs_match(lane, count, unstable);
    if (!stable_done)
        sf_lane_forget_ahead(lane);
    lane->job_count = lane->unstable_jobs = 0;
    if (count == 0)
        return SF_OK;
    SF_TRY(sf_job_list_reserve(&lane->list, lane->device, count));
    lane->job_count = count;
    lane->unstable_jobs = unstable;
    for (size_t i = 0; i < (stable_done ? unstable : count); i++)
        lane->list.jobs[i] = job_for(lane, i);

    SF_TRY(sf_check_not_recording(lane->device, stream));
    SF_TRY(sf_lane_launch(lane, stream, SF_KERNEL_DIGEST, 0, stable_done ? unstable : count,
                          &lane->digested));
    /* Until the lane starts, these digests too are only ahead of a snapshot that may not come. */
    lane->ahead = true;
    return SF_OK;
}

void sf_lane_start(struct sf_lane *lane)
{
    lane->ahead = false;
    lane->taken = lane->drained = 0;
    lane->busy = lane->job_count > 0;
    lane->sifted = !lane->busy;
    lane->held = true;
    lane->spare.used_bytes = lane->wanted_bytes = 0;
    lane->waited_seconds = 0;
}

sf_status sf_lane_open(struct sf_flow *flow, int ordinal, uint64_t spare_limit,
                       struct sf_lane **opened)
{
    struct sf_device *device;
    SF_TRY(sf_device_get(ordinal, &device));
    SF_TRY(device->ops->load_kernels(device));
    struct sf_lane *lane = sf_allocate(1, sizeof *lane);
    if (!lane)
        return sf_fail_memory();
    *lane = (struct sf_lane){.flow = flow, .device = device};
    sf_status status = sf_spare_open(&lane->spare, device, spare_limit);
    if (status == SF_OK)
        status = sf_thread_start(&lane->thread, "sf-drain", sf_lane_run, lane);
    if (status == SF_OK) {
        *opened = lane;
        return SF_OK;
    }
    sf_spare_close(&lane->spare);
    free(lane);
    return status;
}

void sf_lane_close(struct sf_lane *lane)
{
    pthread_join(lane->thread, NULL);
    sf_lane_forget_ahead(lane);
    sf_spare_close(&lane->spare);
    sf_job_list_free(&lane->list, lane->device);
    sf_job_list_free(&lane->checks, lane->device);
    if (lane->digested)
        lane->device->ops->release_mark(lane->device, lane->digested);
    free(lane);
}
