/*
 * What snapshots hold, by name: the entries at the top of the state, and each tensor of floats.
 * Other tensors and values, such as a loader's, come and go as a job runs.
 */
#pragma once

#include "store/commit.h"

/* A sorted set. Start it zeroed, and free `digests`. */
struct sf_state_keys {
    uint64_t *digests;
    size_t count, capacity;
};

/* Adds those of rank 0's part. One that is damaged or gone has none. */
sf_status sf_state_keys_add(struct sf_state_keys *keys, struct sf_volume *volume,
                            const struct sf_commit *commit);
