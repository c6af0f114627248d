/* How long snapshots may be dropped for want of a server or a mount, and what is said meanwhile. */
#pragma once

#include "volume/volume.h"

struct sf_outage {
    double limit_seconds;
    double since; /* the call of the first snapshot that it cost; 0 again after a commit */
    double warned_at;
};

/* For a snapshot that failed with this thread's message. False, adding to that, past the limit. */
bool sf_outage_allows_drop(struct sf_outage *outage, const struct sf_volume *volume, int64_t step,
                           double called_at);

/* One try: SF_OK if the store answers, SF_PENDING if not, and a failure past the limit. */
sf_status sf_outage_probe(struct sf_outage *outage, struct sf_volume *volume);
