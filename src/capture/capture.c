#include "capture/capture.h"

#include "base/log.h"

#include <string.h>

/*
 * The workers must be able to check bytes faster than PCIe brings them. Pinning holds a lock of the
 * driver's, and with more than three threads at it, training cannot launch its kernels.
 */
enum { MAX_WORKERS = 12, MAX_PINNERS = 3, CHECKED_AHEAD = 4 };

struct sf_capture {
    struct sf_flow flow;
    uint64_t spare_limit;
    pthread_t workers[MAX_WORKERS];
    size_t worker_count;
    struct sf_lane *lanes[SF_MAX_DEVICES]; /* in the order they were opened; added under the lock */
    size_t lane_count;
};

/* ---- Workers ---- */

static void digest_host_chunk(struct sf_plan *plan, size_t number, const uint8_t *data)
{
    struct sf_chunk *chunk = &plan->manifest.chunks[number];
    struct sf_source *source = &plan->sources[number];
    chunk->digest = sf_digest_of(data, chunk->stored_bytes);
    source->non_finite =
        sf_count_non_finite(data, chunk->stored_bytes, plan->buffers[source->buffer].mask);
}

static void sift_host_block(struct sf_plan *plan, const struct sf_block *block)
{
    for (size_t i = block->first_chunk; i < block->first_chunk + block->chunk_count; i++) {
        if (plan->sources[i].offered) {
            digest_host_chunk(plan, i, plan->sources[i].data);
            sf_plan_sift(plan, i);
        }
    }
}

/* Copies a host block in, or checks a GPU block against the digests made at the call. */
static bool complete_block(struct sf_plan *plan, const struct sf_block *block)
{
    if (!block->slot) {
        for (size_t i = 0; block->size == 0 && i < block->chunk_count; i++)
            digest_host_chunk(plan, block->first_chunk + i,
                              plan->sources[block->first_chunk + i].data);
        return false;
    }
    bool torn = false;
    uint8_t *slot = block->slot->buffer.data;
    size_t filled = 0;
    for (size_t i = block->first_chunk; i < block->first_chunk + block->chunk_count; i++) {
        struct sf_chunk *chunk = &plan->manifest.chunks[i];
        size_t offset = sf_offset_in(plan, block, i);
        memset(slot + filled, 0, offset - filled);
        filled = offset + chunk->stored_bytes;
        if (!sf_plan_stages(plan, i))
            continue;
        if (block->device == SF_HOST)
            digest_host_chunk(plan, i,
                              memcpy(slot + offset, plan->sources[i].data, chunk->stored_bytes));
        else if (!sf_digest_equal(sf_digest_of(slot + offset, chunk->stored_bytes), chunk->digest))
            torn = plan->sources[i].torn = true;
    }
    memset(slot + filled, 0, block->size - filled);
    return torn;
}

/*
 * All workers at once starve the thread that feeds the GPU. So they stay just ahead of the store,
 * unless the memory tier waits for the image, or the drain for slots.
 */
static bool may_check(const struct sf_flow *flow)
{
    return flow->completing + flow->ready.count < CHECKED_AHEAD || flow->staging.room.images > 0 ||
           flow->staging.wanted < flow->plan->slot_count;
}

static struct sf_block *take_work(struct sf_flow *flow)
{
    if (flow->host_taken == flow->host_blocks || flow->sifted < flow->host_blocks ||
        !sf_flow_can_start_block(flow, &flow->plan->blocks[flow->host_taken]))
        return flow->staged.first && may_check(flow) ? sf_queue_pop(&flow->staged) : NULL;
    struct sf_block *block = &flow->plan->blocks[flow->host_taken++];
    sf_flow_start_block(flow, block);
    return block;
}

static void *work(void *context)
{
    struct sf_capture *capture = context;
    struct sf_flow *flow = &capture->flow;
    sf_lock(&flow->monitor);
    while (!flow->stopping) {
        struct sf_block *block = take_work(flow);
        if (!block && flow->sift_taken < flow->host_blocks) {
            block = &flow->plan->blocks[flow->sift_taken++];
            sf_unlock(&flow->monitor);
            sift_host_block(flow->plan, block);
            sf_lock(&flow->monitor);
            flow->sifted++;
        } else if (block) {
            bool wanted = flow->error.status == SF_OK;
            flow->completing++;
            sf_unlock(&flow->monitor);
            bool torn = wanted && complete_block(flow->plan, block);
            sf_lock(&flow->monitor);
            flow->completing--;
            flow->torn |= torn;
            flow->host_copied += block->device == SF_HOST;
            sf_queue_push(&flow->ready, block);
        } else if (sf_staging_wants_more(&flow->staging) &&
                   (!flow->staging.pin_for || flow->staging.being_made < MAX_PINNERS)) {
            sf_status status = sf_staging_grow(&flow->staging);
            if (flow->plan)
                sf_error_keep(&flow->error, status);
        } else {
            sf_await(&flow->monitor);
            continue;
        }
        sf_notify(&flow->monitor);
    }
    sf_unlock(&flow->monitor);
    return NULL;
}

/* ---- The training thread ---- */

static sf_status lane_for(struct sf_capture *capture, int ordinal, struct sf_lane **lane)
{
    for (size_t i = 0; i < capture->lane_count; i++) {
        *lane = capture->lanes[i];
        if ((*lane)->device->ordinal == ordinal)
            return SF_OK;
    }
    SF_TRY(sf_lane_open(&capture->flow, ordinal, capture->spare_limit, lane));
    sf_lock(&capture->flow.monitor);
    capture->lanes[capture->lane_count++] = *lane;
    sf_unlock(&capture->flow.monitor);
    return SF_OK;
}

sf_status sf_capture_claim_gpu(struct sf_capture *capture)
{
    struct sf_lane *lane;
    int ordinal = sf_device_in_use();
    sf_status status = ordinal == SF_HOST ? SF_OK : lane_for(capture, ordinal, &lane);
    /* The state may lie on the host. If not, the first plan meets this failure again. */
    return capture->spare_limit == SF_AUTO ? SF_OK : status;
}

static sf_status open_lanes(struct sf_capture *capture, const struct sf_plan *plan,
                            struct sf_device **any)
{
    *any = NULL;
    for (size_t i = 0; i < plan->manifest.buffer_count; i++) {
        struct sf_lane *lane;
        if (plan->buffers[i].device == SF_HOST)
            continue;
        SF_TRY(lane_for(capture, plan->buffers[i].device, &lane));
        *any = lane->device;
    }
    return SF_OK;
}

sf_status sf_capture_prepare(struct sf_capture *capture, const struct sf_plan *plan)
{
    struct sf_flow *flow = &capture->flow;
    struct sf_device *device;
    SF_TRY(open_lanes(capture, plan, &device));
    sf_lock(&flow->monitor);
    sf_status status = sf_staging_aim(&flow->staging, plan->slot_bytes, plan->slot_count, device);
    if (sf_staging_wants_more(&flow->staging))
        sf_notify(&flow->monitor);
    sf_unlock(&flow->monitor);
    return status;
}

struct sf_staging *sf_capture_staging(struct sf_capture *capture)
{
    return &capture->flow.staging;
}

static void *stream_of(const struct sf_streams *streams, const struct sf_lane *lane)
{
    return sf_stream_of(streams, lane->device->ordinal);
}

sf_status sf_capture_digest_ahead(struct sf_capture *capture, const struct sf_streams *streams)
{
    for (size_t i = 0; i < capture->lane_count; i++)
        SF_TRY(sf_lane_digest_ahead(capture->lanes[i], stream_of(streams, capture->lanes[i])));
    return SF_OK;
}

void sf_capture_forget_ahead(struct sf_capture *capture)
{
    for (size_t i = 0; i < capture->lane_count; i++)
        sf_lane_forget_ahead(capture->lanes[i]);
}

sf_status sf_capture_start(struct sf_capture *capture, struct sf_plan *plan,
                           const struct sf_streams *streams)
{
    struct sf_flow *flow = &capture->flow;
    SF_TRY(sf_capture_prepare(capture, plan));
    for (size_t i = 0; i < capture->lane_count; i++)
        SF_TRY(sf_lane_digest(capture->lanes[i], plan, stream_of(streams, capture->lanes[i])));

    sf_lock(&flow->monitor);
    /* Again, so that a failure to make slots, which went unheard until now, comes again. */
    sf_status status = sf_staging_aim(&flow->staging, plan->slot_bytes, plan->slot_count, NULL);
    flow->plan = plan;
    flow->host_blocks = flow->host_taken = flow->host_copied = flow->finished = 0;
    flow->error.status = SF_OK;
    sf_error_keep(&flow->error, status);
    flow->torn = false;
    while (flow->host_blocks < plan->block_count &&
           plan->blocks[flow->host_blocks].device == SF_HOST)
        flow->host_blocks++;
    flow->sift_taken = flow->sifted = plan->offered_count > 0 ? 0 : flow->host_blocks;
    for (size_t i = 0; i < capture->lane_count; i++)
        sf_lane_start(capture->lanes[i]);
    sf_notify(&flow->monitor);
    sf_unlock(&flow->monitor);
    return SF_OK;
}

double sf_capture_protect(struct sf_capture *capture, enum sf_protection protection,
                          const struct sf_streams *streams)
{
    double lost_seconds = 0;
    for (size_t i = 0; i < capture->lane_count; i++)
        lost_seconds +=
            sf_lane_protect(capture->lanes[i], protection, stream_of(streams, capture->lanes[i]));
    struct sf_flow *flow = &capture->flow;
    sf_lock(&flow->monitor);
    while (flow->host_copied < flow->host_blocks)
        sf_flow_hold_training(flow, flow->host_taken == flow->host_blocks, 1);
    sf_unlock(&flow->monitor);
    return lost_seconds;
}

/* ---- The consumer ---- */

static void release(struct sf_flow *flow, struct sf_block *block)
{
    if (block->slot && !block->slot->holder)
        sf_staging_give(&flow->staging, block->slot);
    flow->direct_out -= block->direct_digests != NULL;
    flow->finished++;
    sf_notify(&flow->monitor);
}

void sf_capture_await_sifting(struct sf_capture *capture)
{
    struct sf_flow *flow = &capture->flow;
    sf_lock(&flow->monitor);
    while (flow->sifted < flow->host_blocks)
        sf_await(&flow->monitor);
    for (size_t i = 0; i < capture->lane_count; i++)
        while (!capture->lanes[i]->sifted)
            sf_await(&flow->monitor);
    sf_unlock(&flow->monitor);
}

struct sf_block *sf_capture_next(struct sf_capture *capture)
{
    struct sf_flow *flow = &capture->flow;
    struct sf_block *block = NULL;
    sf_lock(&flow->monitor);
    while (!block && flow->finished < flow->plan->block_count) {
        block = sf_queue_pop(&flow->ready);
        if (!block) {
            sf_await(&flow->monitor);
        } else if (flow->torn || flow->error.status != SF_OK ||
                   !(block->slot || block->direct_digests)) {
            /* A torn capture still runs to its end, to find every tensor that changed. */
            release(flow, block);
            block = NULL;
        }
    }
    if (flow->staged.first)
        sf_notify(&flow->monitor);
    sf_unlock(&flow->monitor);
    return block;
}

void sf_capture_release(struct sf_capture *capture, struct sf_block *block, sf_status status)
{
    sf_lock(&capture->flow.monitor);
    sf_error_keep(&capture->flow.error, status);
    release(&capture->flow, block);
    sf_unlock(&capture->flow.monitor);
}

void sf_capture_hold(struct sf_capture *capture, struct sf_block *block, const void *holder)
{
    sf_lock(&capture->flow.monitor);
    block->slot->holder = holder;
    release(&capture->flow, block);
    sf_unlock(&capture->flow.monitor);
}

void sf_capture_report(struct sf_capture *capture, sf_status status)
{
    sf_lock(&capture->flow.monitor);
    sf_error_keep(&capture->flow.error, status);
    sf_notify(&capture->flow.monitor);
    sf_unlock(&capture->flow.monitor);
}

sf_status sf_capture_finish(struct sf_capture *capture)
{
    struct sf_flow *flow = &capture->flow;
    sf_lock(&flow->monitor);
    for (size_t i = 0; i < capture->lane_count; i++)
        while (capture->lanes[i]->busy)
            sf_await(&flow->monitor);
    flow->plan = NULL;
    sf_status status = sf_error_raise(&flow->error);
    if (status == SF_OK && flow->torn)
        status = sf_fail(SF_TORN, "a tensor changed while it was being copied");
    sf_unlock(&flow->monitor);
    return status;
}

/* ---- Life ---- */

void sf_capture_add_stats(struct sf_capture *capture, struct sf_stats *stats)
{
    struct sf_flow *flow = &capture->flow;
    sf_lock(&flow->monitor);
    stats->staging_bytes += flow->staging.count * flow->staging.slot_bytes;
    stats->stalled_seconds += flow->stalled_seconds;
    for (size_t i = 0; i < capture->lane_count; i++) {
        stats->spare_bytes += capture->lanes[i]->spare.region.size;
        stats->spare_peak_bytes += capture->lanes[i]->spare_peak_bytes;
        stats->spare_wanted_bytes =
            sf_max(stats->spare_wanted_bytes, sf_align_up(capture->lanes[i]->wanted_bytes, SF_MIB));
        stats->spare_would_save_seconds += capture->lanes[i]->waited_seconds;
    }
    sf_unlock(&flow->monitor);
}

sf_status sf_capture_open(struct sf_volume *volume, uint64_t staging_limit, uint64_t spare_limit,
                          struct sf_capture **opened)
{
    struct sf_capture *capture = sf_allocate(1, sizeof *capture);
    if (!capture)
        return sf_fail_memory();
    sf_monitor_init(&capture->flow.monitor);
    capture->flow.staging = (struct sf_staging){
        .monitor = &capture->flow.monitor, .limit_bytes = staging_limit, .neighbours = SF_ALONE};
    capture->flow.volume = volume;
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
    struct sf_flow *flow = &capture->flow;
    sf_lock(&flow->monitor);
    flow->stopping = true;
    sf_staging_move(&flow->staging, (struct sf_room){0}, 0);
    sf_notify(&flow->monitor);
    sf_unlock(&flow->monitor);
    sf_threads_join(capture->workers, capture->worker_count);
    for (size_t i = 0; i < capture->lane_count; i++)
        sf_lane_close(capture->lanes[i]);
    sf_monitor_destroy(&flow->monitor);
    free(capture);
    uint64_t left_bytes = sf_regions_reclaim(SF_RECLAIM_SECONDS);
    if (left_bytes > 0)
        sf_warn_once("a GPU is still busy, as with a pending collective, so %s of spare and pinned "
                     "memory stay until a later call of stillframe finds it idle",
                     sf_format_bytes(left_bytes).text);
}
