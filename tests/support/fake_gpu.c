#include "support/fake_gpu.h"

#include "base/system.h"
#include "base/util.h"
#include "device/device.h"
#include "support/wrap.h"

#include <malloc.h>
#include <string.h>
#include <unistd.h>

/* Its memory never starts on a page, which is how the stand-in NIC tells it from the host's. */
enum { QUEUE_LENGTH = 256, PAGE_BYTES = 4096, SKEW_BYTES = 256 };

struct fake_gpu fake_gpu;

/* The lock also guards the device's memory, so that a torn snapshot is no data race here. */
static struct sf_monitor monitor;
static pthread_t thread;
static struct work {
    void (*run)(void *context, int64_t value);
    void *context;
    int64_t value;
    unsigned delay_us;
} queue[QUEUE_LENGTH];
static uint64_t queued, done, batch_bytes;
static bool running;

static void *run_stream(void *unused)
{
    sf_lock(&monitor);
    while (running || done < queued) {
        if (done == queued) {
            sf_await(&monitor);
            continue;
        }
        struct work work = queue[done % QUEUE_LENGTH];
        sf_unlock(&monitor);
        usleep(work.delay_us);
        sf_lock(&monitor);
        work.run(work.context, work.value);
        done++;
        sf_notify(&monitor);
    }
    sf_unlock(&monitor);
    return unused;
}

void fake_gpu_start(void)
{
    /* A test that failed has left it running, and the next would hang. */
    if (running)
        abort();
    memset(&fake_gpu, 0, sizeof fake_gpu);
    fake_gpu.free_bytes = 8 * SF_GIB;
    sf_monitor_init(&monitor);
    running = true;
    pthread_create(&thread, NULL, run_stream, NULL);
}

void fake_gpu_stop(void)
{
    sf_lock(&monitor);
    running = false;
    sf_notify(&monitor);
    sf_unlock(&monitor);
    pthread_join(thread, NULL);
    sf_monitor_destroy(&monitor);
}

void fake_gpu_queue(void (*run)(void *, int64_t), void *context, int64_t value, unsigned delay_us)
{
    sf_lock(&monitor);
    while (queued - done == QUEUE_LENGTH)
        sf_await(&monitor);
    queue[queued++ % QUEUE_LENGTH] = (struct work){run, context, value, delay_us};
    sf_notify(&monitor);
    sf_unlock(&monitor);
}

static void await_position(const uint64_t *position)
{
    sf_lock(&monitor);
    for (uint64_t wanted = *position; done < wanted;)
        sf_await(&monitor);
    sf_unlock(&monitor);
}

void fake_gpu_synchronize(void)
{
    await_position(&queued);
}

static sf_status maybe_fail(const struct sf_device *device)
{
    bool now = fake_gpu.fail_countdown > 0 && atomic_fetch_sub(&fake_gpu.fail_countdown, 1) == 1;
    return now ? sf_fail(SF_DEVICE, "GPU %d fell off the bus", device->ordinal) : SF_OK;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter): the table sets the types */

static uint64_t free_bytes(struct sf_device *device)
{
    return fake_gpu.free_bytes - fake_gpu.allocated_bytes;
}

static sf_status allocate(struct sf_device *device, size_t size, uint8_t **memory)
{
    SF_TRY(maybe_fail(device));
    if (size > free_bytes(device))
        return sf_fail(SF_NO_MEMORY, "GPU %d is out of memory", device->ordinal);
    void *start;
    if (posix_memalign(&start, PAGE_BYTES, SKEW_BYTES + size) != 0)
        return sf_fail_memory();
    /* Not zeros, which padding could then pass for. */
    *memory = memset((uint8_t *)start + SKEW_BYTES, 0xa5, size);
    fake_gpu.allocated_bytes += malloc_usable_size(start);
    return SF_OK;
}

static void release(struct sf_device *device, uint8_t *memory)
{
    fake_gpu.deadlocks += fake_gpu.collective_pending;
    fake_gpu.allocated_bytes -= malloc_usable_size(memory - SKEW_BYTES);
    free(memory - SKEW_BYTES);
}

static sf_status allocate_tasks(struct sf_device *device, size_t count,
                                struct sf_kernel_task **tasks)
{
    SF_TRY(maybe_fail(device));
    *tasks = sf_allocate(count, sizeof **tasks);
    return SF_OK;
}

static sf_status pin(struct sf_device *device, uint8_t *memory, size_t size)
{
    if (fake_gpu.refuse_pinning)
        return sf_fail(SF_NO_MEMORY, "cannot pin");
    while (fake_gpu.pinning_held)
        usleep(100);
    fake_gpu.pinned++;
    return SF_OK;
}

static void unpin(struct sf_device *device, uint8_t *memory)
{
    fake_gpu.deadlocks += fake_gpu.collective_pending;
    fake_gpu.pinned--;
}

static sf_status load_kernels(struct sf_device *device)
{
    return maybe_fail(device);
}

static enum sf_stream_state stream_state(struct sf_device *device, void *stream)
{
    sf_lock(&monitor);
    bool idle = done == queued && !fake_gpu.looks_busy;
    sf_unlock(&monitor);
    return idle ? SF_STREAM_IDLE : SF_STREAM_BUSY;
}

static void digest_tasks(void *context, int64_t count)
{
    struct sf_kernel_task *tasks = context;
    for (int64_t i = 0; i < count; i++) {
        tasks[i].digest = sf_digest_of(tasks[i].source, tasks[i].size);
        tasks[i].non_finite = sf_count_non_finite(tasks[i].source, tasks[i].size, tasks[i].mask);
    }
    fake_gpu.digest_tasks += (uint64_t)count;
}

static void copy_tasks(void *context, int64_t count)
{
    const struct sf_kernel_task *tasks = context;
    for (int64_t i = 0; i < count; i++)
        if (tasks[i].copy_to)
            memcpy(tasks[i].copy_to, tasks[i].source, tasks[i].size);
}

static sf_status launch(struct sf_device *device, void *stream, enum sf_kernel kernel,
                        struct sf_kernel_task *tasks, size_t count)
{
    SF_TRY(maybe_fail(device));
    void (*run)(void *, int64_t) = kernel == SF_KERNEL_DIGEST ? digest_tasks : copy_tasks;
    if (stream != device->own_stream) {
        fake_gpu_queue(run, tasks, (int64_t)count, 200);
        return SF_OK;
    }
    sf_lock(&monitor);
    run(tasks, (int64_t)count);
    sf_unlock(&monitor);
    return SF_OK;
}

static sf_status record_event(struct sf_device *device, void *stream, void **event)
{
    SF_TRY(maybe_fail(device));
    if (!*event)
        *event = malloc(sizeof queued);
    sf_lock(&monitor);
    *(uint64_t *)*event = queued;
    sf_unlock(&monitor);
    return SF_OK;
}

static sf_status await_event(struct sf_device *device, void *event)
{
    await_position(event);
    return SF_OK;
}

static void release_event(struct sf_device *device, void *event)
{
    free(event);
}

/* A real upload may read its source at any time until it is awaited. So the first is watched. */
static _Thread_local struct {
    const uint8_t *from;
    size_t size;
    struct sf_digest digest;
} upload;

static sf_status copy(struct sf_device *device, enum sf_direction direction, uint8_t *to,
                      const uint8_t *from, size_t size)
{
    SF_TRY(maybe_fail(device));
    do
        usleep((unsigned)fake_gpu.copy_delay_us);
    while (fake_gpu.copies_held);
    if (direction == SF_TO_DEVICE && !upload.from) {
        upload.from = from;
        upload.size = size;
        upload.digest = sf_digest_of(from, size);
    }
    sf_lock(&monitor);
    memcpy(to, from, size);
    to[0] ^= direction == SF_TO_DEVICE && fake_gpu.corrupt_uploads;
    fake_gpu.copied_bytes += size;
    batch_bytes += direction == SF_TO_HOST ? size : 0;
    fake_gpu.largest_batch_bytes = sf_max(fake_gpu.largest_batch_bytes, batch_bytes);
    sf_unlock(&monitor);
    return SF_OK;
}

static sf_status await_copies(struct sf_device *device)
{
    sf_lock(&monitor);
    batch_bytes = 0;
    sf_unlock(&monitor);
    bool held =
        !upload.from || sf_digest_equal(upload.digest, sf_digest_of(upload.from, upload.size));
    upload.from = NULL;
    return held ? maybe_fail(device) : sf_fail(SF_DEVICE, "an upload's source changed under it");
}

static sf_status await_stream(struct sf_device *device, void *stream)
{
    fake_gpu_synchronize();
    return maybe_fail(device);
}

static bool falls_idle(struct sf_device *device, double seconds)
{
    if (seconds > 0)
        fake_gpu_synchronize();
    sf_lock(&monitor);
    bool idle = done == queued && !fake_gpu.collective_pending;
    sf_unlock(&monitor);
    return idle;
}

static sf_status export_memory(struct sf_device *device, uint8_t *memory, size_t size, int *fd)
{
    if (fake_gpu.no_dma_buf)
        return sf_fail(SF_UNSUPPORTED, "no dma-buf");
    *fd = dup(STDERR_FILENO);
    return SF_OK;
}

static sf_status flush_nic_writes(struct sf_device *device)
{
    fake_gpu.flushes++;
    return maybe_fail(device);
}
/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
sf_status __real_sf_device_get(int ordinal, struct sf_device **device);
sf_status __wrap_sf_device_get(int ordinal, struct sf_device **device);

sf_status __wrap_sf_device_get(int ordinal, struct sf_device **device)
{
    static const struct sf_device_ops ops = {
        free_bytes,   allocate,     release,      allocate_tasks, pin,           unpin,
        load_kernels, stream_state, launch,       record_event,   await_event,   release_event,
        copy,         await_copies, await_stream, falls_idle,     export_memory, flush_nic_writes};
    static struct sf_device devices[] = {{.ops = &ops, .own_stream = &monitor},
                                         {.ops = &ops, .ordinal = 1, .own_stream = &monitor}};
    if (!running)
        return __real_sf_device_get(ordinal, device);
    *device = &devices[ordinal];
    return SF_OK;
}
/* NOLINTEND(bugprone-reserved-identifier) */

WRAP(int, sf_device_in_use, void)
{
    return running && fake_gpu.in_use ? 0 : __real_sf_device_in_use();
}
