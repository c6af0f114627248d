#include "save/memory_writer.h"

#include "base/log.h"
#include "base/memory.h"
#include "shm/view.h"

#include <inttypes.h>

enum { FEWEST_IMAGES = 2 };
#define PRESSURE_CHECK_SECONDS 0.25

static void turn_off(struct sf_memory_writer *memory_writer)
{
    sf_warn("no snapshots are kept in memory, so a restart will resume from the store: %s",
            sf_error_message());
    sf_lock(&memory_writer->monitor);
    memory_writer->off = true;
    sf_unlock(&memory_writer->monitor);
}

/* ---- The thread ---- */

static sf_status add_data(struct sf_image *image, struct sf_volume *view,
                          struct sf_save_request *request)
{
    const struct sf_plan *plan = &request->plan;
    for (const struct sf_block *at = plan->blocks; at < plan->blocks + plan->block_count; at++)
        if (at->size > 0)
            SF_TRY(sf_image_add(
                image, (struct sf_range){SF_KIND_DATA, at->offset, at->size, at->slot->place}));
    struct sf_segment *segment;
    sf_save_request_name_segments(request);
    SF_TRY(view->ops->create(view, sf_name_format(plan->manifest.segments).text,
                             sf_plan_segment_bytes(plan), &segment));
    sf_status status = sf_save_request_seal(request, segment);
    sf_segment_close(segment);
    return status;
}

static sf_status publish(struct sf_memory_writer *memory_writer, struct sf_save_request *request,
                         struct sf_receipt *receipt)
{
    struct sf_image *image = &memory_writer->filling->image;
    const struct sf_manifest *manifest = &request->plan.manifest;
    image->id = request->id;
    image->rank = memory_writer->entry->rank;
    image->ranks = memory_writer->ranks;
    image->owed = request->durable;
    struct sf_view view = sf_view_to_fill(image);
    SF_TRY(add_data(image, &view.volume, request));
    receipt->stored_bytes = sf_plan_segment_bytes(&request->plan);
    receipt->bytes_by_cause[SF_CHANGED] = receipt->bytes;
    SF_TRY(sf_manifest_write(&view.volume, manifest, request->id, image->rank, receipt));
    SF_TRY(sf_receipt_write(&view.volume, request->id, image->rank, receipt));

    struct sf_commit commit = sf_save_request_commit(request, memory_writer->meta);
    struct sf_name_text origin;
    struct sf_manifest_link link;
    sf_attempt_describe(memory_writer->attempt, &commit, &origin);
    sf_commit_one_part(&commit, image->rank, receipt, &link);
    /* An image is of use only beside those of the ranks that hold the rest. */
    struct sf_name needed[1 + SF_MAX_PEERS];
    for (size_t i = 0; i < manifest->segment_count; i++)
        needed[i] = (struct sf_name){
            .kind = SF_KIND_DATA, .rank = manifest->segments[i].rank, .id = request->id};
    commit.segments = needed;
    commit.segment_count = manifest->segment_count;
    SF_TRY(sf_commit_write(&view.volume, &commit));
    return sf_image_publish(image);
}

/* One that has diverged is not published, so that it pushes no healthy one out. */
static bool keep(struct sf_memory_writer *memory_writer, struct sf_save_request *request)
{
    struct sf_receipt receipt = sf_save_request_receipt(request);
    if (*receipt.text) {
        sf_warn_once("step %" PRId64 " has diverged, and is not kept in memory: %s",
                     request->id.step, receipt.text);
        return false;
    }
    if (publish(memory_writer, request, &receipt) == SF_OK)
        return true;
    turn_off(memory_writer);
    return false;
}

static sf_status carry_out(struct sf_memory_writer *memory_writer, struct sf_save_request *request)
{
    for (struct sf_block *block; (block = sf_capture_next(memory_writer->capture));)
        sf_capture_hold(memory_writer->capture, block, memory_writer->filling);
    sf_status status = sf_save_request_judge(request, sf_capture_finish(memory_writer->capture),
                                             memory_writer->unstable);
    memory_writer->filling->whole = status == SF_OK && keep(memory_writer, request);
    if (status == SF_TORN && request->may_retake && !request->durable)
        sf_save_request_warn_torn(request);
    else if (status == SF_NO_MEMORY || (status != SF_OK && !request->durable))
        turn_off(memory_writer);
    return status;
}

static void *run(void *context)
{
    struct sf_memory_writer *memory_writer = context;
    sf_lock(&memory_writer->monitor);
    while (memory_writer->request || !memory_writer->stopping) {
        struct sf_save_request *request = memory_writer->request;
        if (!request) {
            sf_await(&memory_writer->monitor);
            continue;
        }
        sf_unlock(&memory_writer->monitor);
        sf_status status = carry_out(memory_writer, request);
        sf_lock(&memory_writer->monitor);
        if (memory_writer->filling->whole) {
            memory_writer->kept++;
            memory_writer->kept_step = request->id.step;
        }
        if (request->durable) {
            memory_writer->outcome.status = SF_OK;
            sf_error_keep(&memory_writer->outcome, status);
        } else {
            sf_save_request_retire(request);
        }
        memory_writer->request = NULL;
        sf_notify(&memory_writer->monitor);
    }
    sf_unlock(&memory_writer->monitor);
    return NULL;
}

void sf_memory_writer_submit(struct sf_memory_writer *memory_writer,
                             struct sf_save_request *request)
{
    if (request->durable) {
        memory_writer->for_writer = memory_writer->filling;
        memory_writer->entry->writing = true;
    }
    sf_lock(&memory_writer->monitor);
    memory_writer->request = request;
    sf_notify(&memory_writer->monitor);
    sf_unlock(&memory_writer->monitor);
}

sf_status sf_memory_writer_await(struct sf_memory_writer *memory_writer,
                                 const struct sf_save_request *request)
{
    sf_lock(&memory_writer->monitor);
    while (memory_writer->request == request)
        sf_await(&memory_writer->monitor);
    sf_status status = sf_error_raise(&memory_writer->outcome);
    sf_unlock(&memory_writer->monitor);
    return status;
}

bool sf_memory_writer_wait(struct sf_memory_writer *memory_writer, int timeout_ms)
{
    double deadline = sf_now_seconds() + timeout_ms / 1e3;
    sf_lock(&memory_writer->monitor);
    while (memory_writer->request && sf_await_within(&memory_writer->monitor, timeout_ms, deadline))
        ;
    bool idle = !memory_writer->request;
    sf_unlock(&memory_writer->monitor);
    return idle;
}

bool sf_memory_writer_is_on(struct sf_memory_writer *memory_writer)
{
    sf_lock(&memory_writer->monitor);
    bool on = !memory_writer->off;
    sf_unlock(&memory_writer->monitor);
    return on;
}

void sf_memory_writer_add_stats(struct sf_memory_writer *memory_writer, struct sf_stats *stats)
{
    sf_lock(&memory_writer->monitor);
    stats->kept = memory_writer->kept;
    stats->kept_step = memory_writer->kept_step;
    sf_unlock(&memory_writer->monitor);
}

/* ---- Which image goes where ---- */

size_t sf_memory_writer_slot_bytes(struct sf_memory_writer *memory_writer)
{
    return sf_memory_writer_is_on(memory_writer) ? memory_writer->entry->slot_bytes : 0;
}

static sf_status drop(struct sf_memory_writer *memory_writer, struct sf_kept_image *kept)
{
    kept->whole = false;
    SF_TRY(sf_image_revoke(&kept->image));
    struct sf_staging *staging = sf_capture_staging(memory_writer->capture);
    sf_lock(staging->monitor);
    sf_staging_release(staging, kept);
    sf_unlock(staging->monitor);
    return SF_OK;
}

static sf_status enter_arena(struct sf_memory_writer *memory_writer, size_t slot_bytes)
{
    sf_shm_clear_absent(&memory_writer->shm, memory_writer->entry_number);
    memory_writer->entry->slot_bytes = slot_bytes;
    struct sf_arena arena = {memory_writer->shm.file.fd,
                             sf_slots_offset(memory_writer->entry_number),
                             memory_writer->image_count};
    for (size_t i = 0; i < SF_IMAGES; i++) {
        memory_writer->images[i].image =
            sf_image_at(&memory_writer->shm, memory_writer->entry_number, i);
        memory_writer->images[i].whole = sf_image_load(&memory_writer->images[i].image) == SF_OK;
    }
    struct sf_staging *staging = sf_capture_staging(memory_writer->capture);
    sf_status status = SF_OK;
    sf_lock(staging->monitor);
    sf_staging_move(staging, arena, slot_bytes);
    for (struct sf_kept_image *kept = memory_writer->images;
         kept < memory_writer->images + SF_IMAGES; kept++) {
        const struct sf_range *ranges = kept->image.ranges;
        for (size_t i = 0; status == SF_OK && i < kept->image.range_count; i++)
            if (ranges[i].place >= arena.start)
                status =
                    sf_staging_inherit(staging, (ranges[i].place - arena.start) / slot_bytes, kept);
    }
    sf_unlock(staging->monitor);
    return status;
}

static void drop_staging(struct sf_memory_writer *memory_writer)
{
    struct sf_staging *staging = sf_capture_staging(memory_writer->capture);
    sf_lock(staging->monitor);
    sf_staging_move(staging, (struct sf_arena){0}, 0);
    sf_unlock(staging->monitor);
}

static void leave_arena(struct sf_memory_writer *memory_writer)
{
    if (memory_writer->image_count > 0)
        drop_staging(memory_writer);
    memory_writer->image_count = 0;
    if (memory_writer->entry)
        sf_shm_free_arena(&memory_writer->shm, memory_writer->entry_number);
}

static sf_status size_arena(struct sf_memory_writer *memory_writer, const struct sf_plan *plan)
{
    uint64_t bytes = sf_max(plan->slot_count, 1) * plan->slot_bytes;
    size_t images = sf_min(SF_IMAGES, memory_writer->budget_bytes / bytes);
    if (images < FEWEST_IMAGES)
        return sf_fail(SF_NO_MEMORY,
                       "two images take %s, and %s may be used. Raise staging_bytes, or the job's "
                       "memory",
                       sf_format_bytes(FEWEST_IMAGES * bytes).text,
                       sf_format_bytes(memory_writer->budget_bytes).text);
    bool moved_in = memory_writer->image_count > 0;
    memory_writer->image_count = images;
    memory_writer->entry->arena_bytes = sf_max(memory_writer->entry->arena_bytes, images * bytes);
    if (!moved_in)
        return enter_arena(memory_writer, plan->slot_bytes);
    struct sf_staging *staging = sf_capture_staging(memory_writer->capture);
    sf_lock(staging->monitor);
    staging->arena.images = images;
    sf_status status = sf_error_raise(&staging->shortage);
    sf_unlock(staging->monitor);
    return status;
}

/* Of earlier attempts' images, only the one that this job resumed from is in its history. */
static sf_status drop_abandoned(struct sf_memory_writer *memory_writer)
{
    const struct sf_origin *origin = &memory_writer->attempt->origin;
    for (struct sf_kept_image *kept = memory_writer->images;
         kept < memory_writer->images + SF_IMAGES; kept++)
        if (kept->whole &&
            (kept->image.id.attempt != memory_writer->own.attempt ||
             kept->image.id.nonce != memory_writer->own.nonce) &&
            !(origin->resumed && sf_id_order(kept->image.id, origin->id) == 0))
            SF_TRY(drop(memory_writer, kept));
    return SF_OK;
}

bool sf_memory_writer_fit(struct sf_memory_writer *memory_writer, const struct sf_plan *plan,
                          bool writing)
{
    if (sf_memory_writer_is_on(memory_writer) &&
        (size_arena(memory_writer, plan) != SF_OK || drop_abandoned(memory_writer) != SF_OK))
        turn_off(memory_writer);
    if (sf_memory_writer_is_on(memory_writer))
        return true;
    /* Images that an OOM kill left are the only copy of their work until a durable snapshot starts.
     */
    if (!writing && (memory_writer->image_count > 0 || memory_writer->pressure != SF_WANTS_DURABLE))
        leave_arena(memory_writer);
    return false;
}

static bool is_older(const struct sf_kept_image *kept, const struct sf_kept_image *other)
{
    return !other || sf_id_order(kept->image.id, other->image.id) < 0;
}

/* Never the newest whole image, nor the one that the store has yet to get. */
static struct sf_kept_image *choose_image(struct sf_memory_writer *memory_writer, bool writing)
{
    struct sf_kept_image *newest = NULL, *oldest = NULL, *empty = NULL;
    size_t in_use = 0;
    for (struct sf_kept_image *kept = memory_writer->images;
         kept < memory_writer->images + SF_IMAGES; kept++) {
        bool read = writing && kept == memory_writer->for_writer;
        in_use += kept->whole || read;
        if (kept->whole && (!newest || !is_older(kept, newest)))
            newest = kept;
        if (kept->whole && !read && is_older(kept, oldest))
            oldest = kept;
        /* One that failed still holds its slots, so it goes before one that was never used. */
        if (!kept->whole && !read &&
            (!empty || kept == memory_writer->filling || kept == memory_writer->for_writer))
            empty = kept;
    }
    return in_use < memory_writer->image_count ? empty : oldest != newest ? oldest : NULL;
}

bool sf_memory_writer_admit(struct sf_memory_writer *memory_writer, struct sf_save_request *request,
                            bool writing)
{
    memory_writer->own = request->id;
    if (request->durable && memory_writer->pressure == SF_WANTS_DURABLE)
        memory_writer->pressure = SF_AWAITS_DURABLE;
    if (!sf_memory_writer_fit(memory_writer, &request->plan, writing))
        return false;
    struct sf_kept_image *victim = choose_image(
        memory_writer, writing || (memory_writer->entry->writing && !request->durable));
    if (!victim)
        return false;
    if (drop(memory_writer, victim) != SF_OK) {
        turn_off(memory_writer);
        return sf_memory_writer_fit(memory_writer, &request->plan, writing);
    }
    memory_writer->filling = victim;
    return request->kept = true;
}

/* ---- Pressure ---- */

static bool is_pressed(struct sf_memory_writer *memory_writer)
{
    double now = sf_now_seconds();
    if (now - memory_writer->pressure_checked_at < PRESSURE_CHECK_SECONDS)
        return false;
    memory_writer->pressure_checked_at = now;
    struct sf_staging *staging = sf_capture_staging(memory_writer->capture);
    sf_lock(staging->monitor);
    sf_status status = sf_staging_check_pressure(staging);
    sf_unlock(staging->monitor);
    return status != SF_OK;
}

void sf_memory_writer_relieve(struct sf_memory_writer *memory_writer, bool writing)
{
    bool idle = !writing && sf_memory_writer_wait(memory_writer, 0);
    if (memory_writer->pressure == SF_AWAITS_DURABLE && idle) {
        sf_lock(&memory_writer->monitor);
        memory_writer->off = true;
        sf_unlock(&memory_writer->monitor);
        memory_writer->pressure = SF_NO_PRESSURE;
        leave_arena(memory_writer);
        sf_regions_reclaim(SF_RECLAIM_SECONDS);
    }
    bool has_images = memory_writer->image_count > 0;
    if (memory_writer->pressure != SF_NO_PRESSURE || !(has_images || idle) ||
        !is_pressed(memory_writer))
        return;
    if (has_images) {
        sf_warn(
            "%s. So the next snapshot goes to the store, and then none is kept in memory. To keep "
            "them, give the job more memory",
            sf_error_message());
        memory_writer->pressure = SF_WANTS_DURABLE;
    } else {
        sf_warn_once("%s. So staging memory is given back, and snapshots may wait for the store",
                     sf_error_message());
        drop_staging(memory_writer);
        sf_regions_reclaim(SF_RECLAIM_SECONDS);
    }
}

/* ---- Life ---- */

static sf_status take_entry(struct sf_memory_writer *memory_writer, const char *location,
                            const struct sf_team *team, const struct sf_options *options)
{
    SF_TRY(sf_shm_open(&memory_writer->shm));
    if (!memory_writer->shm.header)
        return SF_OK;
    SF_TRY(sf_shm_take_entry(&memory_writer->shm, location, team->rank,
                             &memory_writer->entry_number, &memory_writer->restarted));
    memory_writer->entry = &memory_writer->shm.header->entries[memory_writer->entry_number];
    memory_writer->entry->copies = (uint32_t)options->copies;
    memory_writer->ranks = team->ranks;
    /* After an OOM kill, these are images that the supervisor could not write to the store. */
    if (memory_writer->shm.header->memory_every == 0 && memory_writer->entry->slot_bytes > 0)
        memory_writer->pressure = SF_WANTS_DURABLE;
    if (memory_writer->shm.header->memory_every == 0)
        return SF_OK;
    SF_TRY(sf_thread_start(&memory_writer->thread, "sf-keep", run, memory_writer));
    memory_writer->started = true;
    return SF_OK;
}

void sf_memory_writer_open(struct sf_memory_writer *memory_writer, const char *location,
                           const struct sf_team *team, const struct sf_options *options)
{
    sf_monitor_init(&memory_writer->monitor);
    memory_writer->kept_step = -1;
    if (location && take_entry(memory_writer, location, team, options) != SF_OK)
        turn_off(memory_writer);
    memory_writer->off = !memory_writer->started;
}

void sf_memory_writer_set_budget(struct sf_memory_writer *memory_writer,
                                 struct sf_neighbours neighbours)
{
    struct sf_staging *staging = sf_capture_staging(memory_writer->capture);
    sf_lock(staging->monitor);
    staging->neighbours = neighbours;
    sf_unlock(staging->monitor);
    memory_writer->budget_bytes = staging->limit_bytes;
    if (memory_writer->entry && memory_writer->budget_bytes == SF_AUTO)
        memory_writer->budget_bytes =
            (sf_memory_share(neighbours) + memory_writer->entry->arena_bytes) / 2;
}

uint64_t sf_memory_writer_staging_limit(const struct sf_memory_writer *memory_writer,
                                        uint64_t given_bytes)
{
    bool starved =
        memory_writer->entry && memory_writer->shm.header->oom_kills >= SF_OOM_KILLS_TO_STARVE;
    return starved && given_bytes == SF_AUTO ? SF_STARVED_STAGING_BYTES : given_bytes;
}

void sf_memory_writer_close(struct sf_memory_writer *memory_writer, struct sf_id durable)
{
    if (memory_writer->started) {
        sf_lock(&memory_writer->monitor);
        memory_writer->stopping = true;
        sf_notify(&memory_writer->monitor);
        sf_unlock(&memory_writer->monitor);
        pthread_join(memory_writer->thread, NULL);
    }
    bool needed = memory_writer->image_count == 0 && memory_writer->entry &&
                  memory_writer->entry->slot_bytes > 0;
    for (struct sf_kept_image *kept = memory_writer->images;
         kept < memory_writer->images + SF_IMAGES; kept++) {
        needed |= memory_writer->image_count > 0 && kept->whole &&
                  sf_id_order(kept->image.id, durable) > 0;
        sf_image_free(&kept->image);
    }
    if (memory_writer->entry) {
        if (!needed)
            sf_shm_free_arena(&memory_writer->shm, memory_writer->entry_number);
        memory_writer->entry->pid = 0;
    }
    sf_shm_close(&memory_writer->shm);
    sf_monitor_destroy(&memory_writer->monitor);
}
