/* How long snapshots may be dropped for want of a server or a mount, and what is said meanwhile. */
#pragma once

#include "volume/volume.h"

struct sf_outage {
    double limit_seconds;
    double since; /* when the first dropped snapshot was called; 0 after a commit */
    double warned_at;
};

/*
 * Warns that a snapshot is dropped for this thread's failure. Past the limit it adds to that
 * failure instead, and returns false.
 */
bool sf_outage_allows_drop(struct sf_outage *outage, const struct sf_volume *volume, int64_t step,
                           double called_at);

/* Tries once: SF_OK if the store answers, SF_PENDING if not, and a failure past the limit. */
sf_status sf_outage_probe(struct sf_outage *outage, struct sf_volume *volume);
