/*
 * Staging memory: equal slots, made in the background until they hold the state or meet the limit.
 * Every function needs the monitor's lock.
 */
#ifndef SF_SNAPSHOT_STAGING_H
#define SF_SNAPSHOT_STAGING_H

#include "base/system.h"
#include "device/region.h"

struct sf_slot {
    struct sf_region buffer;
    struct sf_slot *next;
};

struct sf_staging {
    struct sf_monitor *monitor;
    uint64_t limit_bytes; /* or SF_AUTO */
    size_t slot_bytes;
    struct sf_device *pin_for;
    struct sf_slot *free;
    size_t count, being_made, wanted;
};

/* Needs all slots to be free. Drops those that no longer fit. */
void sf_staging_aim(struct sf_staging *staging, size_t slot_bytes, size_t wanted,
                    struct sf_device *pin_for);

static inline bool sf_staging_wants_more(const struct sf_staging *staging)
{
    return staging->count + staging->being_made < staging->wanted;
}

/* Makes one slot, or lowers the aim, with the lock released. Fails only if no slot can be had. */
sf_status sf_staging_grow(struct sf_staging *staging);

/* Needs a free slot. */
struct sf_slot *sf_staging_take(struct sf_staging *staging);
void sf_staging_give(struct sf_staging *staging, struct sf_slot *slot);

#endif
