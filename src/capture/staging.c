/* Makes, hands out and drops the slots of staging memory. */
#include "capture/staging.h"

#include "base/log.h"

#define PRESSURE_MARGIN_BYTES (256 * SF_MIB)

struct sf_slot *sf_staging_take(struct sf_staging *staging, size_t block)
{
    /* A slot that was never used comes second, so that no other block loses its own. */
    struct sf_slot **chosen = &staging->free;
    for (struct sf_slot **link = &(*chosen)->next; *link && (*chosen)->block != block + 1;
         link = &(*link)->next)
        if ((*link)->block == block + 1 || (*link)->block == 0)
            chosen = link;
    struct sf_slot *slot = *chosen;
    *chosen = slot->next;
    slot->block = block + 1;
    return slot;
}

void sf_staging_give(struct sf_staging *staging, struct sf_slot *slot)
{
    slot->next = staging->free;
    staging->free = slot;
}

static void drop_down_to(struct sf_staging *staging, size_t kept)
{
    bool numbered = staging->numbered_count > 0;
    staging->wanted = 0;
    while (staging->count + staging->being_made > kept) {
        if (!staging->free) {
            sf_await(staging->monitor);
            continue;
        }
        struct sf_slot *slot = staging->free;
        staging->free = slot->next;
        sf_region_close(&slot->buffer);
        free(slot->marks);
        if (!numbered)
            free(slot);
        staging->count--;
    }
}

static sf_status number_slots(struct sf_staging *staging, size_t count)
{
    while (staging->numbered_count < count) {
        SF_TRY(sf_grow(&staging->numbered, staging->numbered_count, &staging->numbered_capacity,
                       sizeof(struct sf_slot *)));
        struct sf_slot *slot = sf_allocate(1, sizeof *slot);
        SF_CHECK_MEMORY(slot);
        slot->place = staging->arena.start + staging->numbered_count * staging->slot_bytes;
        staging->numbered[staging->numbered_count++] = slot;
    }
    return SF_OK;
}

static sf_status aim_in_arena(struct sf_staging *staging, size_t wanted, struct sf_device *pin_for)
{
    size_t held = 0, inherited = 0;
    for (size_t i = 0; i < staging->numbered_count; i++) {
        const struct sf_slot *slot = staging->numbered[i];
        held += slot->holder != NULL;
        inherited += slot->holder && !slot->made;
    }
    SF_TRY(number_slots(staging, sf_max(staging->arena.images * wanted, held + wanted)));
    staging->wanted = staging->numbered_count - inherited;
    staging->needed = held - inherited + wanted;
    if (pin_for)
        staging->pin_for = pin_for;
    return SF_OK;
}

sf_status sf_staging_aim(struct sf_staging *staging, size_t slot_bytes, size_t wanted,
                         struct sf_device *pin_for)
{
    if (staging->arena.images > 0)
        return aim_in_arena(staging, wanted, pin_for);
    wanted = sf_min(wanted, sf_max(1, staging->limit_bytes / slot_bytes));
    bool reusable = slot_bytes == staging->slot_bytes && (!pin_for || staging->pin_for);
    drop_down_to(staging, reusable ? wanted : 0);
    if (!reusable)
        staging->pin_for = pin_for;
    staging->slot_bytes = slot_bytes;
    staging->wanted = wanted;
    return SF_OK;
}

static void let_go(struct sf_staging *staging, struct sf_slot *slot)
{
    slot->holder = NULL;
    if (slot->made)
        sf_staging_give(staging, slot);
}

void sf_staging_move(struct sf_staging *staging, struct sf_arena arena, size_t slot_bytes)
{
    for (size_t i = 0; i < staging->numbered_count; i++)
        if (staging->numbered[i]->holder)
            let_go(staging, staging->numbered[i]);
    drop_down_to(staging, 0);
    for (size_t i = 0; i < staging->numbered_count; i++)
        free(staging->numbered[i]);
    free(staging->numbered);
    staging->numbered = NULL;
    staging->numbered_count = staging->numbered_capacity = 0;
    staging->arena = arena;
    staging->slot_bytes = slot_bytes;
}

sf_status sf_staging_inherit(struct sf_staging *staging, size_t number, const void *holder)
{
    SF_TRY(number_slots(staging, number + 1));
    staging->numbered[number]->holder = holder;
    return SF_OK;
}

void sf_staging_release(struct sf_staging *staging, const void *holder)
{
    for (size_t i = 0; i < staging->numbered_count; i++)
        if (staging->numbered[i]->holder == holder)
            let_go(staging, staging->numbered[i]);
}

static sf_status check_available(struct sf_neighbours neighbours, uint64_t wanted_bytes)
{
    uint64_t available = sf_memory_share(neighbours);
    if (available >= wanted_bytes)
        return SF_OK;
    return sf_fail(SF_NO_MEMORY, "only %s of host memory is free%s, within the cgroup's limit",
                   sf_format_bytes(available).text,
                   neighbours.on_machine > 1 ? " for each rank" : "");
}

/* Staging never holds more than is left for everything else. One slot is always allowed. */
static sf_status check_growth(struct sf_neighbours neighbours, uint64_t held_bytes,
                              size_t slot_bytes)
{
    return held_bytes == 0 ? SF_OK : check_available(neighbours, held_bytes + 2 * slot_bytes);
}

/* This asks for less than growing does, so that slots are not made and dropped in turn. */
sf_status sf_staging_check_pressure(struct sf_staging *staging)
{
    if (staging->count <= 1)
        return SF_OK;
    uint64_t held_bytes = staging->count * staging->slot_bytes;
    sf_unlock(staging->monitor);
    sf_status status = check_available(
        staging->neighbours, held_bytes / 8 + sf_min(held_bytes / 4, PRESSURE_MARGIN_BYTES));
    sf_lock(staging->monitor);
    return status;
}

/* An image needs all its slots at once, so only the slots for later images can be done without. */
static sf_status grow_in_arena(struct sf_staging *staging)
{
    struct sf_slot **next = staging->numbered;
    while ((*next)->made || (*next)->holder)
        next++;
    struct sf_slot *slot = *next;
    struct sf_device *pin_for = staging->pin_for;
    slot->made = true;
    size_t before = staging->count + staging->being_made++;
    bool needed = before < staging->needed;
    sf_unlock(staging->monitor);
    /* The budget was set at the start, so this catches only what has changed since. */
    sf_status status = needed ? SF_OK
                              : check_growth(staging->neighbours, before * staging->slot_bytes / 2,
                                             staging->slot_bytes);
    if (status == SF_OK)
        status = sf_region_open_file(&slot->buffer, staging->slot_bytes, staging->arena.fd,
                                     slot->place, pin_for);
    sf_lock(staging->monitor);
    staging->being_made--;
    slot->made = status == SF_OK;
    if (status != SF_OK) {
        sf_error_keep(&staging->shortage, status);
        staging->wanted = needed ? 0 : staging->needed;
        return needed ? status : SF_OK;
    }
    staging->count++;
    sf_staging_give(staging, slot);
    return SF_OK;
}

sf_status sf_staging_grow(struct sf_staging *staging)
{
    if (staging->arena.images > 0)
        return grow_in_arena(staging);
    size_t slot_bytes = staging->slot_bytes;
    uint64_t held_bytes = (staging->count + staging->being_made++) * slot_bytes;
    struct sf_device *pin_for = staging->pin_for;
    sf_unlock(staging->monitor);

    struct sf_slot *slot = sf_allocate(1, sizeof *slot);
    sf_status status = slot ? SF_OK : sf_fail_memory();
    if (status == SF_OK && staging->limit_bytes == SF_AUTO)
        status = check_growth(staging->neighbours, held_bytes, slot_bytes);
    if (status == SF_OK)
        status = sf_region_open_host(&slot->buffer, slot_bytes, pin_for);

    sf_lock(staging->monitor);
    staging->being_made--;
    if (status == SF_OK) {
        staging->count++;
        sf_staging_give(staging, slot);
        return SF_OK;
    }
    free(slot);
    staging->wanted = sf_min(staging->wanted, staging->count + staging->being_made);
    if (staging->count + staging->being_made == 0)
        return status;
    sf_warn_once(
        "staging stops at %s, less than the state, so snapshots will wait for the store: %s",
        sf_format_bytes(held_bytes).text, sf_error_message());
    return SF_OK;
}
