#include "save/write_data.h"

#include "save/packer.h"

static void submit(struct sf_segment *segment, struct sf_block *block,
                   void (*done)(struct sf_io *io, sf_status status), void *owner)
{
    bool direct = block->direct_digests;
    block->io = (struct sf_io){.write = true,
                               .data = direct ? block->spare : block->slot->buffer.data,
                               .region = direct ? block->spare_area->region : &block->slot->buffer,
                               .digests = block->direct_digests,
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
static sf_status finish_capture(struct sf_order *order, struct sf_capture *capture,
                                struct sf_names *restless, sf_status status)
{
    if (!capture)
        return status;
    sf_capture_report(capture, status);
    (void)sf_capture_next(capture);
    return sf_order_judge(order, sf_capture_finish(capture), restless);
}

/* Each block is written as soon as it is staged, and its slot is then free again. */
static sf_status write_as_planned(struct sf_order *order, struct sf_stowage *stowage,
                                  struct sf_capture *capture, struct sf_names *restless)
{
    struct sf_segment *segment = NULL;
    sf_status status = sf_stowage_create(stowage, order->plan.manifest.segments,
                                         sf_plan_segment_bytes(&order->plan), &segment);
    if (status == SF_OK && !capture)
        status = write_from_image(&order->plan, segment);
    for (struct sf_block *block; status == SF_OK && capture && (block = sf_capture_next(capture));)
        submit(segment, block, release_block, capture);
    status = finish_capture(order, capture, restless, status);
    if (status == SF_OK)
        status = sf_order_seal(order, segment);
    sf_segment_close(segment);
    if (status == SF_OK)
        sf_stowage_follow_plan(stowage);
    return status;
}

static sf_status write_repacked(struct sf_order *order, struct sf_stowage *stowage,
                                struct sf_capture *capture, struct sf_names *restless)
{
    struct sf_packer *packer = NULL;
    if (capture && order->plan.offered_count > 0)
        sf_capture_await_sifting(capture);
    sf_status status =
        order->plan.stage_all && order->plan.offered_count > 0 ? sf_stowage_prove(stowage) : SF_OK;
    if (status == SF_OK)
        status = sf_packer_open(stowage, order->compress, &packer);
    if (status == SF_OK)
        status = sf_packer_run(packer, capture);
    status = finish_capture(order, capture, restless, status);
    if (status == SF_OK)
        status = sf_packer_seal(packer);
    sf_packer_close(packer);
    return status == SF_OK ? sf_stowage_finish(stowage) : status;
}

sf_status sf_store_data(struct sf_order *order, struct sf_stowage *stowage,
                        struct sf_capture *capture, struct sf_names *restless, sf_status status)
{
    if (status != SF_OK)
        return finish_capture(order, capture, restless, status);
    return (order->plan.repacked ? write_repacked : write_as_planned)(order, stowage, capture,
                                                                      restless);
}
