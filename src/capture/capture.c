/* The capture's worker threads, its calls for the training thread, and its block source. */
#include "capture/capture.h"

#include "base/log.h"

/*
 * The workers must be able to check bytes faster than PCIe brings them. Pinning holds a lock of the
 * driver's, and with more than three threads at it, training cannot launch its kernels.
 */
enum { MAX_WORKERS = 12, MAX_PINNERS = 3, CHECKED_AHEAD = 4 };

struct sf_capture {
    struct sf_block_source source; /* first, so that a source is its capture */
    struct sf_tensor_set unstable;
    struct sf_pipeline pipeline;
    uint64_t spare_limit;
    pthread_t workers[MAX_WORKERS];
    size_t worker_count;
    struct sf_gpu_capture
        *gpus[SF_MAX_DEVICES]; /* in the order they were opened; added under the lock */
    size_t gpu_count;
};

/* ---- Workers ---- */

static void digest_host_chunk(struct sf_snapshot *snapshot, size_t number, const uint8_t *data)
{
    const struct sf_plan *plan = snapshot->plan;
    size_t size = plan->manifest.chunks[number].stored_bytes;
    snapshot->chunks[number].digest = sf_digest_of(data, size);
    snapshot->chunks[number].non_finite =
        sf_count_non_finite(data, size, plan->buffers[plan->sources[number].buffer].mask);
}

static void diff_host_block(struct sf_snapshot *snapshot, const struct sf_block_layout *layout)
{
    for (size_t i = layout->first_chunk; i < layout->end_chunk; i++) {
        if (snapshot->chunks[i].candidate) {
            digest_host_chunk(snapshot, i, snapshot->plan->sources[i].data);
            sf_chunk_diff(&snapshot->chunks[i]);
        }
    }
}

/* Without memory for the marks, the next snapshot copies the whole block. */
static void mark_slot(const struct sf_snapshot *snapshot, const struct sf_block *block)
{
    struct sf_slot *slot = block->slot;
    size_t first = block->layout->first_chunk, count = block->layout->end_chunk - first;
    free(slot->marks);
    slot->marks = block->layout->device == SF_HOST ? NULL : calloc(count, sizeof *slot->marks);
    slot->mark_count = slot->marks ? count : 0;
    for (size_t i = first; i < first + slot->mark_count; i++) {
        const struct sf_chunk_state *chunk = &snapshot->chunks[i];
        if (!chunk->torn && (chunk->in_slot || sf_snapshot_stages(snapshot, i)))
            slot->marks[i - first] = sf_chunk_mark(snapshot, block, i);
    }
}

/* Copies a host block in, or checks a GPU block against the digests made at the call. Returns
 * whether the block is torn. */
static bool complete_block(struct sf_snapshot *snapshot, const struct sf_block *block)
{
    const struct sf_plan *plan = snapshot->plan;
    const struct sf_block_layout *layout = block->layout;
    if (!block->slot) {
        for (size_t i = layout->first_chunk; layout->size == 0 && i < layout->end_chunk; i++)
            digest_host_chunk(snapshot, i, plan->sources[i].data);
        return false;
    }
    bool torn = false;
    uint8_t *slot = block->slot->buffer.data;
    size_t filled = 0;
    for (size_t i = layout->first_chunk; i < layout->end_chunk; i++) {
        size_t offset = sf_offset_in(plan, layout, i), size = plan->manifest.chunks[i].stored_bytes;
        memset(slot + filled, 0, offset - filled);
        filled = offset + size;
        if (!sf_snapshot_stages(snapshot, i))
            continue;
        if (layout->device == SF_HOST)
            digest_host_chunk(snapshot, i, memcpy(slot + offset, plan->sources[i].data, size));
        else if (!sf_digest_equal(sf_digest_of(slot + offset, size), snapshot->chunks[i].digest))
            torn = snapshot->chunks[i].torn = true;
    }
    memset(slot + filled, 0, layout->size - filled);
    mark_slot(snapshot, block);
    return torn;
}

/*
 * If all workers check at once, they starve the thread that feeds the GPU. So they stay just ahead
 * of the store, unless the memory writer is waiting for its image, or the drain for slots.
 */
static bool may_check(const struct sf_pipeline *pipeline)
{
    return pipeline->completing + pipeline->ready.count < CHECKED_AHEAD ||
           pipeline->staging.arena.images > 0 ||
           pipeline->staging.wanted < pipeline->snapshot->plan->slot_count;
}

/* One pinner at a time disturbs training least, and is enough unless a snapshot lacks slots. */
static bool may_grow(const struct sf_pipeline *pipeline)
{
    const struct sf_staging *staging = &pipeline->staging;
    size_t pinners = pipeline->snapshot && sf_staging_is_growing(staging) ? MAX_PINNERS : 1;
    return sf_staging_wants_more(staging) && (!staging->pin_for || staging->being_made < pinners);
}

static struct sf_block *take_work(struct sf_pipeline *pipeline)
{
    if (pipeline->host_taken == pipeline->host_blocks || pipeline->diffed < pipeline->host_blocks ||
        !sf_pipeline_can_start_block(pipeline, &pipeline->snapshot->blocks[pipeline->host_taken]))
        return pipeline->staged.first && may_check(pipeline) ? sf_queue_pop(&pipeline->staged)
                                                             : NULL;
    struct sf_block *block = &pipeline->snapshot->blocks[pipeline->host_taken++];
    sf_pipeline_start_block(pipeline, block);
    return block;
}

static void *work(void *context)
{
    struct sf_capture *capture = context;
    struct sf_pipeline *pipeline = &capture->pipeline;
    sf_lock(&pipeline->monitor);
    while (!pipeline->stopping) {
        struct sf_block *block = take_work(pipeline);
        if (!block && pipeline->diff_taken < pipeline->host_blocks) {
            block = &pipeline->snapshot->blocks[pipeline->diff_taken++];
            sf_unlock(&pipeline->monitor);
            diff_host_block(pipeline->snapshot, block->layout);
            sf_lock(&pipeline->monitor);
            pipeline->diffed++;
        } else if (block) {
            bool wanted = pipeline->error.status == SF_OK;
            pipeline->completing++;
            sf_unlock(&pipeline->monitor);
            bool torn = wanted && complete_block(pipeline->snapshot, block);
            sf_lock(&pipeline->monitor);
            pipeline->completing--;
            pipeline->torn |= torn;
            pipeline->host_copied += block->layout->device == SF_HOST;
            sf_queue_push(&pipeline->ready, block);
        } else if (may_grow(pipeline)) {
            sf_status status = sf_staging_grow(&pipeline->staging);
            if (pipeline->snapshot)
                sf_error_keep(&pipeline->error, status);
        } else {
            sf_await(&pipeline->monitor);
            continue;
        }
        sf_notify(&pipeline->monitor);
    }
    sf_unlock(&pipeline->monitor);
    return NULL;
}

/* ---- The training thread ---- */

static sf_status gpu_for(struct sf_capture *capture, int ordinal, struct sf_gpu_capture **gpu)
{
    for (size_t i = 0; i < capture->gpu_count; i++) {
        *gpu = capture->gpus[i];
        if ((*gpu)->device->ordinal == ordinal)
            return SF_OK;
    }
    SF_TRY(sf_gpu_capture_open(&capture->pipeline, ordinal, capture->spare_limit, gpu));
    sf_lock(&capture->pipeline.monitor);
    capture->gpus[capture->gpu_count++] = *gpu;
    sf_unlock(&capture->pipeline.monitor);
    return SF_OK;
}

sf_status sf_capture_open_gpu(struct sf_capture *capture)
{
    struct sf_gpu_capture *gpu;
    int ordinal = sf_device_in_use();
    sf_status status = ordinal == SF_HOST ? SF_OK : gpu_for(capture, ordinal, &gpu);
    /*
     * The state may all lie on the host. If it does not, the first plan meets this failure again.
     */
    return capture->spare_limit == SF_AUTO ? SF_OK : status;
}

static sf_status open_gpus(struct sf_capture *capture, const struct sf_plan *plan,
                           struct sf_device **any)
{
    *any = NULL;
    for (size_t i = 0; i < plan->manifest.buffer_count; i++) {
        struct sf_gpu_capture *gpu;
        if (plan->buffers[i].device == SF_HOST)
            continue;
        SF_TRY(gpu_for(capture, plan->buffers[i].device, &gpu));
        *any = gpu->device;
    }
    return SF_OK;
}

sf_status sf_capture_prepare(struct sf_capture *capture, const struct sf_plan *plan)
{
    struct sf_pipeline *pipeline = &capture->pipeline;
    struct sf_device *device;
    SF_TRY(open_gpus(capture, plan, &device));
    sf_lock(&pipeline->monitor);
    sf_status status =
        sf_staging_aim(&pipeline->staging, plan->slot_bytes, plan->slot_count, device);
    if (sf_staging_wants_more(&pipeline->staging))
        sf_notify(&pipeline->monitor);
    sf_unlock(&pipeline->monitor);
    return status;
}

bool sf_capture_has_gpu(const struct sf_capture *capture)
{
    return capture->gpu_count > 0;
}

bool sf_capture_is_preparing(struct sf_capture *capture)
{
    sf_lock(&capture->pipeline.monitor);
    bool growing = sf_staging_is_growing(&capture->pipeline.staging);
    sf_unlock(&capture->pipeline.monitor);
    return growing;
}

struct sf_staging *sf_capture_staging(struct sf_capture *capture)
{
    return &capture->pipeline.staging;
}

struct sf_tensor_set *sf_capture_unstable(struct sf_capture *capture)
{
    return &capture->unstable;
}

static void *stream_of(const struct sf_streams *streams, const struct sf_gpu_capture *gpu)
{
    return sf_stream_of(streams, gpu->device->ordinal);
}

sf_status sf_capture_digest_ahead(struct sf_capture *capture, const struct sf_streams *streams)
{
    for (size_t i = 0; i < capture->gpu_count; i++)
        SF_TRY(sf_gpu_capture_digest_ahead(capture->gpus[i], stream_of(streams, capture->gpus[i])));
    return SF_OK;
}

void sf_capture_forget_ahead(struct sf_capture *capture)
{
    for (size_t i = 0; i < capture->gpu_count; i++)
        sf_gpu_capture_forget_ahead(capture->gpus[i]);
}

sf_status sf_capture_start(struct sf_capture *capture, struct sf_snapshot *snapshot,
                           const struct sf_streams *streams)
{
    struct sf_pipeline *pipeline = &capture->pipeline;
    const struct sf_plan *plan = snapshot->plan;
    SF_TRY(sf_capture_prepare(capture, plan));
    for (size_t i = 0; i < capture->gpu_count; i++)
        SF_TRY(sf_gpu_capture_digest(capture->gpus[i], snapshot,
                                     stream_of(streams, capture->gpus[i])));

    sf_lock(&pipeline->monitor);
    /*
     * Aiming again retries slots that could not be made between snapshots, when nobody heard of the
     * failure.
     */
    sf_status status = sf_staging_aim(&pipeline->staging, plan->slot_bytes, plan->slot_count, NULL);
    pipeline->snapshot = snapshot;
    pipeline->host_blocks = pipeline->host_taken = pipeline->host_copied = pipeline->finished = 0;
    pipeline->error.status = SF_OK;
    sf_error_keep(&pipeline->error, status);
    pipeline->torn = pipeline->writer_began = false;
    while (pipeline->host_blocks < plan->block_count &&
           plan->blocks[pipeline->host_blocks].device == SF_HOST)
        pipeline->host_blocks++;
    pipeline->diff_taken = pipeline->diffed =
        snapshot->candidate_count > 0 ? 0 : pipeline->host_blocks;
    for (size_t i = 0; i < capture->gpu_count; i++)
        sf_gpu_capture_start(capture->gpus[i]);
    sf_notify_and_unlock(&pipeline->monitor);
    return SF_OK;
}

double sf_capture_protect(struct sf_capture *capture, enum sf_protection protection,
                          const struct sf_streams *streams)
{
    double lost_seconds = 0;
    for (size_t i = 0; i < capture->gpu_count; i++)
        lost_seconds += sf_gpu_capture_protect(capture->gpus[i], protection,
                                               stream_of(streams, capture->gpus[i]));
    struct sf_pipeline *pipeline = &capture->pipeline;
    sf_lock(&pipeline->monitor);
    while (pipeline->host_copied < pipeline->host_blocks)
        sf_pipeline_hold_training(pipeline, pipeline->host_taken == pipeline->host_blocks, 1);
    sf_unlock(&pipeline->monitor);
    return lost_seconds;
}

/* ---- The block source ---- */

/* The caller holds the lock. */
static void retire(struct sf_pipeline *pipeline, struct sf_block *block)
{
    if (block->slot && !block->slot->holder)
        sf_staging_give(&pipeline->staging, block->slot);
    pipeline->gpudirect_out -= block->gpudirect_digests != NULL;
    pipeline->finished++;
    sf_notify(&pipeline->monitor);
}

static sf_status await_diff(struct sf_block_source *source)
{
    struct sf_capture *capture = (struct sf_capture *)source;
    struct sf_pipeline *pipeline = &capture->pipeline;
    if (pipeline->snapshot->candidate_count == 0)
        return SF_OK;
    sf_lock(&pipeline->monitor);
    while (pipeline->diffed < pipeline->host_blocks)
        sf_await(&pipeline->monitor);
    for (size_t i = 0; i < capture->gpu_count; i++)
        while (!capture->gpus[i]->diffed)
            sf_await(&pipeline->monitor);
    sf_unlock(&pipeline->monitor);
    return SF_OK;
}

static struct sf_block *next(struct sf_block_source *source)
{
    struct sf_pipeline *pipeline = &((struct sf_capture *)source)->pipeline;
    struct sf_block *block = NULL;
    sf_lock(&pipeline->monitor);
    if (!pipeline->writer_began && pipeline->snapshot->candidate_count > 0)
        sf_notify(&pipeline->monitor);
    pipeline->writer_began = true;
    while (!block && pipeline->finished < pipeline->snapshot->plan->block_count) {
        block = sf_queue_pop(&pipeline->ready);
        if (!block) {
            sf_await(&pipeline->monitor);
        } else if (pipeline->torn || pipeline->error.status != SF_OK ||
                   !(block->slot || block->gpudirect_digests)) {
            /* A torn capture still runs to its end, to find every tensor that changed. */
            retire(pipeline, block);
            block = NULL;
        }
    }
    if (pipeline->staged.first)
        sf_notify(&pipeline->monitor);
    sf_unlock(&pipeline->monitor);
    return block;
}

static void release(struct sf_block_source *source, struct sf_block *block, sf_status status)
{
    struct sf_capture *capture = (struct sf_capture *)source;
    sf_lock(&capture->pipeline.monitor);
    sf_error_keep(&capture->pipeline.error, status);
    retire(&capture->pipeline, block);
    sf_unlock(&capture->pipeline.monitor);
}

void sf_capture_hold(struct sf_capture *capture, struct sf_block *block, const void *holder)
{
    sf_lock(&capture->pipeline.monitor);
    block->slot->holder = holder;
    retire(&capture->pipeline, block);
    sf_unlock(&capture->pipeline.monitor);
}

void sf_capture_report(struct sf_capture *capture, sf_status status)
{
    sf_lock(&capture->pipeline.monitor);
    sf_error_keep(&capture->pipeline.error, status);
    sf_notify_and_unlock(&capture->pipeline.monitor);
}

static sf_status finish(struct sf_block_source *source, sf_status status)
{
    struct sf_capture *capture = (struct sf_capture *)source;
    struct sf_pipeline *pipeline = &capture->pipeline;
    struct sf_snapshot *snapshot = pipeline->snapshot;
    sf_capture_report(capture, status);
    /* After a failure no block comes out, and this sees the remaining ones through. */
    (void)next(source);
    sf_lock(&pipeline->monitor);
    for (size_t i = 0; i < capture->gpu_count; i++)
        while (capture->gpus[i]->busy)
            sf_await(&pipeline->monitor);
    pipeline->snapshot = NULL;
    status = sf_error_raise(&pipeline->error);
    bool torn = status == SF_OK && pipeline->torn;
    sf_unlock(&pipeline->monitor);
    return torn ? sf_snapshot_fail_torn(snapshot, &capture->unstable) : status;
}

static const struct sf_block_source_ops source_ops = {await_diff, next, release, finish};

struct sf_block_source *sf_capture_blocks(struct sf_capture *capture)
{
    return &capture->source;
}

/* ---- Figures, opening and closing ---- */

void sf_capture_add_stats(struct sf_capture *capture, struct sf_stats *stats)
{
    struct sf_pipeline *pipeline = &capture->pipeline;
    sf_lock(&pipeline->monitor);
    stats->staging_bytes += pipeline->staging.count * pipeline->staging.slot_bytes;
    stats->stalled_seconds += pipeline->stalled_seconds;
    for (size_t i = 0; i < capture->gpu_count; i++) {
        stats->spare_bytes += capture->gpus[i]->spare.region.size;
        stats->spare_peak_bytes += capture->gpus[i]->spare_peak_bytes;
        stats->spare_wanted_bytes =
            sf_max(stats->spare_wanted_bytes, sf_align_up(capture->gpus[i]->wanted_bytes, SF_MIB));
        stats->spare_would_save_seconds += capture->gpus[i]->waited_seconds;
    }
    sf_unlock(&pipeline->monitor);
}

sf_status sf_capture_open(struct sf_volume *volume, uint64_t staging_limit, uint64_t spare_limit,
                          struct sf_capture **opened)
{
    struct sf_capture *capture = sf_allocate(1, sizeof *capture);
    SF_CHECK_MEMORY(capture);
    capture->source.ops = &source_ops;
    sf_monitor_init(&capture->pipeline.monitor);
    capture->pipeline.staging = (struct sf_staging){.monitor = &capture->pipeline.monitor,
                                                    .limit_bytes = staging_limit,
                                                    .neighbours = SF_ALONE};
    capture->pipeline.volume = volume;
    capture->spare_limit = spare_limit;
    size_t workers = sf_min(sf_cpu_count(), MAX_WORKERS);
    sf_status status = sf_threads_start(capture->workers, workers, &capture->worker_count,
                                        "sf-stage", work, capture);
    if (status == SF_OK)
        *opened = capture;
    else
        sf_capture_close(capture);
    return status;
}

void sf_capture_close(struct sf_capture *capture)
{
    if (!capture)
        return;
    struct sf_pipeline *pipeline = &capture->pipeline;
    sf_lock(&pipeline->monitor);
    pipeline->stopping = true;
    sf_staging_move(&pipeline->staging, (struct sf_arena){0}, 0);
    sf_notify_and_unlock(&pipeline->monitor);
    sf_threads_join(capture->workers, capture->worker_count);
    for (size_t i = 0; i < capture->gpu_count; i++)
        sf_gpu_capture_close(capture->gpus[i]);
    sf_monitor_destroy(&pipeline->monitor);
    sf_tensor_set_free(&capture->unstable);
    free(capture);
    uint64_t left_bytes = sf_regions_reclaim(SF_RECLAIM_SECONDS);
    if (left_bytes > 0)
        sf_warn_once("a GPU is still busy, as with a pending collective, so %s of spare and pinned "
                     "memory stay until a later call of stillframe finds it idle",
                     sf_format_bytes(left_bytes).text);
}
