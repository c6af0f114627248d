/* The seam between stillframe and an accelerator. Every operation may be called from any thread. */
#pragma once

#include "base/error.h"
#include "device/kernel_task.h"

struct sf_device {
    const struct sf_device_ops *ops;
    int ordinal;
    void *own_stream;               /* not ordered against the user's */
    char name[64], pci_address[16]; /* empty if unknown */
    int driver_version;             /* such as 13000 */
};

enum sf_stream_state {
    SF_STREAM_IDLE,
    SF_STREAM_BUSY,
    SF_STREAM_RECORDING /* into a graph: work queued now would not run now */
};

enum sf_kernel {
    SF_KERNEL_DIGEST, /* sets each task's digest and non_finite */
    SF_KERNEL_COPY    /* copies each task's source to its copy_to */
};

enum sf_direction { SF_TO_HOST, SF_TO_DEVICE };

/*
 * release() and unpin() wait for all the device's work, and hold up the process's other calls
 * meanwhile. Behind a collective that can be a deadlock, so only region.c calls them.
 */
struct sf_device_ops {
    /* Memory on the device. */
    uint64_t (*free_bytes)(struct sf_device *device);
    sf_status (*allocate)(struct sf_device *device, size_t size, uint8_t **memory);
    void (*release)(struct sf_device *device, uint8_t *memory);

    /* Host memory that kernels can read and write. It is never freed: task_list.c reuses it. */
    sf_status (*allocate_tasks)(struct sf_device *device, size_t count,
                                struct sf_kernel_task **tasks);

    /* Lets every device copy to and from this host memory at full speed. */
    sf_status (*pin)(struct sf_device *device, uint8_t *memory, size_t size);
    void (*unpin)(struct sf_device *device, uint8_t *memory);

    /* The first call may wait for all the device's work. If none was made, launch() makes it. */
    sf_status (*load_kernels)(struct sf_device *device);

    /* Work on one of the user's streams. `tasks` stay in use until a later event. */
    enum sf_stream_state (*stream_state)(struct sf_device *device, void *stream);
    sf_status (*launch)(struct sf_device *device, void *stream, enum sf_kernel kernel,
                        struct sf_kernel_task *tasks, size_t count);

    /*
     * An event is reached when the work queued before it is done. record_event() makes one if it is
     * NULL.
     */
    sf_status (*record_event)(struct sf_device *device, void *stream, void **event);
    sf_status (*await_event)(struct sf_device *device, void *event);
    void (*release_event)(struct sf_device *device, void *event);

    /*
     * Queues a copy on own_stream. Fails with SF_INVALID, and harms nothing, if
     * the device memory is no longer mapped.
     */
    sf_status (*copy)(struct sf_device *device, enum sf_direction direction, uint8_t *to,
                      const uint8_t *from, size_t size);
    /* Waits for all work on own_stream. */
    sf_status (*await_copies)(struct sf_device *device);

    sf_status (*await_stream)(struct sf_device *device, void *stream);
    /*
     * Whether the work that is queued on all streams ends within `seconds`. It holds up no other
     * call. It would invalidate a graph that is being captured, so background threads avoid it.
     */
    bool (*falls_idle)(struct sf_device *device, double seconds);

    /* Makes a dma-buf of whole pages from allocate(), for a NIC. The caller closes `fd`. */
    sf_status (*export_memory)(struct sf_device *device, uint8_t *memory, size_t size, int *fd);
    /* After this, kernels see all that a NIC has finished writing to the device. */
    sf_status (*flush_nic_writes)(struct sf_device *device);
};

/* Opens a device on first use. It stays open for the life of the process. */
sf_status sf_device_get(int ordinal, struct sf_device **device);

/* The ordinal of the one GPU that this process has come to use, or SF_HOST if none or several. */
int sf_device_in_use(void);

static inline sf_status sf_check_not_recording(struct sf_device *device, void *stream)
{
    if (device->ops->stream_state(device, stream) != SF_STREAM_RECORDING)
        return SF_OK;
    return sf_fail(SF_INVALID, "a CUDA graph is being captured. Take snapshots between replays");
}

/* These two work on own_stream, and wait. */
static inline sf_status sf_device_run(struct sf_device *device, enum sf_kernel kernel,
                                      struct sf_kernel_task *tasks, size_t count)
{
    SF_TRY(device->ops->launch(device, device->own_stream, kernel, tasks, count));
    return device->ops->await_copies(device);
}

static inline sf_status sf_device_copy(struct sf_device *device, enum sf_direction direction,
                                       uint8_t *to, const uint8_t *from, size_t size)
{
    SF_TRY(device->ops->copy(device, direction, to, from, size));
    return device->ops->await_copies(device);
}

static inline void *sf_stream_of(const struct sf_streams *streams, int ordinal)
{
    return streams && (size_t)ordinal < streams->count ? streams->handles[ordinal] : NULL;
}
