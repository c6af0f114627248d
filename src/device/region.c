#include "device/region.h"

#include "base/log.h"
#include "base/memory.h"

#include <pthread.h>

/* One for all regions, which are zeroed and copied as plain values. */
static pthread_mutex_t attaching = PTHREAD_MUTEX_INITIALIZER;

static void in_child(void)
{
    attaching = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(NULL, NULL, in_child);
}

static void pin(struct sf_region *region, struct sf_device *device)
{
    if (!device)
        return;
    if (device->ops->pin(device, region->data, region->size) == SF_OK)
        region->device = device;
    else
        sf_warn_once("copying through unpinned memory, which is slower; see `ulimit -l`: %s",
                     sf_error_message());
}

sf_status sf_region_open_host(struct sf_region *region, size_t size, struct sf_device *device)
{
    *region = (struct sf_region){.size = sf_align_up(size, SF_HUGE_PAGE_BYTES)};
    SF_TRY(sf_memory_map(region->size, &region->data));
    pin(region, device);
    return SF_OK;
}

sf_status sf_region_open_file(struct sf_region *region, size_t size, int fd, uint64_t offset,
                              struct sf_device *device)
{
    *region = (struct sf_region){.size = size};
    SF_TRY(sf_memory_map_file(size, fd, offset, &region->data));
    pin(region, device);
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

sf_status sf_region_attach(struct sf_region *region, struct sf_attachment wanted,
                           sf_attachment_maker make, struct sf_attachment **attachment)
{
    sf_status status = SF_OK;
    pthread_mutex_lock(&attaching);
    struct sf_attachment *found = region->attachments;
    while (found && (found->owner != wanted.owner || found->data != wanted.data))
        found = found->next;
    if (!found) {
        wanted.next = region->attachments;
        status = make(region, wanted, &found);
        if (status == SF_OK)
            region->attachments = found;
    }
    pthread_mutex_unlock(&attaching);
    *attachment = found;
    return status;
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
