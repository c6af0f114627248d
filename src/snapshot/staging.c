#include "snapshot/staging.h"

#include "base/log.h"
#include "base/memory.h"

struct sf_slot *sf_staging_take(struct sf_staging *staging)
{
    struct sf_slot *slot = staging->free;
    staging->free = slot->next;
    return slot;
}

void sf_staging_give(struct sf_staging *staging, struct sf_slot *slot)
{
    slot->next = staging->free;
    staging->free = slot;
}

void sf_staging_aim(struct sf_staging *staging, size_t slot_bytes, size_t wanted,
                    struct sf_device *pin_for)
{
    wanted = sf_min(wanted, sf_max(1, staging->limit_bytes / slot_bytes));
    bool reusable = slot_bytes == staging->slot_bytes && (!pin_for || staging->pin_for);
    size_t kept = reusable ? wanted : 0;
    staging->wanted = 0;
    while (staging->count + staging->being_made > kept) {
        if (!staging->free) {
            sf_await(staging->monitor);
            continue;
        }
        struct sf_slot *slot = sf_staging_take(staging);
        sf_region_close(&slot->buffer);
        free(slot);
        staging->count--;
    }
    if (!reusable)
        staging->pin_for = pin_for;
    staging->slot_bytes = slot_bytes;
    staging->wanted = wanted;
}

/* Staging never holds more than is left for everything else. One slot is always allowed. */
static sf_status check_room(uint64_t held_bytes, size_t slot_bytes)
{
    uint64_t available = sf_memory_available();
    if (held_bytes == 0 || available >= held_bytes + 2 * slot_bytes)
        return SF_OK;
    return sf_fail(SF_NO_MEMORY, "only %s of host memory is free, within the cgroup's limit",
                   sf_format_bytes(available).text);
}

sf_status sf_staging_grow(struct sf_staging *staging)
{
    size_t slot_bytes = staging->slot_bytes;
    uint64_t held_bytes = (staging->count + staging->being_made++) * slot_bytes;
    struct sf_device *pin_for = staging->pin_for;
    sf_unlock(staging->monitor);

    struct sf_slot *slot = sf_allocate(1, sizeof *slot);
    sf_status status = slot ? SF_OK : sf_fail_memory();
    if (status == SF_OK && staging->limit_bytes == SF_AUTO)
        status = check_room(held_bytes, slot_bytes);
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
