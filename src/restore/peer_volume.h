/* Snapshots whose parts lie in several supervisors' memory, as one volume that can only be read. */
#pragma once

#include "shm/shm.h"
#include "store/catalog.h"

enum { SF_MAX_PEER_SNAPSHOTS = 12 };

struct sf_peer_snapshot {
    struct sf_id id;
    uint32_t ranks;
    uint64_t *holders; /* for each part, the rank that knows its server, in the lower half */
    char *commit;      /* the JSON of rank 0's image */
};

/* Whoever opens it fills it in, and the volume frees it all. */
struct sf_peer_volume {
    struct sf_volume volume;
    const struct sf_shm *shm;
    struct sf_peer_snapshot snapshots[SF_MAX_PEER_SNAPSHOTS]; /* newest first */
    size_t snapshot_count;
    uint32_t ranks;                 /* of this job */
    union sf_address *servers;      /* by rank; or NULL while there are no snapshots */
    struct sf_volume **connections; /* by rank; each is NULL until it is needed */
};

sf_status sf_peer_volume_open(const struct sf_shm *shm, uint32_t ranks,
                              struct sf_peer_volume **volume);

/* The list() of an sf_tier, whose context is the volume. */
sf_status sf_peer_volume_list_usable(void *volume, const struct sf_catalog *store,
                                     struct sf_catalog *usable);
