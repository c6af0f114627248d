#include "device/region.h"

#include "base/log.h"
#include "base/memory.h"

sf_status sf_region_open_host(struct sf_region *region, size_t size, struct sf_device *device)
{
    *region = (struct sf_region){.size = sf_align_up(size, SF_HUGE_PAGE_BYTES)};
    SF_TRY(sf_memory_map(region->size, &region->data));
    if (!device)
        return SF_OK;
    if (device->ops->pin(device, region->data, region->size) == SF_OK)
        region->device = device;
    else
        sf_warn_once("copying through unpinned memory, which is slower; see `ulimit -l`: %s",
                     sf_error_message());
    return SF_OK;
}

sf_status sf_region_open_device(struct sf_region *region, size_t size, struct sf_device *device)
{
    uint8_t *data;
    *region = (struct sf_region){0};
    SF_TRY(device->ops->allocate(device, size, &data));
    *region = (struct sf_region){.data = data, .size = size, .device = device, .on_device = true};
    return SF_OK;
}

void sf_region_detach(struct sf_region *region)
{
    while (region->attachments) {
        struct sf_attachment *attachment = region->attachments;
        region->attachments = attachment->next;
        attachment->release(attachment);
    }
}

void sf_region_close(struct sf_region *region)
{
    sf_region_detach(region);
    if (region->on_device) {
        region->device->ops->release(region->device, region->data);
    } else if (region->data) {
        if (region->device)
            region->device->ops->unpin(region->device, region->data);
        sf_memory_unmap(region->data, region->size);
    }
    *region = (struct sf_region){0};
}
