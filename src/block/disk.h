/* The seam under a raw volume: a whole drive, as numbered bytes. */
#pragma once

#include "block/io.h"

struct sf_disk {
    const struct sf_disk_ops *ops;
    char *name; /* the same however it was spelled, and right after a chdir() */
    uint64_t size_bytes;
    uint64_t
        hardware; /* the same for all that would fail with it, such as one drive's partitions */
};

/* All may be called from several threads at once. */
struct sf_disk_ops {
    /* Queues a read or a write of host memory; may wait for room. A media error is SF_DAMAGED. */
    void (*submit)(struct sf_disk *disk, struct sf_io *io);
    /* After SF_OK, every write that was done before the call survives a power cut. */
    sf_status (*flush)(struct sf_disk *disk);
    /* Says that the bytes are no longer needed. A drive that cannot use that is no failure. */
    sf_status (*trim)(struct sf_disk *disk, uint64_t offset, uint64_t size);
    /* How I/O is done, as a static string. */
    const char *(*describe)(struct sf_disk *disk);
    /* All I/O must be done first. */
    void (*close)(struct sf_disk *disk);
};

#define SF_SPDK_SCHEME "spdk://"

/*
 * Each has the drive to itself until it is closed, and fails with SF_EXISTS if that is in use, and
 * with SF_NOT_FOUND if it is not there.
 */

/* A block device, or a file that stands for one, through the kernel. */
sf_status sf_disk_open_kernel(const char *path, struct sf_disk **disk);

/* What follows the scheme: a controller's PCI address, or an absolute path for an aio bdev. */
sf_status sf_disk_open_spdk(const char *address, struct sf_disk **disk);
