/* Which of the memory writer's images takes the next snapshot, and when the images are given up. */
#include "base/log.h"
#include "save/memory_writer.h"

/* In a ring, two images are pinned beside the one to fill. So are two of the neighbour's copies. */
enum { FEWEST_IMAGES = 2, FEWEST_IMAGES_IN_RING = SF_PINS + 1 };
/* A copy also has a manifest, and is held in whole pages. */
#define COPY_MARGIN_BYTES (2 * SF_MIB)
#define PRESSURE_CHECK_SECONDS 0.25

size_t sf_arena_slot_bytes(struct sf_memory_writer *self)
{
    return sf_memory_writer_is_on(self) ? self->rank->entry->slot_bytes : 0;
}

static sf_status drop(struct sf_memory_writer *self, struct sf_kept_image *kept)
{
    kept->whole = false;
    sf_shm_protection(self->rank)->offered[kept - self->images] = 0;
    SF_TRY(sf_image_revoke(&kept->image));
    struct sf_staging *staging = sf_capture_staging(self->capture);
    sf_lock(staging->monitor);
    sf_staging_release(staging, kept);
    sf_unlock(staging->monitor);
    return SF_OK;
}

static sf_status enter_arena(struct sf_memory_writer *self, size_t slot_bytes)
{
    sf_shm_clear_absent(&self->rank->shm, self->rank->number);
    struct sf_arena arena = {self->rank->shm.file.fd, sf_slots_offset(self->rank->number),
                             self->image_count};
    for (size_t i = 0; i < SF_IMAGES; i++) {
        self->images[i].image = sf_image_at(&self->rank->shm, self->rank->number, i);
        self->images[i].whole = sf_image_load(&self->images[i].image) == SF_OK;
    }
    struct sf_staging *staging = sf_capture_staging(self->capture);
    sf_status status = SF_OK;
    sf_lock(staging->monitor);
    sf_staging_move(staging, arena, slot_bytes);
    for (struct sf_kept_image *kept = self->images; kept < self->images + SF_IMAGES; kept++) {
        const struct sf_image_range *ranges = kept->image.ranges;
        for (size_t i = 0; status == SF_OK && i < kept->image.range_count; i++)
            if (ranges[i].place >= arena.start)
                status =
                    sf_staging_inherit(staging, (ranges[i].place - arena.start) / slot_bytes, kept);
    }
    sf_unlock(staging->monitor);
    return status;
}

static void drop_staging(struct sf_memory_writer *self)
{
    struct sf_staging *staging = sf_capture_staging(self->capture);
    sf_lock(staging->monitor);
    sf_staging_move(staging, (struct sf_arena){0}, 0);
    sf_unlock(staging->monitor);
}

static void leave_arena(struct sf_memory_writer *self)
{
    if (self->image_count > 0)
        drop_staging(self);
    self->image_count = 0;
    if (self->rank->shm.header)
        sf_shm_free_arena(&self->rank->shm, self->rank->number);
}

void sf_arena_leave_ring(struct sf_memory_writer *self, uint64_t lacking_bytes)
{
    struct sf_ring_entry *protection = sf_shm_protection(self->rank);
    if (protection->role != SF_IN_RING)
        return;
    protection->lacking_bytes = lacking_bytes;
    protection->role = SF_TOO_SMALL_FOR_RING;
}

/* It takes the neighbour's ranks to be like this one. What every machine holds needs no copy. */
static uint64_t bytes_of_copy(const struct sf_plan *plan)
{
    return plan->unique_bytes + plan->unique_bytes / 64 + COPY_MARGIN_BYTES;
}

/* Returns how many images fit the budget, and leaves the rest of that to the supervisor. */
static size_t share_budget(struct sf_memory_writer *self, const struct sf_plan *plan,
                           uint64_t bytes)
{
    struct sf_ring_entry *protection = sf_shm_protection(self->rank);
    uint64_t budget = self->budget_bytes;
    uint64_t copies = protection->role == SF_IN_RING ? SF_PINS * bytes_of_copy(plan) : 0;
    if (budget < FEWEST_IMAGES_IN_RING * bytes + copies)
        sf_arena_leave_ring(self, FEWEST_IMAGES_IN_RING * bytes + copies - budget);
    if (protection->role != SF_IN_RING)
        return sf_min(SF_IMAGES_ALONE, budget / bytes);
    size_t images = sf_min(SF_IMAGES, (budget - copies) / bytes);
    protection->room_bytes =
        budget - sf_min(budget - copies, sf_max(images * bytes, self->rank->entry->arena_bytes));
    return images;
}

static sf_status size_arena(struct sf_memory_writer *self, const struct sf_plan *plan)
{
    uint64_t bytes = sf_max(plan->slot_count, 1) * plan->slot_bytes;
    size_t images = share_budget(self, plan, bytes);
    if (images < FEWEST_IMAGES)
        return sf_fail(SF_NO_MEMORY,
                       "two images take %s, and %s may be used. Raise staging_bytes, or the job's "
                       "memory",
                       sf_format_bytes(FEWEST_IMAGES * bytes).text,
                       sf_format_bytes(self->budget_bytes).text);
    bool moved_in = self->image_count > 0;
    self->image_count = images;
    sf_shm_note_arena(self->rank, moved_in ? self->rank->entry->slot_bytes : plan->slot_bytes,
                      images * bytes);
    if (!moved_in)
        return enter_arena(self, plan->slot_bytes);
    struct sf_staging *staging = sf_capture_staging(self->capture);
    sf_lock(staging->monitor);
    staging->arena.images = images;
    sf_status status = sf_error_raise(&staging->shortage);
    sf_unlock(staging->monitor);
    return status;
}

static bool is_pinned(const struct sf_memory_writer *self, const struct sf_kept_image *kept)
{
    const struct sf_ring_entry *protection = &self->rank->entry->protection;
    return kept->whole && protection->role == SF_IN_RING &&
           sf_is_pinned(protection, sf_serial_of(kept->image.id));
}

/*
 * Of earlier attempts' images, this job needs the one that it resumed from, and a pinned one before
 * that.
 */
static sf_status drop_abandoned(struct sf_memory_writer *self)
{
    const struct sf_origin *origin = &self->attempt->origin;
    for (struct sf_kept_image *kept = self->images; kept < self->images + SF_IMAGES; kept++) {
        struct sf_id id = kept->image.id;
        int order = origin->resumed ? sf_id_order(id, origin->id) : 1;
        bool own = id.attempt == self->own.attempt && id.nonce == self->own.nonce;
        if (kept->whole && !own && (order > 0 || (order < 0 && !is_pinned(self, kept))))
            SF_TRY(drop(self, kept));
    }
    return SF_OK;
}

bool sf_arena_fit(struct sf_memory_writer *self, const struct sf_plan *plan, bool writing)
{
    if (sf_memory_writer_is_on(self) &&
        (size_arena(self, plan) != SF_OK || drop_abandoned(self) != SF_OK))
        sf_memory_writer_give_up(self);
    if (sf_memory_writer_is_on(self))
        return true;
    /* After an OOM kill, the images are the only copy of the work until a durable snapshot starts.
     */
    if (!writing && (self->image_count > 0 || self->pressure != SF_WANTS_DURABLE))
        leave_arena(self);
    return false;
}

static bool is_older(const struct sf_kept_image *kept, const struct sf_kept_image *other)
{
    return !other || sf_id_order(kept->image.id, other->image.id) < 0;
}

/*
 * Chooses the image to overwrite: never a pinned one, or one that the store awaits. The newest
 * whole one gives way only to a durable snapshot, which would else need memory beyond the budget.
 */
static struct sf_kept_image *choose_image(struct sf_memory_writer *self, bool writing, bool durable)
{
    struct sf_kept_image *newest = NULL, *oldest = NULL, *empty = NULL;
    size_t in_use = 0;
    for (struct sf_kept_image *kept = self->images; kept < self->images + SF_IMAGES; kept++) {
        bool read = writing && kept == self->for_writer;
        in_use += kept->whole || read;
        if (kept->whole && (!newest || !is_older(kept, newest)))
            newest = kept;
        if (kept->whole && !read && !is_pinned(self, kept) && is_older(kept, oldest))
            oldest = kept;
        /* An image that failed still holds its slots, so it goes before one that was never used. */
        if (!kept->whole && !read && (!empty || kept == self->filling || kept == self->for_writer))
            empty = kept;
    }
    return in_use < self->image_count ? empty : oldest != newest || durable ? oldest : NULL;
}

bool sf_arena_admit(struct sf_memory_writer *self, const struct sf_save_request *request,
                    bool writing)
{
    self->own = request->id;
    if (request->durable && self->pressure == SF_WANTS_DURABLE)
        self->pressure = SF_AWAITS_DURABLE;
    if (!sf_arena_fit(self, request->snapshot.plan, writing))
        return false;
    bool awaited = writing || (self->rank->entry->writing && !request->durable);
    struct sf_kept_image *victim = choose_image(self, awaited, request->durable);
    while (victim && !sf_shm_withdraw_image(self->rank, (size_t)(victim - self->images)))
        victim = choose_image(self, awaited, request->durable);
    if (!victim)
        return false;
    if (drop(self, victim) != SF_OK) {
        sf_memory_writer_give_up(self);
        return sf_arena_fit(self, request->snapshot.plan, writing);
    }
    self->filling = victim;
    return true;
}

/* ---- Pressure ---- */

static bool is_pressed(struct sf_memory_writer *self)
{
    double now = sf_now_seconds();
    if (now - self->pressure_checked_at < PRESSURE_CHECK_SECONDS)
        return false;
    self->pressure_checked_at = now;
    struct sf_staging *staging = sf_capture_staging(self->capture);
    sf_lock(staging->monitor);
    sf_status status = sf_staging_check_pressure(staging);
    sf_unlock(staging->monitor);
    return status != SF_OK;
}

void sf_arena_relieve(struct sf_memory_writer *self, bool writing)
{
    bool idle = !writing && sf_memory_writer_wait(self, 0);
    if (self->pressure == SF_AWAITS_DURABLE && idle) {
        sf_memory_writer_turn_off(self);
        self->pressure = SF_NO_PRESSURE;
        leave_arena(self);
        sf_regions_reclaim(SF_RECLAIM_SECONDS);
    }
    bool has_images = self->image_count > 0;
    if (self->pressure != SF_NO_PRESSURE || !(has_images || idle) || !is_pressed(self))
        return;
    if (has_images) {
        sf_warn(
            "%s. So the next snapshot goes to the store, and then none is kept in memory. To keep "
            "them, give the job more memory",
            sf_error_message());
        self->pressure = SF_WANTS_DURABLE;
    } else {
        sf_warn_once("%s. So staging memory is given back, and snapshots may wait for the store",
                     sf_error_message());
        drop_staging(self);
        sf_regions_reclaim(SF_RECLAIM_SECONDS);
    }
}
