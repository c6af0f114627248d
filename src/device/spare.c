/* Sizes and allocates the spare. */
#include "device/spare.h"

#include "base/log.h"
#include "base/util.h"

#define DEFAULT_BYTES (128 * SF_MIB)
#define LEFT_FOR_TRAINING_BYTES SF_GIB

uint64_t sf_spare_size(struct sf_device *device, uint64_t limit_bytes)
{
    /* A dma-buf takes whole pages of the host's, which on Grace are 64 KiB. */
    uint64_t page = (uint64_t)getpagesize();
    if (limit_bytes != SF_AUTO)
        return limit_bytes / page * page;
    bool fits = device->ops->free_bytes(device) >= DEFAULT_BYTES + LEFT_FOR_TRAINING_BYTES;
    return fits ? DEFAULT_BYTES : 0;
}

sf_status sf_spare_open(struct sf_spare *spare, struct sf_device *device, uint64_t limit_bytes)
{
    *spare = (struct sf_spare){.device = device, .chosen = limit_bytes != SF_AUTO};
    for (int moment = 0; moment < SF_MOMENTS; moment++)
        spare->areas[moment].region = &spare->region;
    uint64_t size = sf_spare_size(device, limit_bytes);
    sf_status status = size > 0 ? sf_region_open_device(&spare->region, size, device) : SF_OK;
    if (status != SF_OK && status != SF_NO_MEMORY)
        return status;
    if (spare->chosen && status != SF_OK)
        return sf_fail(
            status,
            "spare_bytes is %s, and GPU %d has only %s free. Lower spare_bytes, or leave "
            "it out",
            sf_format_bytes(size).text, device->ordinal,
            sf_format_bytes(device->ops->free_bytes(device)).text);
    if (!spare->chosen && spare->region.size == 0)
        sf_warn_once("GPU %d has too little free memory to set %s aside, so training waits while "
                     "tensors are copied out",
                     device->ordinal, sf_format_bytes(DEFAULT_BYTES).text);
    return SF_OK;
}

void sf_spare_close(struct sf_spare *spare)
{
    sf_region_close(&spare->region);
    for (int moment = 0; moment < SF_MOMENTS; moment++) {
        free(spare->areas[moment].digests);
        if (spare->areas[moment].filled)
            spare->device->ops->release_event(spare->device, spare->areas[moment].filled);
    }
}
