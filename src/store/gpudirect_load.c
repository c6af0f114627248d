/* Reads an extent into GPU memory, checks it there, and copies it into place. */
#include "store/gpudirect_load.h"

#include "base/memory.h"

void sf_gpudirect_load_open(struct sf_gpudirect_load *gpudirect, struct sf_volume *volume,
                            struct sf_device *device, size_t size)
{
    *gpudirect = (struct sf_gpudirect_load){0};
    if (device &&
        sf_region_open_device(&gpudirect->region, sf_align_up(size, SF_HUGE_PAGE_BYTES), device) ==
            SF_OK &&
        !sf_volume_reaches(volume, &gpudirect->region))
        sf_region_close(&gpudirect->region);
}

void sf_gpudirect_load_close(struct sf_gpudirect_load *gpudirect)
{
    sf_task_list_free(&gpudirect->list, gpudirect->region.device);
    sf_region_close(&gpudirect->region);
}

static const uint8_t *place_of(const struct sf_gpudirect_load *gpudirect,
                               const struct sf_extent *extent, const struct sf_piece *piece)
{
    return gpudirect->region.data + (piece->chunk.offset - extent->offset);
}

static sf_status check(struct sf_gpudirect_load *gpudirect, const struct sf_extent *extent,
                       bool *intact)
{
    static const uint8_t zeros[SF_MAX_PADDING_BYTES];
    struct sf_kernel_task *tasks = gpudirect->list.tasks;
    for (size_t i = 0; i < extent->piece_count; i++) {
        const struct sf_piece *piece = &extent->pieces[i];
        const uint8_t *place = place_of(gpudirect, extent, piece);
        tasks[2 * i] = (struct sf_kernel_task){.source = place, .size = piece->size_bytes};
        tasks[2 * i + 1] = (struct sf_kernel_task){.source = place + piece->size_bytes,
                                                   .size = piece->padding_bytes};
    }
    SF_TRY(
        sf_device_run(gpudirect->region.device, SF_KERNEL_DIGEST, tasks, 2 * extent->piece_count));
    *intact = true;
    for (size_t i = 0; i < extent->piece_count; i++)
        *intact &= sf_digest_equal(tasks[2 * i].digest, extent->pieces[i].chunk.digest) &&
                   sf_digest_equal(tasks[2 * i + 1].digest,
                                   sf_digest_of(zeros, extent->pieces[i].padding_bytes));
    return SF_OK;
}

sf_status sf_gpudirect_load_read(struct sf_gpudirect_load *gpudirect,
                                 const struct sf_extent *extent, bool *loaded)
{
    struct sf_region *region = &gpudirect->region;
    struct sf_device *device = region->device;
    *loaded = gpudirect->found_damage = false;
    if (!device)
        return SF_OK;
    for (size_t i = 0; i < extent->piece_count; i++)
        if (extent->pieces[i].device != device || extent->pieces[i].chunk.codec != SF_CODEC_NONE ||
            extent->pieces[i].size_bytes != extent->pieces[i].chunk.stored_bytes)
            return SF_OK;
    SF_TRY(sf_task_list_reserve(&gpudirect->list, device, 2 * extent->piece_count));
    SF_TRY(sf_segment_transfer(extent->pieces->segment, (struct sf_io){.data = region->data,
                                                                       .offset = extent->offset,
                                                                       .size = extent->size,
                                                                       .region = region}));
    SF_TRY(device->ops->flush_nic_writes(device));
    SF_TRY(check(gpudirect, extent, loaded));
    gpudirect->found_damage = !*loaded;
    if (!*loaded)
        return SF_OK;
    for (size_t i = 0; i < extent->piece_count; i++) {
        struct sf_piece *piece = &extent->pieces[i];
        piece->expected = piece->chunk.digest;
        gpudirect->list.tasks[i] =
            (struct sf_kernel_task){.source = place_of(gpudirect, extent, piece),
                                    .copy_to = piece->to,
                                    .size = piece->size_bytes};
    }
    return sf_device_run(device, SF_KERNEL_COPY, gpudirect->list.tasks, extent->piece_count);
}
