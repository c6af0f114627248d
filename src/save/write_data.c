/* The two routes from a block source to the store. */
#include "save/write_data.h"

#include "capture/staging.h"
#include "device/spare.h"
#include "save/packer.h"

static void release_block(struct sf_io *io, sf_status status)
{
    struct sf_block_source *source = io->owner;
    source->ops->release(source, (struct sf_block *)((char *)io - offsetof(struct sf_block, io)),
                         status);
}

static void submit(struct sf_segment *segment, struct sf_block_source *source,
                   struct sf_block *block)
{
    bool gpudirect = block->gpudirect_digests;
    block->io =
        (struct sf_io){.write = true,
                       .data = gpudirect ? block->spare : block->slot->buffer.data,
                       .region = gpudirect ? block->spare_area->region : &block->slot->buffer,
                       .digests = block->gpudirect_digests,
                       .offset = block->layout->offset,
                       .size = block->layout->size,
                       .done = release_block,
                       .owner = source};
    segment->volume->ops->submit(segment, &block->io);
}

/* Each block is written straight from where it is staged, as soon as it is there. */
static sf_status write_as_planned(struct sf_placement *placement)
{
    struct sf_block_source *source = placement->request->source;
    struct sf_segment *segment = NULL;
    uint64_t size = sf_plan_segment_bytes(placement->request->snapshot.plan);
    sf_status status = sf_placement_create(placement, 0, size, &segment);
    for (struct sf_block *block; status == SF_OK && (block = source->ops->next(source));)
        submit(segment, source, block);
    status = source->ops->finish(source, status);
    if (status == SF_OK)
        status = sf_placement_seal_as_planned(placement, segment);
    sf_segment_close(segment);
    return status;
}

sf_status sf_write_data(struct sf_placement *placement, sf_status status)
{
    struct sf_block_source *source = placement->request->source;
    const struct sf_snapshot *snapshot = &placement->request->snapshot;
    if (status == SF_OK)
        status = source->ops->await_diff(source);
    if (status == SF_OK && snapshot->stage_all && snapshot->candidate_count > 0)
        status = sf_placement_verify_reused(placement);
    if (status != SF_OK)
        return source->ops->finish(source, status);
    if (!snapshot->repacked)
        return write_as_planned(placement);
    SF_TRY(sf_pack(placement));
    return sf_placement_finish(placement);
}
