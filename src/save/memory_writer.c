#include "save/memory_writer.h"

#include "base/log.h"
#include "base/memory.h"
#include "shm/view.h"

#include <inttypes.h>

enum { FEWEST_IMAGES = 2 };
#define PRESSURE_CHECK_SECONDS 0.25

static void turn_off(struct sf_keeper *keeper)
{
    sf_warn("no snapshots are kept in memory, so a restart will resume from the store: %s",
            sf_error_message());
    sf_lock(&keeper->monitor);
    keeper->off = true;
    sf_unlock(&keeper->monitor);
}

/* ---- The thread ---- */

static sf_status add_data(struct sf_image *image, struct sf_volume *view, struct sf_order *order)
{
    const struct sf_plan *plan = &order->plan;
    for (const struct sf_block *at = plan->blocks; at < plan->blocks + plan->block_count; at++)
        if (at->size > 0)
            SF_TRY(sf_image_add(
                image, (struct sf_stretch){SF_KIND_DATA, at->offset, at->size, at->slot->place}));
    struct sf_segment *segment;
    sf_order_name_segments(order);
    SF_TRY(view->ops->create(view, sf_name_format(plan->manifest.segments).text,
                             sf_plan_segment_bytes(plan), &segment));
    sf_status status = sf_order_seal(order, segment);
    sf_segment_close(segment);
    return status;
}

static sf_status publish(struct sf_keeper *keeper, struct sf_order *order,
                         struct sf_receipt *receipt)
{
    struct sf_image *image = &keeper->filling->image;
    const struct sf_manifest *manifest = &order->plan.manifest;
    image->id = order->id;
    image->rank = keeper->seat->rank;
    image->ranks = keeper->ranks;
    image->owed = order->durable;
    struct sf_view view = sf_view_to_fill(image);
    SF_TRY(add_data(image, &view.volume, order));
    receipt->stored_bytes = sf_plan_segment_bytes(&order->plan);
    receipt->bytes_by_cause[SF_CHANGED] = receipt->bytes;
    SF_TRY(sf_manifest_write(&view.volume, manifest, order->id, image->rank, receipt));
    SF_TRY(sf_receipt_write(&view.volume, order->id, image->rank, receipt));

    struct sf_commit commit = sf_order_commit(order, keeper->meta);
    struct sf_name_text origin;
    struct sf_manifest_link link;
    sf_attempt_describe(keeper->attempt, &commit, &origin);
    sf_commit_one_part(&commit, image->rank, receipt, &link);
    /* An image is of use only beside those of the ranks that hold the rest. */
    struct sf_name needed[1 + SF_MAX_PEERS];
    for (size_t i = 0; i < manifest->segment_count; i++)
        needed[i] = (struct sf_name){
            .kind = SF_KIND_DATA, .rank = manifest->segments[i].rank, .id = order->id};
    commit.segments = needed;
    commit.segment_count = manifest->segment_count;
    SF_TRY(sf_commit_write(&view.volume, &commit));
    return sf_image_publish(image);
}

/* One that has diverged is not published, so that it pushes no healthy one out. */
static bool keep(struct sf_keeper *keeper, struct sf_order *order)
{
    struct sf_receipt receipt = sf_order_receipt(order);
    if (*receipt.text) {
        sf_warn_once("step %" PRId64 " has diverged, and is not kept in memory: %s", order->id.step,
                     receipt.text);
        return false;
    }
    if (publish(keeper, order, &receipt) == SF_OK)
        return true;
    turn_off(keeper);
    return false;
}

static sf_status carry_out(struct sf_keeper *keeper, struct sf_order *order)
{
    for (struct sf_block *block; (block = sf_capture_next(keeper->capture));)
        sf_capture_hold(keeper->capture, block, keeper->filling);
    sf_status status = sf_order_judge(order, sf_capture_finish(keeper->capture), keeper->restless);
    keeper->filling->whole = status == SF_OK && keep(keeper, order);
    if (status == SF_TORN && order->may_retake && !order->durable)
        sf_order_warn_torn(order);
    else if (status == SF_NO_MEMORY || (status != SF_OK && !order->durable))
        turn_off(keeper);
    return status;
}

static void *run(void *context)
{
    struct sf_keeper *keeper = context;
    sf_lock(&keeper->monitor);
    while (keeper->order || !keeper->stopping) {
        struct sf_order *order = keeper->order;
        if (!order) {
            sf_await(&keeper->monitor);
            continue;
        }
        sf_unlock(&keeper->monitor);
        sf_status status = carry_out(keeper, order);
        sf_lock(&keeper->monitor);
        if (keeper->filling->whole) {
            keeper->kept++;
            keeper->kept_step = order->id.step;
        }
        if (order->durable) {
            keeper->outcome.status = SF_OK;
            sf_error_keep(&keeper->outcome, status);
        } else {
            sf_order_retire(order);
        }
        keeper->order = NULL;
        sf_notify(&keeper->monitor);
    }
    sf_unlock(&keeper->monitor);
    return NULL;
}

void sf_keeper_submit(struct sf_keeper *keeper, struct sf_order *order)
{
    if (order->durable) {
        keeper->for_writer = keeper->filling;
        keeper->seat->writing = true;
    }
    sf_lock(&keeper->monitor);
    keeper->order = order;
    sf_notify(&keeper->monitor);
    sf_unlock(&keeper->monitor);
}

sf_status sf_keeper_await(struct sf_keeper *keeper, const struct sf_order *order)
{
    sf_lock(&keeper->monitor);
    while (keeper->order == order)
        sf_await(&keeper->monitor);
    sf_status status = sf_error_raise(&keeper->outcome);
    sf_unlock(&keeper->monitor);
    return status;
}

bool sf_keeper_wait(struct sf_keeper *keeper, int timeout_ms)
{
    double deadline = sf_now_seconds() + timeout_ms / 1e3;
    sf_lock(&keeper->monitor);
    while (keeper->order && sf_await_within(&keeper->monitor, timeout_ms, deadline))
        ;
    bool idle = !keeper->order;
    sf_unlock(&keeper->monitor);
    return idle;
}

bool sf_keeper_is_on(struct sf_keeper *keeper)
{
    sf_lock(&keeper->monitor);
    bool on = !keeper->off;
    sf_unlock(&keeper->monitor);
    return on;
}

void sf_keeper_add_stats(struct sf_keeper *keeper, struct sf_stats *stats)
{
    sf_lock(&keeper->monitor);
    stats->kept = keeper->kept;
    stats->kept_step = keeper->kept_step;
    sf_unlock(&keeper->monitor);
}

/* ---- Which image goes where ---- */

size_t sf_keeper_slot_bytes(struct sf_keeper *keeper)
{
    return sf_keeper_is_on(keeper) ? keeper->seat->slot_bytes : 0;
}

static sf_status drop(struct sf_keeper *keeper, struct sf_kept *kept)
{
    kept->whole = false;
    SF_TRY(sf_image_revoke(&kept->image));
    struct sf_staging *staging = sf_capture_staging(keeper->capture);
    sf_lock(staging->monitor);
    sf_staging_release(staging, kept);
    sf_unlock(staging->monitor);
    return SF_OK;
}

static sf_status move_in(struct sf_keeper *keeper, size_t slot_bytes)
{
    sf_board_clear_absent(&keeper->board, keeper->seat_number);
    keeper->seat->slot_bytes = slot_bytes;
    struct sf_room room = {keeper->board.file.fd, sf_slots_offset(keeper->seat_number),
                           keeper->image_count};
    for (size_t i = 0; i < SF_IMAGES; i++) {
        keeper->images[i].image = sf_image_at(&keeper->board, keeper->seat_number, i);
        keeper->images[i].whole = sf_image_load(&keeper->images[i].image) == SF_OK;
    }
    struct sf_staging *staging = sf_capture_staging(keeper->capture);
    sf_status status = SF_OK;
    sf_lock(staging->monitor);
    sf_staging_move(staging, room, slot_bytes);
    for (struct sf_kept *kept = keeper->images; kept < keeper->images + SF_IMAGES; kept++) {
        const struct sf_stretch *stretches = kept->image.stretches;
        for (size_t i = 0; status == SF_OK && i < kept->image.stretch_count; i++)
            if (stretches[i].place >= room.start)
                status = sf_staging_inherit(staging, (stretches[i].place - room.start) / slot_bytes,
                                            kept);
    }
    sf_unlock(staging->monitor);
    return status;
}

static void drop_staging(struct sf_keeper *keeper)
{
    struct sf_staging *staging = sf_capture_staging(keeper->capture);
    sf_lock(staging->monitor);
    sf_staging_move(staging, (struct sf_room){0}, 0);
    sf_unlock(staging->monitor);
}

static void move_out(struct sf_keeper *keeper)
{
    if (keeper->image_count > 0)
        drop_staging(keeper);
    keeper->image_count = 0;
    if (keeper->seat)
        sf_board_free_room(&keeper->board, keeper->seat_number);
}

static sf_status make_room(struct sf_keeper *keeper, const struct sf_plan *plan)
{
    uint64_t bytes = sf_max(plan->slot_count, 1) * plan->slot_bytes;
    size_t images = sf_min(SF_IMAGES, keeper->budget_bytes / bytes);
    if (images < FEWEST_IMAGES)
        return sf_fail(SF_NO_MEMORY,
                       "two images take %s, and %s may be used. Raise staging_bytes, or the job's "
                       "memory",
                       sf_format_bytes(FEWEST_IMAGES * bytes).text,
                       sf_format_bytes(keeper->budget_bytes).text);
    bool moved_in = keeper->image_count > 0;
    keeper->image_count = images;
    keeper->seat->room_bytes = sf_max(keeper->seat->room_bytes, images * bytes);
    if (!moved_in)
        return move_in(keeper, plan->slot_bytes);
    struct sf_staging *staging = sf_capture_staging(keeper->capture);
    sf_lock(staging->monitor);
    staging->room.images = images;
    sf_status status = sf_error_raise(&staging->shortage);
    sf_unlock(staging->monitor);
    return status;
}

/* Of earlier attempts' images, only the one that this job resumed from is in its history. */
static sf_status drop_abandoned(struct sf_keeper *keeper)
{
    const struct sf_origin *origin = &keeper->attempt->origin;
    for (struct sf_kept *kept = keeper->images; kept < keeper->images + SF_IMAGES; kept++)
        if (kept->whole &&
            (kept->image.id.attempt != keeper->own.attempt ||
             kept->image.id.nonce != keeper->own.nonce) &&
            !(origin->resumed && sf_id_order(kept->image.id, origin->id) == 0))
            SF_TRY(drop(keeper, kept));
    return SF_OK;
}

bool sf_keeper_settle(struct sf_keeper *keeper, const struct sf_plan *plan, bool writing)
{
    if (sf_keeper_is_on(keeper) &&
        (make_room(keeper, plan) != SF_OK || drop_abandoned(keeper) != SF_OK))
        turn_off(keeper);
    if (sf_keeper_is_on(keeper))
        return true;
    /* Images that an OOM kill left are the only copy of their work until a durable snapshot starts.
     */
    if (!writing && (keeper->image_count > 0 || keeper->retreat != SF_WANTS_DURABLE))
        move_out(keeper);
    return false;
}

static bool is_older(const struct sf_kept *kept, const struct sf_kept *other)
{
    return !other || sf_id_order(kept->image.id, other->image.id) < 0;
}

/* Never the newest whole image, nor the one that the store has yet to get. */
static struct sf_kept *choose_victim(struct sf_keeper *keeper, bool writing)
{
    struct sf_kept *newest = NULL, *oldest = NULL, *empty = NULL;
    size_t in_use = 0;
    for (struct sf_kept *kept = keeper->images; kept < keeper->images + SF_IMAGES; kept++) {
        bool read = writing && kept == keeper->for_writer;
        in_use += kept->whole || read;
        if (kept->whole && (!newest || !is_older(kept, newest)))
            newest = kept;
        if (kept->whole && !read && is_older(kept, oldest))
            oldest = kept;
        /* One that failed still holds its slots, so it goes before one that was never used. */
        if (!kept->whole && !read &&
            (!empty || kept == keeper->filling || kept == keeper->for_writer))
            empty = kept;
    }
    return in_use < keeper->image_count ? empty : oldest != newest ? oldest : NULL;
}

bool sf_keeper_admit(struct sf_keeper *keeper, struct sf_order *order, bool writing)
{
    keeper->own = order->id;
    if (order->durable && keeper->retreat == SF_WANTS_DURABLE)
        keeper->retreat = SF_AWAITS_DURABLE;
    if (!sf_keeper_settle(keeper, &order->plan, writing))
        return false;
    struct sf_kept *victim =
        choose_victim(keeper, writing || (keeper->seat->writing && !order->durable));
    if (!victim)
        return false;
    if (drop(keeper, victim) != SF_OK) {
        turn_off(keeper);
        return sf_keeper_settle(keeper, &order->plan, writing);
    }
    keeper->filling = victim;
    return order->kept = true;
}

/* ---- Pressure ---- */

static bool is_pressed(struct sf_keeper *keeper)
{
    double now = sf_now_seconds();
    if (now - keeper->pressure_checked_at < PRESSURE_CHECK_SECONDS)
        return false;
    keeper->pressure_checked_at = now;
    struct sf_staging *staging = sf_capture_staging(keeper->capture);
    sf_lock(staging->monitor);
    sf_status status = sf_staging_check_pressure(staging);
    sf_unlock(staging->monitor);
    return status != SF_OK;
}

void sf_keeper_relieve(struct sf_keeper *keeper, bool writing)
{
    bool idle = !writing && sf_keeper_wait(keeper, 0);
    if (keeper->retreat == SF_AWAITS_DURABLE && idle) {
        sf_lock(&keeper->monitor);
        keeper->off = true;
        sf_unlock(&keeper->monitor);
        keeper->retreat = SF_AT_EASE;
        move_out(keeper);
        sf_regions_reclaim(SF_RECLAIM_SECONDS);
    }
    bool has_images = keeper->image_count > 0;
    if (keeper->retreat != SF_AT_EASE || !(has_images || idle) || !is_pressed(keeper))
        return;
    if (has_images) {
        sf_warn(
            "%s. So the next snapshot goes to the store, and then none is kept in memory. To keep "
            "them, give the job more memory",
            sf_error_message());
        keeper->retreat = SF_WANTS_DURABLE;
    } else {
        sf_warn_once("%s. So staging memory is given back, and snapshots may wait for the store",
                     sf_error_message());
        drop_staging(keeper);
        sf_regions_reclaim(SF_RECLAIM_SECONDS);
    }
}

/* ---- Life ---- */

static sf_status take_seat(struct sf_keeper *keeper, const char *location,
                           const struct sf_team *team, const struct sf_options *options)
{
    SF_TRY(sf_board_open(&keeper->board));
    if (!keeper->board.header)
        return SF_OK;
    SF_TRY(sf_board_sit(&keeper->board, location, team->rank, &keeper->seat_number,
                        &keeper->restarted));
    keeper->seat = &keeper->board.header->seats[keeper->seat_number];
    keeper->seat->copies = (uint32_t)options->copies;
    keeper->ranks = team->ranks;
    /* After an OOM kill, these are images that the supervisor could not write to the store. */
    if (keeper->board.header->memory_every == 0 && keeper->seat->slot_bytes > 0)
        keeper->retreat = SF_WANTS_DURABLE;
    if (keeper->board.header->memory_every == 0)
        return SF_OK;
    SF_TRY(sf_thread_start(&keeper->thread, "sf-keep", run, keeper));
    keeper->started = true;
    return SF_OK;
}

void sf_keeper_open(struct sf_keeper *keeper, const char *location, const struct sf_team *team,
                    const struct sf_options *options)
{
    sf_monitor_init(&keeper->monitor);
    keeper->kept_step = -1;
    if (location && take_seat(keeper, location, team, options) != SF_OK)
        turn_off(keeper);
    keeper->off = !keeper->started;
}

void sf_keeper_set_budget(struct sf_keeper *keeper, struct sf_neighbours neighbours)
{
    struct sf_staging *staging = sf_capture_staging(keeper->capture);
    sf_lock(staging->monitor);
    staging->neighbours = neighbours;
    sf_unlock(staging->monitor);
    keeper->budget_bytes = staging->limit_bytes;
    if (keeper->seat && keeper->budget_bytes == SF_AUTO)
        keeper->budget_bytes = (sf_memory_share(neighbours) + keeper->seat->room_bytes) / 2;
}

uint64_t sf_keeper_staging_limit(const struct sf_keeper *keeper, uint64_t given_bytes)
{
    bool starved = keeper->seat && keeper->board.header->oom_kills >= SF_OOM_KILLS_TO_STARVE;
    return starved && given_bytes == SF_AUTO ? SF_STARVED_STAGING_BYTES : given_bytes;
}

void sf_keeper_close(struct sf_keeper *keeper, struct sf_id durable)
{
    if (keeper->started) {
        sf_lock(&keeper->monitor);
        keeper->stopping = true;
        sf_notify(&keeper->monitor);
        sf_unlock(&keeper->monitor);
        pthread_join(keeper->thread, NULL);
    }
    bool needed = keeper->image_count == 0 && keeper->seat && keeper->seat->slot_bytes > 0;
    for (struct sf_kept *kept = keeper->images; kept < keeper->images + SF_IMAGES; kept++) {
        needed |=
            keeper->image_count > 0 && kept->whole && sf_id_order(kept->image.id, durable) > 0;
        sf_image_free(&kept->image);
    }
    if (keeper->seat) {
        if (!needed)
            sf_board_free_room(&keeper->board, keeper->seat_number);
        keeper->seat->pid = 0;
    }
    sf_board_close(&keeper->board);
    sf_monitor_destroy(&keeper->monitor);
}
