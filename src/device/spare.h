/*
 * The spare: GPU memory that holds blocks which must be safe sooner than they can be drained. It is
 * taken once and never resized. Memory that was borrowed later could not be handed back in time for
 * the program's next allocation, since freeing it waits for all the GPU's work.
 */
#pragma once

#include "device/region.h"

/* A snapshot fills each area at most once. The fence's lies after the call's. */
enum sf_moment { SF_AT_CALL, SF_AT_FENCE, SF_MOMENTS };

struct sf_spare_area {
    struct sf_region *region;  /* the whole spare */
    void *filled;              /* an event */
    struct sf_digest *digests; /* of each MiB, when a NIC reads it */
};

struct sf_spare {
    struct sf_device *device;
    struct sf_region region;
    bool chosen;         /* the user gave its size */
    uint64_t used_bytes; /* by the snapshot under way */
    struct sf_spare_area areas[SF_MOMENTS];
};

/* The size of a spare that is taken now. `limit_bytes` may be SF_AUTO. */
uint64_t sf_spare_size(struct sf_device *device, uint64_t limit_bytes);

/* With SF_AUTO, a spare that does not fit is left out with a warning. The struct must not move. */
sf_status sf_spare_open(struct sf_spare *spare, struct sf_device *device, uint64_t limit_bytes);
void sf_spare_close(struct sf_spare *spare);
