#include "device/host.h"

#include "base/log.h"
#include "base/memory.h"

sf_status sf_host_buffer_open(struct sf_host_buffer *buffer, size_t size, struct sf_device *device)
{
    *buffer = (struct sf_host_buffer){.size = sf_align_up(size, SF_HUGE_PAGE_BYTES)};
    SF_TRY(sf_memory_map(buffer->size, &buffer->data));
    if (!device)
        return SF_OK;
    if (device->ops->pin(device, buffer->data, buffer->size) == SF_OK)
        buffer->pinned_by = device;
    else
        sf_warn_once("copying through unpinned memory, which is slower; see `ulimit -l`: %s",
                     sf_error_message());
    return SF_OK;
}

void sf_host_buffer_close(struct sf_host_buffer *buffer)
{
    if (buffer->pinned_by)
        buffer->pinned_by->ops->unpin(buffer->pinned_by, buffer->data);
    if (buffer->data)
        sf_memory_unmap(buffer->data, buffer->size);
    *buffer = (struct sf_host_buffer){0};
}
