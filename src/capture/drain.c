/*
 * The drain thread copies one GPU's blocks to staging memory, one at a time. The copy stream must
 * run dry after each: while it has work, the GPU starts none of the program's own copies, such as
 * loss.item().
 */
#include "capture/gpu_capture.h"

/* Memory that was freed under the snapshot cannot be copied. The check then finds it torn. */
static sf_status copy_out(struct sf_device *device, uint8_t *to, const uint8_t *from, size_t size)
{
    sf_status status = device->ops->copy(device, SF_TO_HOST, to, from, size);
    return status == SF_INVALID ? SF_OK : status;
}

/*
 * Returns the end of the chunks from `first` on that one copy can take: those that the slot lacks,
 * and that lie side by side.
 */
static size_t run_from(const struct sf_snapshot *snapshot, const struct sf_block *block,
                       size_t first, size_t *size)
{
    const struct sf_plan *plan = snapshot->plan;
    size_t next = first;
    for (*size = 0; next < block->layout->end_chunk; next++) {
        size_t at =
            sf_offset_in(plan, block->layout, next) - sf_offset_in(plan, block->layout, first);
        bool adjoins = plan->sources[next].buffer == plan->sources[first].buffer && at == *size;
        bool lacking = sf_snapshot_stages(snapshot, next) && !snapshot->chunks[next].in_slot;
        if (!lacking || !(adjoins || block->spare_area))
            break;
        *size = at + plan->manifest.chunks[next].stored_bytes;
    }
    return sf_max(next, first + 1);
}

/* The marks hold again only once the block has been checked. */
static void find_in_slot(struct sf_snapshot *snapshot, const struct sf_block *block)
{
    struct sf_slot *slot = block->slot;
    size_t first = block->layout->first_chunk;
    for (size_t i = first; i < sf_min(block->layout->end_chunk, first + slot->mark_count); i++)
        snapshot->chunks[i].in_slot = slot->marks[i - first] == sf_chunk_mark(snapshot, block, i);
    slot->mark_count = 0;
}

static sf_status queue_block(struct sf_gpu_capture *gpu, const struct sf_block *block)
{
    const struct sf_plan *plan = gpu->snapshot->plan;
    uint8_t *slot = block->slot->buffer.data;
    find_in_slot(gpu->snapshot, block);
    if (block->spare_area)
        SF_TRY(gpu->device->ops->await_event(gpu->device, block->spare_area->filled));
    size_t end = block->layout->end_chunk;
    for (size_t first = block->layout->first_chunk, next, size; first < end; first = next) {
        size_t at = sf_offset_in(plan, block->layout, first);
        next = run_from(gpu->snapshot, block, first, &size);
        if (size > 0)
            SF_TRY(copy_out(gpu->device, slot + at,
                            block->spare_area ? block->spare + at : plan->sources[first].data,
                            size));
    }
    return SF_OK;
}

/* Hands a copied block to the workers. The callers of all that follows hold the pipeline's lock. */
static void pass_on(struct sf_gpu_capture *gpu, struct sf_block **copied)
{
    if (!*copied)
        return;
    gpu->drained++;
    sf_queue_push(&gpu->pipeline->staged, *copied);
    sf_notify(&gpu->pipeline->monitor);
    *copied = NULL;
}

static struct sf_block *copy_block(struct sf_gpu_capture *gpu, struct sf_block *copied)
{
    struct sf_pipeline *pipeline = gpu->pipeline;
    struct sf_block *block = &gpu->blocks[gpu->taken++];
    sf_pipeline_start_block(pipeline, block);
    sf_unlock(&pipeline->monitor);
    sf_status status = block->slot ? queue_block(gpu, block) : SF_OK;
    sf_lock(&pipeline->monitor);
    sf_error_keep(&pipeline->error, status);
    /* Waking the workers is slow, so it is done while the next block is on the link. */
    pass_on(gpu, &copied);
    sf_unlock(&pipeline->monitor);
    status = gpu->device->ops->await_copies(gpu->device);
    sf_lock(&pipeline->monitor);
    sf_error_keep(&pipeline->error, status);
    return block;
}

/* The blocks of one spare area. */
struct range {
    size_t first, end;
};

/* Passes over the next spare area's blocks if the writer's NIC can read them there. */
static struct range leave_to_nic(struct sf_gpu_capture *gpu)
{
    struct sf_pipeline *pipeline = gpu->pipeline;
    struct sf_spare_area *area = gpu->blocks[gpu->taken].spare_area;
    struct range left = {gpu->taken, gpu->taken};
    bool wanted = pipeline->error.status == SF_OK;
    sf_unlock(&pipeline->monitor);
    bool reached = wanted && sf_pipeline_reaches(pipeline, gpu->snapshot, area->region);
    sf_lock(&pipeline->monitor);
    while (reached && left.end < gpu->block_count && gpu->blocks[left.end].spare_area == area)
        left.end++;
    gpu->taken = gpu->drained = left.end;
    return left;
}

/*
 * This comes after the other blocks, which a fence may be waiting for. It overwrites unchanged
 * chunks in the spare, so the writer must first have found which of them it needs after all.
 */
static void hand_to_nic(struct sf_gpu_capture *gpu, struct range left)
{
    struct sf_pipeline *pipeline = gpu->pipeline;
    if (left.first == left.end)
        return;
    while (gpu->snapshot->candidate_count > 0 && !pipeline->writer_began)
        sf_await(&pipeline->monitor);
    bool wanted = pipeline->error.status == SF_OK, torn = false;
    sf_unlock(&pipeline->monitor);
    sf_status status = wanted ? sf_gpudirect_prepare(gpu, left.first, left.end, &torn) : SF_OK;
    sf_lock(&pipeline->monitor);
    sf_error_keep(&pipeline->error, status);
    pipeline->torn |= torn;
    for (struct sf_block *block = &gpu->blocks[left.first]; block < &gpu->blocks[left.end];
         block++) {
        pipeline->gpudirect_out += block->gpudirect_digests != NULL;
        sf_queue_push(&pipeline->ready, block);
    }
    sf_notify(&pipeline->monitor);
}

static void drain_blocks(struct sf_gpu_capture *gpu)
{
    struct sf_pipeline *pipeline = gpu->pipeline;
    struct sf_block *copied = NULL;
    const struct sf_spare_area *tried = NULL;
    struct range left[SF_MOMENTS] = {0};
    while (gpu->taken < gpu->block_count) {
        const struct sf_spare_area *area = gpu->blocks[gpu->taken].spare_area;
        if (area && area != tried) {
            /* A fence may be waiting for the block before, and the spare is slow to fill. */
            pass_on(gpu, &copied);
            tried = area;
            left[area - gpu->spare.areas] = leave_to_nic(gpu);
        } else if (gpu->held || !sf_pipeline_can_start_block(pipeline, &gpu->blocks[gpu->taken]) ||
                   pipeline->host_taken < pipeline->host_blocks) {
            /* The host's blocks get slots first, because the call is waiting for them. */
            pass_on(gpu, &copied);
            sf_await(&pipeline->monitor);
        } else {
            copied = copy_block(gpu, copied);
        }
    }
    pass_on(gpu, &copied);
    for (int moment = 0; moment < SF_MOMENTS; moment++)
        hand_to_nic(gpu, left[moment]);
}

/* The host runs ahead of the GPU, so a collective may have been aborted since the snapshot's call.
 */
static sf_status check_collectives(const struct sf_snapshot *snapshot)
{
    char problem[256] = "";
    bool sound =
        !snapshot->check_collectives || snapshot->check_collectives(problem, sizeof problem - 1);
    return sound ? SF_OK : sf_fail(SF_RANKS, "%s", problem);
}

static void drain(struct sf_gpu_capture *gpu)
{
    struct sf_pipeline *pipeline = gpu->pipeline;
    struct sf_device *device = gpu->device;
    sf_unlock(&pipeline->monitor);
    sf_status status = device->ops->await_event(device, gpu->digested);
    for (size_t i = 0; status == SF_OK && i < gpu->task_count; i++) {
        struct sf_chunk_state *chunk = &gpu->snapshot->chunks[gpu->first_chunk + i];
        chunk->digest = gpu->list.tasks[i].digest;
        chunk->non_finite = gpu->list.tasks[i].non_finite;
        sf_chunk_diff(chunk);
    }
    sf_lock(&pipeline->monitor);
    sf_error_keep(&pipeline->error, status);
    gpu->diffed = true;
    if (gpu->snapshot->candidate_count > 0)
        sf_notify(&pipeline->monitor);
    drain_blocks(gpu);

    while (pipeline->gpudirect_out > 0)
        sf_await(&pipeline->monitor);
    sf_unlock(&pipeline->monitor);
    /* After a failure, nothing else has waited for the kernels that still use the tasks. */
    for (int moment = 0; moment < SF_MOMENTS; moment++)
        if (gpu->spare.areas[moment].filled)
            (void)device->ops->await_event(device, gpu->spare.areas[moment].filled);
    status = check_collectives(gpu->snapshot);
    sf_lock(&pipeline->monitor);
    sf_error_keep(&pipeline->error, status);
    gpu->busy = false;
    sf_notify(&pipeline->monitor);
}

void *sf_drain_run(void *context)
{
    struct sf_gpu_capture *gpu = context;
    sf_lock(&gpu->pipeline->monitor);
    while (!gpu->pipeline->stopping) {
        if (gpu->busy)
            drain(gpu);
        else
            sf_await(&gpu->pipeline->monitor);
    }
    sf_unlock(&gpu->pipeline->monitor);
    return NULL;
}
