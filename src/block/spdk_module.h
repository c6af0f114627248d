/*
 * The seam to SPDK. It is a loadable module, so that a machine without SPDK runs all the rest.
 * Every operation may be called from any thread.
 */
#pragma once

#include "base/error.h"

enum {
    SF_SPDK_MODULE_VERSION = 1,
    SF_SPDK_MAX_REQUESTS = 64, /* in flight on one drive */
    SF_SPDK_MAX_TRANSFER_BYTES = 256 << 10,
    SF_SPDK_BOUNCE_BUFFERS = 8,
};

struct sf_spdk_drive {
    uint64_t size_bytes;
    uint8_t *bounce; /* that many buffers of the largest transfer, which the drive can reach */
};

struct sf_spdk_task {
    void (*run)(struct sf_spdk_task *task);
    struct sf_spdk_task *next;
};

enum sf_spdk_action { SF_SPDK_READ, SF_SPDK_WRITE, SF_SPDK_FLUSH, SF_SPDK_TRIM };

struct sf_spdk_request {
    struct sf_spdk_task task; /* the module's */
    struct sf_spdk_drive *drive;
    enum sf_spdk_action action;
    uint8_t *data;
    uint64_t offset, size;
    /* On the drive's thread. `error` is 0 or an errno; `detail` is an NVMe status, or NULL. */
    void (*done)(struct sf_spdk_request *request, int error, const char *detail);
};

struct sf_spdk_ops {
    /* `address` is an absolute path that the caller holds, or a PCI address spelled in full. */
    void (*open)(const char *address, struct sf_spdk_drive **drive, struct sf_error *error);
    void (*submit)(struct sf_spdk_request *request);
    /* All requests must be done first. */
    void (*close)(struct sf_spdk_drive *drive);

    /* Registers memory, once a drive has been opened. Returns 0 or an errno. */
    int (*register_memory)(uint8_t *data, size_t size);
    /*
     * Returns 0 if the open controllers really reach what was registered, or else an errno. The
     * answer can change whenever a controller is opened.
     */
    int (*check_mapping)(const uint8_t *data);
    void (*withdraw)(uint8_t *data, size_t size);
};

/* The module's one symbol. NULL if it is of another version. */
typedef void (*sf_spdk_warner)(const char *format, ...) SF_PRINTF(1);
SF_API const struct sf_spdk_ops *sf_spdk_module(int version, sf_spdk_warner warn);
