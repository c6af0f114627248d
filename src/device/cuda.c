/* The device operations on CUDA's driver API. */
#include "base/log.h"
#include "base/system.h"
#include "base/util.h"
#include "device/cuda_driver.h"
#include "device/device.h"

#include <pthread.h>
#include <stdatomic.h>

#define POLL_SECONDS 0.0001
#define LOAD_PATIENCE_SECONDS 5.0

struct cuda_device {
    struct sf_device base;
    void *context;
    void *kernels[2];
    int handle;
    atomic_bool compiled;
};

static struct sf_cuda_driver driver;
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

static struct cuda_device *cuda(struct sf_device *device)
{
    return (struct cuda_device *)device;
}

static sf_status check(const struct sf_device *device, const char *call, int result)
{
    if (result == 0)
        return SF_OK;
    const char *cause = NULL;
    driver.cuGetErrorString(result, &cause);
    sf_status status = result == CUDA_OUT_OF_MEMORY   ? SF_NO_MEMORY
                       : result == CUDA_INVALID_VALUE ? SF_INVALID
                                                      : SF_DEVICE;
    return sf_fail(status,
                   "%s failed on GPU %d: %s (CUDA error %d). Check nvidia-smi, and the job's log "
                   "for an earlier CUDA error",
                   call, device->ordinal, cause ? cause : "unknown error", result);
}

/*
 * Each call runs in the device's context and leaves the thread as it found it. Without the relaxed
 * mode, a background call would invalidate a CUDA graph that another thread is recording.
 */
static _Thread_local int capture_mode;

static void enter(struct sf_device *device)
{
    driver.cuCtxPushCurrent(cuda(device)->context);
    capture_mode = CUDA_CAPTURE_MODE_RELAXED;
    driver.cuThreadExchangeStreamCaptureMode(&capture_mode);
}

static int leave(int result)
{
    void *context;
    driver.cuThreadExchangeStreamCaptureMode(&capture_mode);
    driver.cuCtxPopCurrent(&context);
    return result;
}

#define RAW_CALL(device, function, ...) (enter(device), leave(driver.function(__VA_ARGS__)))
#define CALL(device, function, ...)                                                                \
    check(device, #function, RAW_CALL(device, function, __VA_ARGS__))

static uint64_t free_bytes(struct sf_device *device)
{
    size_t available = 0, total = 0;
    return RAW_CALL(device, cuMemGetInfo, &available, &total) == 0 ? available : 0;
}

static sf_status allocate(struct sf_device *device, size_t size, uint8_t **memory)
{
    return CALL(device, cuMemAlloc, memory, size);
}

static void release(struct sf_device *device, uint8_t *memory)
{
    RAW_CALL(device, cuMemFree, memory);
}

static sf_status allocate_tasks(struct sf_device *device, size_t count,
                                struct sf_kernel_task **tasks)
{
    void *memory = NULL;
    SF_TRY(CALL(device, cuMemHostAlloc, &memory, count * sizeof **tasks,
                CUDA_HOST_PORTABLE | CUDA_HOST_DEVICE_MAPPED));
    *tasks = memory;
    return SF_OK;
}

static sf_status pin(struct sf_device *device, uint8_t *memory, size_t size)
{
    return CALL(device, cuMemHostRegister, memory, size, CUDA_HOST_PORTABLE);
}

static void unpin(struct sf_device *device, uint8_t *memory)
{
    RAW_CALL(device, cuMemHostUnregister, memory);
}

static enum sf_stream_state stream_state(struct sf_device *device, void *stream)
{
    /* Querying a stream that is recording would invalidate its graph. */
    int recording = 0;
    int result = RAW_CALL(device, cuStreamIsCapturing, stream, &recording);
    /*
     * Any use of the default stream would do the same, while a stream that waits for it is
     * recording.
     */
    if (result == CUDA_CAPTURE_IMPLICIT || (result == 0 && recording))
        return SF_STREAM_RECORDING;
    return RAW_CALL(device, cuStreamQuery, stream) == CUDA_NOT_READY ? SF_STREAM_BUSY
                                                                     : SF_STREAM_IDLE;
}

/* A context that has failed runs nothing, and so counts as idle. */
static bool falls_idle(struct sf_device *device, double seconds)
{
    if (!driver.cuCtxRecordEvent) {
        sf_warn_once(
            "this NVIDIA driver cannot tell whether a GPU is idle, so restoring and closing "
            "wait for all its work, collectives included. Install one for CUDA 12.5 or later");
        enter(device);
        leave(driver.cuCtxSynchronize());
        return true;
    }
    void *event;
    if (RAW_CALL(device, cuEventCreate, &event, CUDA_EVENT_DISABLE_TIMING) != 0)
        return true;
    double deadline = sf_now_seconds() + seconds;
    int result = RAW_CALL(device, cuCtxRecordEvent, cuda(device)->context, event);
    if (result == 0)
        while ((result = RAW_CALL(device, cuEventQuery, event)) == CUDA_NOT_READY &&
               sf_now_seconds() < deadline)
            sf_sleep(POLL_SECONDS);
    RAW_CALL(device, cuEventDestroy, event);
    return result != CUDA_NOT_READY && result != CUDA_CAPTURE_UNSUPPORTED;
}

static sf_status load_kernels(struct sf_device *device)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static const char *const names[] = {
        [SF_KERNEL_DIGEST] = "sf_digest_tasks", [SF_KERNEL_COPY] = "sf_copy_tasks"};
    struct cuda_device *self = cuda(device);
    void *module = NULL;
    pthread_mutex_lock(&lock);
    /* Loading waits for all queued work too, but holds up the process's other CUDA calls. */
    if (!self->compiled && !falls_idle(device, LOAD_PATIENCE_SECONDS))
        sf_warn(
            "waiting for GPU %d to finish its work, so that the driver can load stillframe's "
            "kernels. If a collective is pending, make the first Checkpointer or save before it",
            device->ordinal);
    sf_status status =
        self->compiled ? SF_OK : CALL(device, cuModuleLoadData, &module, sf_kernels_ptx);
    for (size_t i = 0; status == SF_OK && module && i < SF_COUNT(names); i++)
        status = CALL(device, cuModuleGetFunction, &self->kernels[i], module, names[i]);
    self->compiled = status == SF_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

static sf_status launch(struct sf_device *device, void *stream, enum sf_kernel kernel,
                        struct sf_kernel_task *tasks, size_t count)
{
    if (count == 0)
        return SF_OK;
    if (!cuda(device)->compiled)
        SF_TRY(load_kernels(device));
    bool digest = kernel == SF_KERNEL_DIGEST;
    unsigned blocks = (unsigned)(digest ? sf_divide_up(count, SF_DIGEST_THREADS / 32) : count);
    unsigned threads = digest ? SF_DIGEST_THREADS : SF_COPY_THREADS;
    uint32_t task_count = (uint32_t)count;
    void *arguments[] = {&tasks, &task_count};
    return CALL(device, cuLaunchKernel, cuda(device)->kernels[kernel], blocks, 1, 1, threads, 1, 1,
                0, stream, arguments, NULL);
}

static sf_status record_event(struct sf_device *device, void *stream, void **event)
{
    if (!*event)
        SF_TRY(CALL(device, cuEventCreate, event,
                    CUDA_EVENT_BLOCKING_SYNC | CUDA_EVENT_DISABLE_TIMING));
    return CALL(device, cuEventRecord, *event, stream);
}

static sf_status await_event(struct sf_device *device, void *event)
{
    return CALL(device, cuEventSynchronize, event);
}

static void release_event(struct sf_device *device, void *event)
{
    RAW_CALL(device, cuEventDestroy, event);
}

static sf_status copy(struct sf_device *device, enum sf_direction direction, uint8_t *to,
                      const uint8_t *from, size_t size)
{
    void *stream = device->own_stream;
    return direction == SF_TO_HOST ? CALL(device, cuMemcpyDtoHAsync, to, from, size, stream)
                                   : CALL(device, cuMemcpyHtoDAsync, to, from, size, stream);
}

static sf_status await_stream(struct sf_device *device, void *stream)
{
    return CALL(device, cuStreamSynchronize, stream);
}

static sf_status await_copies(struct sf_device *device)
{
    return await_stream(device, device->own_stream);
}

static int attribute(struct sf_device *device, int which)
{
    int value = 0;
    return driver.cuDeviceGetAttribute(&value, which, cuda(device)->handle) == 0 ? value : 0;
}

static sf_status export_memory(struct sf_device *device, uint8_t *memory, size_t size, int *fd)
{
    if (!attribute(device, CUDA_ATTRIBUTE_DMA_BUF))
        return sf_fail(SF_UNSUPPORTED, "the driver of GPU %d has no dma-buf", device->ordinal);
    return CALL(device, cuMemGetHandleForAddressRange, fd, memory, size, CUDA_HANDLE_DMA_BUF, 0);
}

static sf_status flush_nic_writes(struct sf_device *device)
{
    /* With no flush to call, the launch of the next kernel is what orders the writes. */
    if (attribute(device, CUDA_ATTRIBUTE_WRITES_ORDERING) >= CUDA_ORDERED_FOR_OWNER ||
        !(attribute(device, CUDA_ATTRIBUTE_FLUSH_OPTIONS) & CUDA_FLUSH_FROM_HOST))
        return SF_OK;
    return CALL(device, cuFlushGPUDirectRDMAWrites, CUDA_FLUSH_CURRENT_CONTEXT,
                CUDA_ORDERED_FOR_OWNER);
}

static const struct sf_device_ops cuda_ops = {
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .allocate_tasks = allocate_tasks,
    .pin = pin,
    .unpin = unpin,
    .load_kernels = load_kernels,
    .stream_state = stream_state,
    .launch = launch,
    .record_event = record_event,
    .await_event = await_event,
    .release_event = release_event,
    .copy = copy,
    .await_copies = await_copies,
    .await_stream = await_stream,
    .falls_idle = falls_idle,
    .export_memory = export_memory,
    .flush_nic_writes = flush_nic_writes,
};

/* The caller holds `opening`. */
static sf_status load_driver(void)
{
    static bool loaded;
    if (!loaded)
        SF_TRY(sf_cuda_driver_load(&driver));
    loaded = true;
    return SF_OK;
}

static sf_status open_device(struct cuda_device *self, int ordinal)
{
    struct sf_device *device = &self->base;
    device->ordinal = ordinal;
    SF_TRY(load_driver());

    int handle;
    SF_TRY(check(device, "cuInit", driver.cuInit(0)));
    SF_TRY(check(device, "cuDeviceGet", driver.cuDeviceGet(&handle, ordinal)));
    SF_TRY(check(device, "cuDevicePrimaryCtxRetain",
                 driver.cuDevicePrimaryCtxRetain(&self->context, handle)));
    SF_TRY(CALL(device, cuStreamCreate, &device->own_stream, CUDA_STREAM_NON_BLOCKING));
    self->handle = handle;
    driver.cuDeviceGetName(device->name, sizeof device->name, handle);
    driver.cuDeviceGetPCIBusId(device->pci_address, sizeof device->pci_address, handle);
    driver.cuDriverGetVersion(&device->driver_version);
    device->ops = &cuda_ops;
    return SF_OK;
}

sf_status sf_device_get(int ordinal, struct sf_device **device)
{
    static struct cuda_device devices[SF_MAX_DEVICES];

    pthread_mutex_lock(&opening);
    sf_status status = devices[ordinal].base.ops ? SF_OK : open_device(&devices[ordinal], ordinal);
    pthread_mutex_unlock(&opening);
    if (status == SF_OK)
        *device = &devices[ordinal].base;
    return status;
}

/* It never calls cuInit(), after which a forked child could not use CUDA. */
int sf_device_in_use(void)
{
    pthread_mutex_lock(&opening);
    bool loaded = sf_cuda_driver_is_present() && load_driver() == SF_OK;
    pthread_mutex_unlock(&opening);
    int count, found = SF_HOST;
    if (!loaded || driver.cuDeviceGetCount(&count) != 0)
        return SF_HOST;
    for (int ordinal = 0; ordinal < count && ordinal < SF_MAX_DEVICES; ordinal++) {
        int handle, active;
        unsigned flags;
        if (driver.cuDeviceGet(&handle, ordinal) != 0 ||
            driver.cuDevicePrimaryCtxGetState(handle, &flags, &active) != 0 || !active)
            continue;
        if (found != SF_HOST)
            return SF_HOST;
        found = ordinal;
    }
    return found;
}
