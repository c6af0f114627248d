/* Memory for bulk data, on the host or a GPU. A NIC or SPDK registers it once, on first use. */
#pragma once

#include "device/device.h"

#include <stdatomic.h>

/* What a link or a driver keeps for as long as the memory lasts. */
struct sf_attachment {
    const void *owner;
    uint8_t *data; /* where the piece that it covers starts */
    void (*release)(struct sf_attachment *attachment);
    struct sf_attachment *next;
};

struct sf_region {
    uint8_t *data;
    size_t size;
    struct sf_device *device; /* that holds it or has pinned it; or NULL */
    bool on_device, in_file;
    struct sf_attachment *attachments;
    /* A call that hangs may yet use these addresses, so nothing else ever gets them. */
    atomic_bool abandoned;
};

/* `device` may be NULL. If it cannot pin the memory, this warns and copies are slower. */
sf_status sf_region_open_host(struct sf_region *region, size_t size, struct sf_device *device);
/* Host memory too: whole huge pages of a memfd. */
sf_status sf_region_open_file(struct sf_region *region, size_t size, int fd, uint64_t offset,
                              struct sf_device *device);
sf_status sf_region_open_device(struct sf_region *region, size_t size, struct sf_device *device);

/* Returns a new attachment that starts as a copy of `wanted`. */
typedef sf_status (*sf_attachment_maker)(const struct sf_region *region,
                                         struct sf_attachment wanted, struct sf_attachment **made);

/*
 * Finds the attachment with the owner and the data of `wanted`, or adds the one that `make` makes.
 * Of several threads that ask at once, only one makes it.
 */
sf_status sf_region_attach(struct sf_region *region, struct sf_attachment wanted,
                           sf_attachment_maker make, struct sf_attachment **attachment);

/* Needs all I/O on it to be done. After this no NIC or drive can reach it. */
void sf_region_detach(struct sf_region *region);

/*
 * A zeroed region may be closed. Memory that a busy GPU holds or has pinned is not freed but
 * retired, until it is opened again or reclaimed. Close such a region only while the program waits
 * for stillframe, so that it launches no collective meanwhile.
 */
void sf_region_close(struct sf_region *region);

/* Long enough for a training step's queued work to end, which a pending collective may never do. */
#define SF_RECLAIM_SECONDS 1.0

/* Frees the retired memory of each GPU that falls idle in time. Returns the bytes that are left. */
uint64_t sf_regions_reclaim(double seconds);
