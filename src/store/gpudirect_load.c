#include "store/gpudirect_load.h"

#include "base/memory.h"

void sf_landing_open(struct sf_landing *landing, struct sf_volume *volume, struct sf_device *device,
                     size_t size)
{
    *landing = (struct sf_landing){0};
    if (device &&
        sf_region_open_device(&landing->region, sf_align_up(size, SF_HUGE_PAGE_BYTES), device) ==
            SF_OK &&
        !sf_volume_reaches(volume, &landing->region))
        sf_region_close(&landing->region);
}

void sf_landing_close(struct sf_landing *landing)
{
    sf_job_list_free(&landing->list, landing->region.device);
    sf_region_close(&landing->region);
}

static const uint8_t *place_of(const struct sf_landing *landing, const struct sf_extent *extent,
                               const struct sf_piece *piece)
{
    return landing->region.data + (piece->chunk.offset - extent->offset);
}

static sf_status check(struct sf_landing *landing, const struct sf_extent *extent, bool *intact)
{
    static const uint8_t zeros[SF_MAX_PADDING_BYTES];
    struct sf_job *jobs = landing->list.jobs;
    for (size_t i = 0; i < extent->piece_count; i++) {
        const struct sf_piece *piece = &extent->pieces[i];
        const uint8_t *place = place_of(landing, extent, piece);
        jobs[2 * i] = (struct sf_job){.source = place, .size = piece->size_bytes};
        jobs[2 * i + 1] =
            (struct sf_job){.source = place + piece->size_bytes, .size = piece->padding_bytes};
    }
    SF_TRY(sf_device_run(landing->region.device, SF_KERNEL_DIGEST, jobs, 2 * extent->piece_count));
    *intact = true;
    for (size_t i = 0; i < extent->piece_count; i++)
        *intact &= sf_digest_equal(jobs[2 * i].digest, extent->pieces[i].chunk.digest) &&
                   sf_digest_equal(jobs[2 * i + 1].digest,
                                   sf_digest_of(zeros, extent->pieces[i].padding_bytes));
    return SF_OK;
}

sf_status sf_landing_read(struct sf_landing *landing, const struct sf_extent *extent, bool *landed)
{
    struct sf_region *region = &landing->region;
    struct sf_device *device = region->device;
    *landed = landing->found_damage = false;
    if (!device)
        return SF_OK;
    for (size_t i = 0; i < extent->piece_count; i++)
        if (extent->pieces[i].device != device || extent->pieces[i].chunk.codec != SF_CODEC_NONE ||
            extent->pieces[i].size_bytes != extent->pieces[i].chunk.stored_bytes)
            return SF_OK;
    SF_TRY(sf_job_list_reserve(&landing->list, device, 2 * extent->piece_count));
    SF_TRY(sf_segment_transfer(extent->pieces->segment, (struct sf_io){.data = region->data,
                                                                       .offset = extent->offset,
                                                                       .size = extent->size,
                                                                       .region = region}));
    SF_TRY(device->ops->flush_nic_writes(device));
    SF_TRY(check(landing, extent, landed));
    landing->found_damage = !*landed;
    if (!*landed)
        return SF_OK;
    for (size_t i = 0; i < extent->piece_count; i++) {
        struct sf_piece *piece = &extent->pieces[i];
        piece->expected = piece->chunk.digest;
        landing->list.jobs[i] = (struct sf_job){.source = place_of(landing, extent, piece),
                                                .copy_to = piece->to,
                                                .size = piece->size_bytes};
    }
    return sf_device_run(device, SF_KERNEL_COPY, landing->list.jobs, extent->piece_count);
}
