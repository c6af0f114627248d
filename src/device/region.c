/* Opens and closes regions, and retires those that a busy GPU still holds. */
#include "device/region.h"

#include "base/log.h"
#include "base/memory.h"

#include <pthread.h>
#include <sys/mman.h>

/* One lock serves all regions, since they are zeroed and copied as plain values. */
static pthread_mutex_t attaching = PTHREAD_MUTEX_INITIALIZER;

static struct retired {
    struct sf_region region;
    struct retired *next;
} * retired;
static pthread_mutex_t retiring = PTHREAD_MUTEX_INITIALIZER;

static void in_child(void)
{
    retired = NULL;
    retiring = attaching = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(NULL, NULL, in_child);
}

/* Reuse bounds what is retired, however long a GPU stays busy. */
static bool revive(struct sf_region *region, size_t size, struct sf_device *device, bool on_device)
{
    pthread_mutex_lock(&retiring);
    struct retired **link = &retired;
    while (*link && ((*link)->region.size != size || (*link)->region.device != device ||
                     (*link)->region.on_device != on_device || (*link)->region.in_file ||
                     (*link)->region.abandoned))
        link = &(*link)->next;
    struct retired *found = *link;
    if (found) {
        *link = found->next;
        *region = found->region;
    }
    pthread_mutex_unlock(&retiring);
    bool revived = found;
    free(found);
    return revived;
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
    if (device && revive(region, region->size, device, false))
        return SF_OK;
    SF_TRY(sf_memory_map(region->size, &region->data));
    pin(region, device);
    return SF_OK;
}

sf_status sf_region_open_file(struct sf_region *region, size_t size, int fd, uint64_t offset,
                              struct sf_device *device)
{
    *region = (struct sf_region){.size = size, .in_file = true};
    SF_TRY(sf_memory_map_file(size, fd, offset, &region->data));
    pin(region, device);
    return SF_OK;
}

sf_status sf_region_open_device(struct sf_region *region, size_t size, struct sf_device *device)
{
    uint8_t *data;
    *region = (struct sf_region){0};
    if (revive(region, size, device, true))
        return SF_OK;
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

/* Blank pages take the place of the region's, and cost nothing until they are touched. */
static void give_back_pages(const struct sf_region *region)
{
    (void)mmap(region->data, region->size, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

void sf_region_detach(struct sf_region *region)
{
    while (region->attachments) {
        struct sf_attachment *attachment = region->attachments;
        region->attachments = attachment->next;
        attachment->release(attachment);
    }
}

static void free_region(const struct sf_region *region)
{
    if (region->device && region->on_device) {
        region->device->ops->release(region->device, region->data);
    } else if (region->data) {
        if (region->device)
            region->device->ops->unpin(region->device, region->data);
        if (region->abandoned)
            give_back_pages(region);
        else
            sf_memory_unmap(region->data, region->size);
    }
}

static bool retire(const struct sf_region *region)
{
    struct retired *entry = malloc(sizeof *entry);
    if (!entry)
        return false;
    pthread_mutex_lock(&retiring);
    *entry = (struct retired){*region, retired};
    retired = entry;
    pthread_mutex_unlock(&retiring);
    return true;
}

void sf_region_close(struct sf_region *region)
{
    struct sf_device *device = region->device;
    sf_region_detach(region);
    if (!device || device->ops->falls_idle(device, 0) || !retire(region))
        free_region(region);
    *region = (struct sf_region){0};
}

uint64_t sf_regions_reclaim(double seconds)
{
    bool asked[SF_MAX_DEVICES] = {0}, idle[SF_MAX_DEVICES] = {0};
    uint64_t left_bytes = 0;
    pthread_mutex_lock(&retiring);
    for (struct retired **link = &retired, *entry; (entry = *link);) {
        struct sf_device *device = entry->region.device;
        if (!asked[device->ordinal])
            idle[device->ordinal] = device->ops->falls_idle(device, seconds);
        asked[device->ordinal] = true;
        if (idle[device->ordinal]) {
            *link = entry->next;
            free_region(&entry->region);
            free(entry);
        } else {
            left_bytes += entry->region.size;
            link = &entry->next;
        }
    }
    pthread_mutex_unlock(&retiring);
    return left_bytes;
}
