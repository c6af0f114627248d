#include "snapshot/spare.h"

#include "base/log.h"
#include "base/util.h"

#include <unistd.h>

#define LEFT_FOR_TRAINING_BYTES SF_GIB
#define KEPT_BYTES (128 * SF_MIB)
#define GRANULE_BYTES (2 * SF_MIB)

uint64_t sf_spare_bytes(const struct sf_spare *spare)
{
    return spare->areas[SF_AT_CALL].region.size + spare->areas[SF_AT_FENCE].region.size;
}

uint64_t sf_spare_limit(const struct sf_spare *spare)
{
    if (spare->limit_bytes != SF_AUTO)
        return spare->limit_bytes;
    uint64_t unused = spare->device->ops->free_bytes(spare->device) + sf_spare_bytes(spare);
    return (unused - sf_min(unused, LEFT_FOR_TRAINING_BYTES)) / 2;
}

void sf_spare_reserve(struct sf_spare *spare, enum sf_moment moment, uint64_t wanted_bytes,
                      uint64_t useful_bytes)
{
    struct sf_region *area = &spare->areas[moment].region;
    if (spare->stay_small && spare->limit_bytes == SF_AUTO)
        wanted_bytes = sf_min(wanted_bytes, KEPT_BYTES);
    if (area->size >= wanted_bytes || spare->limit_bytes == 0)
        return;
    uint64_t limit = sf_spare_limit(spare);
    /* At a call the other area is empty, and may make way. */
    if (moment == SF_AT_CALL && wanted_bytes + spare->areas[SF_AT_FENCE].region.size > limit &&
        spare->limit_bytes != SF_AUTO)
        sf_region_close(&spare->areas[SF_AT_FENCE].region);
    uint64_t room = limit - sf_min(limit, sf_spare_bytes(spare) - area->size);
    /* A dma-buf takes whole pages of the host's, which on Grace are 64 KiB. */
    uint64_t page = (uint64_t)getpagesize();
    uint64_t size = sf_min(sf_align_up(wanted_bytes, GRANULE_BYTES), room / page * page);
    bool refused = false;
    if (size > area->size && size >= useful_bytes) {
        sf_region_close(area);
        refused = sf_region_open_device(area, size, spare->device) != SF_OK;
    }
    if (refused || (spare->limit_bytes == SF_AUTO && area->size < wanted_bytes))
        sf_warn_once(
            "GPU %d has too little free memory to set %s aside, so training waits while it "
            "is copied out",
            spare->device->ordinal, sf_format_bytes(wanted_bytes).text);
}

void sf_spare_trim(struct sf_spare *spare)
{
    for (int moment = 0; moment < SF_MOMENTS; moment++)
        if (spare->limit_bytes == SF_AUTO && spare->areas[moment].region.size > KEPT_BYTES)
            sf_region_close(&spare->areas[moment].region);
}

void sf_spare_free(struct sf_spare *spare)
{
    for (int moment = 0; moment < SF_MOMENTS; moment++) {
        sf_region_close(&spare->areas[moment].region);
        free(spare->areas[moment].digests);
        if (spare->areas[moment].filled)
            spare->device->ops->release_mark(spare->device, spare->areas[moment].filled);
    }
}
