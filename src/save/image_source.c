/* Hands out the blocks of a captured snapshot in order, from the slots that its image holds. */
#include "save/image_source.h"

/* Keeps the failure in `status`, waits until the capture is over and no block is out, and returns
 * the first failure. */
static sf_status finish(struct sf_block_source *source, sf_status status)
{
    struct sf_image_source *self = (struct sf_image_source *)source;
    sf_lock(&self->monitor);
    sf_error_keep(&self->error, status);
    while (!self->captured || self->blocks_out > 0)
        sf_await(&self->monitor);
    status = sf_error_raise(&self->error);
    sf_unlock(&self->monitor);
    return status;
}

static sf_status await_diff(struct sf_block_source *source)
{
    return finish(source, SF_OK);
}

static struct sf_block *next(struct sf_block_source *source)
{
    struct sf_image_source *self = (struct sf_image_source *)source;
    struct sf_block *block = NULL;
    sf_lock(&self->monitor);
    while (!block && self->error.status == SF_OK &&
           self->next_block < self->snapshot->plan->block_count) {
        block = &self->snapshot->blocks[self->next_block++];
        block = block->slot ? block : NULL;
    }
    self->blocks_out += block != NULL;
    sf_unlock(&self->monitor);
    return block;
}

static void release(struct sf_block_source *source, struct sf_block *block, sf_status status)
{
    struct sf_image_source *self = (struct sf_image_source *)source;
    (void)block;
    sf_lock(&self->monitor);
    sf_error_keep(&self->error, status);
    self->blocks_out--;
    sf_notify_and_unlock(&self->monitor);
}

struct sf_block_source *sf_image_source_start(struct sf_image_source *self,
                                              struct sf_snapshot *snapshot)
{
    static const struct sf_block_source_ops ops = {await_diff, next, release, finish};
    sf_lock(&self->monitor);
    self->source.ops = &ops;
    self->snapshot = snapshot;
    self->captured = false;
    self->next_block = 0;
    self->error.status = SF_OK;
    sf_unlock(&self->monitor);
    return &self->source;
}

void sf_image_source_captured(struct sf_image_source *self, sf_status status)
{
    sf_lock(&self->monitor);
    sf_error_keep(&self->error, status);
    self->captured = true;
    sf_notify_and_unlock(&self->monitor);
}
