#include "save/write_data.h"

#include "save/packer.h"

static void submit(struct sf_segment *segment, struct sf_block *block,
                   void (*done)(struct sf_io *io, sf_status status), void *owner)
{
    bool gpudirect = block->gpudirect_digests;
    block->io =
        (struct sf_io){.write = true,
                       .data = gpudirect ? block->spare : block->slot->buffer.data,
                       .region = gpudirect ? block->spare_area->region : &block->slot->buffer,
                       .digests = block->gpudirect_digests,
                       .offset = block->offset,
                       .size = block->size,
                       .done = done,
                       .owner = owner};
    segment->volume->ops->submit(segment, &block->io);
}

static void release_block(struct sf_io *io, sf_status status)
{
    sf_capture_release(io->owner, (struct sf_block *)((char *)io - offsetof(struct sf_block, io)),
                       status);
}

/* The capture is free for the next snapshot meanwhile. */
static sf_status write_from_image(struct sf_plan *plan, struct sf_segment *segment)
{
    struct sf_io_group group;
    sf_io_group_open(&group);
    for (size_t i = 0; i < plan->block_count; i++)
        if (plan->blocks[i].size > 0 && sf_io_group_admit(&group))
            submit(segment, &plan->blocks[i], sf_io_group_done, &group);
    return sf_io_group_close(&group);
}

/* After a failure no block comes out, but each must still be seen through. */
static sf_status finish_capture(struct sf_save_request *request, struct sf_capture *capture,
                                struct sf_tensor_set *unstable, sf_status status)
{
    if (!capture)
        return status;
    sf_capture_report(capture, status);
    (void)sf_capture_next(capture);
    return sf_save_request_judge(request, sf_capture_finish(capture), unstable);
}

/* Each block is written as soon as it is staged, and its slot is then free again. */
static sf_status write_as_planned(struct sf_save_request *request, struct sf_placement *placement,
                                  struct sf_capture *capture, struct sf_tensor_set *unstable)
{
    struct sf_segment *segment = NULL;
    sf_status status = sf_placement_create(placement, request->plan.manifest.segments,
                                           sf_plan_segment_bytes(&request->plan), &segment);
    if (status == SF_OK && !capture)
        status = write_from_image(&request->plan, segment);
    for (struct sf_block *block; status == SF_OK && capture && (block = sf_capture_next(capture));)
        submit(segment, block, release_block, capture);
    status = finish_capture(request, capture, unstable, status);
    if (status == SF_OK)
        status = sf_save_request_seal(request, segment);
    sf_segment_close(segment);
    if (status == SF_OK)
        sf_placement_follow_plan(placement);
    return status;
}

static sf_status write_repacked(struct sf_save_request *request, struct sf_placement *placement,
                                struct sf_capture *capture, struct sf_tensor_set *unstable)
{
    struct sf_packer *packer = NULL;
    if (capture && request->plan.candidate_count > 0)
        sf_capture_await_diff(capture);
    sf_status status = request->plan.stage_all && request->plan.candidate_count > 0
                           ? sf_placement_verify_reused(placement)
                           : SF_OK;
    if (status == SF_OK)
        status = sf_packer_open(placement, request->compress, &packer);
    if (status == SF_OK)
        status = sf_packer_run(packer, capture);
    status = finish_capture(request, capture, unstable, status);
    if (status == SF_OK)
        status = sf_packer_seal(packer);
    sf_packer_close(packer);
    return status == SF_OK ? sf_placement_finish(placement) : status;
}

sf_status sf_write_data(struct sf_save_request *request, struct sf_placement *placement,
                        struct sf_capture *capture, struct sf_tensor_set *unstable,
                        sf_status status)
{
    if (status != SF_OK)
        return finish_capture(request, capture, unstable, status);
    return (request->plan.repacked ? write_repacked : write_as_planned)(request, placement, capture,
                                                                        unstable);
}
