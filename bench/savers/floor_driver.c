/*
 * The floor: the least that a checked snapshot can cost training. It queues the digest kernel, and
 * a thread then copies the same bytes to pinned memory at the drain's pace. Nothing is compared or
 * written. It is in C so that the thread never holds Python's lock.
 */
#include "base/system.h"
#include "base/util.h"
#include "device/region.h"
#include "device/task_list.h"
#include "store/manifest.h"

#define SLOT_BYTES (32 * SF_MIB)

struct span {
    const uint8_t *data;
    size_t size;
};

SF_API const char *floor_open(int ordinal, const struct span *tensors, size_t count);
SF_API const char *floor_save(void *stream);
SF_API const char *floor_fence(void);

static struct {
    struct sf_device *device;
    const struct span *tensors;
    size_t tensor_count, task_count;
    struct sf_task_list list;
    struct sf_region *slots;
    void *digested;
    pthread_t thread;
    bool copying;
    struct sf_error error;
} self;

static const char *message_of(sf_status status)
{
    return status == SF_OK ? NULL : sf_error_message();
}

static sf_status prepare(int ordinal)
{
    SF_TRY(sf_device_get(ordinal, &self.device));
    size_t bytes = 0, chunks = 0;
    for (size_t i = 0; i < self.tensor_count; i++) {
        bytes += self.tensors[i].size;
        chunks += sf_divide_up(self.tensors[i].size, SF_CHUNK_BYTES);
    }
    SF_TRY(sf_task_list_reserve(&self.list, self.device, chunks));
    for (const struct span *it = self.tensors; it < self.tensors + self.tensor_count; it++)
        for (size_t at = 0; at < it->size; at += SF_CHUNK_BYTES)
            self.list.tasks[self.task_count++] = (struct sf_kernel_task){
                .source = it->data + at, .size = (uint32_t)sf_min(it->size - at, SF_CHUNK_BYTES)};
    size_t slots = sf_divide_up(bytes, SLOT_BYTES);
    self.slots = sf_allocate(slots, sizeof *self.slots);
    SF_CHECK_MEMORY(self.slots);
    for (size_t i = 0; i < slots; i++)
        SF_TRY(sf_region_open_host(&self.slots[i], SLOT_BYTES, self.device));
    return self.device->ops->load_kernels(self.device);
}

static sf_status copy_all(void)
{
    struct sf_device *device = self.device;
    SF_TRY(device->ops->await_event(device, self.digested));
    size_t copied = 0;
    for (const struct span *it = self.tensors; it < self.tensors + self.tensor_count; it++) {
        for (size_t at = 0, size; at < it->size; at += size) {
            size = sf_min(it->size - at, SLOT_BYTES - copied % SLOT_BYTES);
            uint8_t *to = self.slots[copied / SLOT_BYTES].data + copied % SLOT_BYTES;
            SF_TRY(device->ops->copy(device, SF_TO_HOST, to, it->data + at, size));
            copied += size;
            if (copied % SLOT_BYTES == 0)
                SF_TRY(device->ops->await_copies(device));
        }
    }
    return device->ops->await_copies(device);
}

static void *drain(void *context)
{
    sf_error_keep(&self.error, copy_all());
    return context;
}

static sf_status start(void *stream)
{
    struct sf_device *device = self.device;
    SF_TRY(device->ops->launch(device, stream, SF_KERNEL_DIGEST, self.list.tasks, self.task_count));
    SF_TRY(device->ops->record_event(device, stream, &self.digested));
    SF_TRY(sf_thread_start(&self.thread, "floor", drain, NULL));
    self.copying = true;
    return SF_OK;
}

/* Each of these returns NULL, or why it failed. `tensors` must last as long as the process. */
const char *floor_open(int ordinal, const struct span *tensors, size_t count)
{
    self.tensors = tensors;
    self.tensor_count = count;
    return message_of(prepare(ordinal));
}

const char *floor_save(void *stream)
{
    return message_of(start(stream));
}

const char *floor_fence(void)
{
    if (self.copying)
        pthread_join(self.thread, NULL);
    self.copying = false;
    return message_of(sf_error_raise(&self.error));
}
