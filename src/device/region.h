/* Memory for bulk data, on the host or a GPU. A NIC registers it on first use, and only once. */
#ifndef SF_DEVICE_REGION_H
#define SF_DEVICE_REGION_H

#include "device/device.h"

/* What a link keeps for as long as the memory lasts. */
struct sf_attachment {
    void (*release)(struct sf_attachment *attachment);
    struct sf_attachment *next;
};

struct sf_region {
    uint8_t *data;
    size_t size;
    struct sf_device *device; /* that holds it or has pinned it; or NULL */
    bool on_device;
    struct sf_attachment *attachments;
};

/* `device` may be NULL. If it cannot pin the memory, this warns and copies are slower. */
sf_status sf_region_open_host(struct sf_region *region, size_t size, struct sf_device *device);
sf_status sf_region_open_device(struct sf_region *region, size_t size, struct sf_device *device);

/* After this no NIC can reach it. */
void sf_region_detach(struct sf_region *region);

/* A zeroed region may be closed. */
void sf_region_close(struct sf_region *region);

#endif
