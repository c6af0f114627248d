/* The spare: GPU memory that holds blocks which must be safe sooner than they can be drained. */
#ifndef SF_SNAPSHOT_SPARE_H
#define SF_SNAPSHOT_SPARE_H

#include "device/region.h"

/* A snapshot fills each area at most once. */
enum sf_moment { SF_AT_CALL, SF_AT_FENCE, SF_MOMENTS };

struct sf_spare_area {
    struct sf_region region;
    void *filled;              /* a mark */
    struct sf_digest *digests; /* of each MiB, when a NIC reads it */
};

struct sf_spare {
    struct sf_device *device;
    uint64_t limit_bytes; /* or SF_AUTO */
    bool stay_small;      /* for this snapshot, if the limit is SF_AUTO */
    struct sf_spare_area areas[SF_MOMENTS];
};

/* Grows an area toward `wanted_bytes`, unless that would give it less than `useful_bytes`. */
void sf_spare_reserve(struct sf_spare *spare, enum sf_moment moment, uint64_t wanted_bytes,
                      uint64_t useful_bytes);

/* After a drain: gives back large areas that the user did not budget for. */
void sf_spare_trim(struct sf_spare *spare);

/* What it may hold, as of now. */
uint64_t sf_spare_limit(const struct sf_spare *spare);

uint64_t sf_spare_bytes(const struct sf_spare *spare);
void sf_spare_free(struct sf_spare *spare);

#endif
