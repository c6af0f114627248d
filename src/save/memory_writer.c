/* The thread that publishes captured snapshots as images. */
#include "save/memory_writer.h"

#include "base/log.h"
#include "save/placement.h"
#include "shm/view.h"

void sf_memory_writer_give_up(struct sf_memory_writer *self)
{
    sf_warn("no snapshots are kept in memory, so a restart will resume from the store: %s",
            sf_error_message());
    sf_memory_writer_turn_off(self);
}

void sf_memory_writer_turn_off(struct sf_memory_writer *self)
{
    sf_lock(&self->monitor);
    self->off = true;
    sf_unlock(&self->monitor);
    sf_arena_leave_ring(self, 0);
}

/* The data stays in its slots, so only its index is written. */
static sf_status add_data(struct sf_image *image, struct sf_placement *placement)
{
    const struct sf_snapshot *snapshot = &placement->request->snapshot;
    for (const struct sf_block *at = snapshot->blocks;
         at < snapshot->blocks + snapshot->plan->block_count; at++)
        if (at->slot)
            SF_TRY(sf_image_add(image, (struct sf_image_range){SF_KIND_DATA, at->layout->offset,
                                                               at->layout->size, at->slot->place}));
    struct sf_segment *segment;
    SF_TRY(sf_placement_open(placement));
    SF_TRY(sf_placement_create(placement, 0, sf_plan_segment_bytes(snapshot->plan), &segment));
    sf_status status = sf_placement_seal_as_planned(placement, segment);
    sf_segment_close(segment);
    return status;
}

static sf_status publish(struct sf_memory_writer *self, struct sf_placement *placement,
                         struct sf_receipt *receipt)
{
    const struct sf_save_request *request = placement->request;
    const struct sf_manifest *manifest = &placement->manifest;
    struct sf_image *image = &self->filling->image;
    image->id = request->id;
    image->rank = self->rank->entry->rank;
    image->ranks = self->ranks;
    image->owed = request->durable;
    SF_TRY(add_data(image, placement));
    receipt->stored_bytes = placement->written_bytes;
    receipt->bytes_by_cause[SF_CHANGED] = receipt->bytes;
    SF_TRY(sf_manifest_write(placement->volume, manifest, request->id, image->rank, receipt));
    SF_TRY(sf_receipt_write(placement->volume, request->id, image->rank, receipt));

    struct sf_commit commit = sf_save_request_commit(request);
    struct sf_name_text origin;
    struct sf_manifest_link link;
    sf_attempt_describe(self->attempt, &commit, &origin);
    sf_commit_one_part(&commit, image->rank, receipt, &link);
    /* The commit names the other ranks' data, since the image is of no use without their slices. */
    struct sf_name needed[1 + SF_MAX_PEERS];
    for (size_t i = 0; i < manifest->segment_count; i++)
        needed[i] = (struct sf_name){
            .kind = SF_KIND_DATA, .rank = manifest->segments[i].rank, .id = request->id};
    commit.segments = needed;
    commit.segment_count = manifest->segment_count;
    SF_TRY(sf_commit_write(placement->volume, &commit));
    return sf_image_publish(image);
}

/* A snapshot that has diverged is not published, so that it pushes no healthy one out. */
static bool keep(struct sf_memory_writer *self, struct sf_save_request *request)
{
    struct sf_receipt receipt = sf_save_request_receipt(request);
    if (*receipt.text) {
        sf_warn_once("step %" PRId64 " has diverged, and is not kept in memory: %s",
                     request->id.step, receipt.text);
        return false;
    }
    struct sf_view view = sf_view_to_fill(&self->filling->image);
    struct sf_placement placement = {.request = request, .volume = &view.volume};
    bool published = publish(self, &placement, &receipt) == SF_OK;
    sf_placement_close(&placement);
    if (!published)
        sf_memory_writer_give_up(self);
    return published;
}

static sf_status carry_out(struct sf_memory_writer *self, struct sf_save_request *request)
{
    struct sf_block_source *source = sf_capture_blocks(self->capture);
    for (struct sf_block *block; (block = source->ops->next(source));)
        sf_capture_hold(self->capture, block, self->filling);
    sf_status status = source->ops->finish(source, SF_OK);
    self->filling->whole = status == SF_OK && keep(self, request);
    /* One that is on its way to the store needs no copy. */
    if (self->filling->whole && !request->durable)
        sf_shm_offer_image(self->rank, (size_t)(self->filling - self->images), request->id);
    /* After an aborted collective the next call fails, and the restart needs the older images. */
    if (status == SF_TORN && request->snapshot.may_retake && !request->durable)
        sf_save_request_warn_torn(request);
    else if (status == SF_NO_MEMORY || (status != SF_OK && status != SF_RANKS && !request->durable))
        sf_memory_writer_give_up(self);
    return status;
}

static void *run(void *context)
{
    struct sf_memory_writer *self = context;
    sf_lock(&self->monitor);
    while (self->request || !self->stopping) {
        struct sf_save_request *request = self->request;
        if (!request) {
            sf_await(&self->monitor);
            continue;
        }
        sf_unlock(&self->monitor);
        sf_status status = carry_out(self, request);
        sf_lock(&self->monitor);
        if (self->filling->whole) {
            self->kept++;
            self->kept_step = request->id.step;
        }
        if (request->durable)
            sf_image_source_captured(&self->source, status);
        else
            sf_save_request_free(request);
        self->request = NULL;
        sf_notify(&self->monitor);
    }
    sf_unlock(&self->monitor);
    return NULL;
}

void sf_memory_writer_submit(struct sf_memory_writer *self, struct sf_save_request *request)
{
    if (request->durable) {
        self->for_writer = self->filling;
        request->source = sf_image_source_start(&self->source, &request->snapshot);
        sf_shm_note_writing(self->rank, true);
    }
    sf_lock(&self->monitor);
    self->request = request;
    sf_notify_and_unlock(&self->monitor);
}

bool sf_memory_writer_wait(struct sf_memory_writer *self, int timeout_ms)
{
    double deadline = sf_now_seconds() + timeout_ms / 1e3;
    sf_lock(&self->monitor);
    while (self->request && sf_await_within(&self->monitor, timeout_ms, deadline))
        ;
    bool idle = !self->request;
    sf_unlock(&self->monitor);
    return idle;
}

bool sf_memory_writer_is_on(struct sf_memory_writer *self)
{
    sf_lock(&self->monitor);
    bool on = !self->off;
    sf_unlock(&self->monitor);
    return on;
}

void sf_memory_writer_add_stats(struct sf_memory_writer *self, struct sf_stats *stats)
{
    sf_lock(&self->monitor);
    stats->kept = self->kept;
    stats->kept_step = self->kept_step;
    sf_unlock(&self->monitor);
}

void sf_memory_writer_init(struct sf_memory_writer *self)
{
    sf_monitor_init(&self->monitor);
    sf_monitor_init(&self->source.monitor);
    self->kept_step = -1;
    self->off = true;
}

void sf_memory_writer_open(struct sf_memory_writer *self, struct sf_neighbours neighbours)
{
    const struct sf_rank_entry *entry = self->rank->entry;
    struct sf_staging *staging = sf_capture_staging(self->capture);
    sf_lock(staging->monitor);
    staging->neighbours = neighbours;
    sf_unlock(staging->monitor);
    if (self->rank->memory_every == 0) {
        /* After an OOM kill, these are images that the supervisor could not write to the store. */
        self->pressure = entry->slot_bytes > 0 ? SF_WANTS_DURABLE : SF_NO_PRESSURE;
        return;
    }
    uint64_t held_bytes =
        entry->arena_bytes +
        sf_shm_inherited_bytes(&self->rank->shm, self->rank->number) / neighbours.on_machine;
    self->budget_bytes = staging->limit_bytes != SF_AUTO
                             ? staging->limit_bytes
                             : (sf_memory_share(neighbours) + held_bytes) / 2;
    self->off = false;
    self->started = sf_thread_start(&self->thread, "sf-memory", run, self) == SF_OK;
    if (!self->started)
        sf_memory_writer_give_up(self);
}

void sf_memory_writer_close(struct sf_memory_writer *self, struct sf_id durable)
{
    if (self->started) {
        sf_announce(&self->monitor, &self->stopping);
        pthread_join(self->thread, NULL);
    }
    bool needed = self->image_count == 0 && self->rank->entry->slot_bytes > 0;
    for (struct sf_kept_image *kept = self->images; kept < self->images + SF_IMAGES; kept++) {
        needed |= self->image_count > 0 && kept->whole && sf_id_order(kept->image.id, durable) > 0;
        sf_image_free(&kept->image);
    }
    if (!needed && self->rank->shm.header)
        sf_shm_free_arena(&self->rank->shm, self->rank->number);
    sf_monitor_destroy(&self->source.monitor);
    sf_monitor_destroy(&self->monitor);
}
