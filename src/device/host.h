/* The host's side of a transfer: memory that a GPU, if one is involved, reaches at full speed. */
#ifndef SF_DEVICE_HOST_H
#define SF_DEVICE_HOST_H

#include "device/device.h"

struct sf_host_buffer {
    uint8_t *data;
    size_t size;
    struct sf_device *pinned_by; /* or NULL */
};

/* `device` may be NULL. If it cannot pin the memory, this warns and copies are slower. */
sf_status sf_host_buffer_open(struct sf_host_buffer *buffer, size_t size, struct sf_device *device);
void sf_host_buffer_close(struct sf_host_buffer *buffer);

#endif
