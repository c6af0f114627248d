/* What a snapshot's digests and flags say: what to stage, what is replicated, and what tore. */
#include "capture/snapshot.h"

enum { TORN_NAMES_SHOWN = 3 };

sf_status sf_snapshot_open(struct sf_snapshot *self, const struct sf_plan *plan)
{
    *self = (struct sf_snapshot){.plan = sf_plan_retain(plan),
                                 .chunks =
                                     sf_allocate(plan->manifest.chunk_count, sizeof *self->chunks),
                                 .blocks = sf_allocate(plan->block_count, sizeof *self->blocks)};
    SF_CHECK_MEMORY(self->chunks && self->blocks);
    for (size_t i = 0; i < plan->block_count; i++)
        self->blocks[i].layout = &plan->blocks[i];
    return SF_OK;
}

void sf_snapshot_close(struct sf_snapshot *self)
{
    sf_plan_release(self->plan);
    free(self->chunks);
    free(self->blocks);
}

bool sf_snapshot_stages_block(const struct sf_snapshot *self, const struct sf_block *block)
{
    const struct sf_block_layout *layout = block->layout;
    for (size_t i = layout->first_chunk; layout->size > 0 && i < layout->end_chunk; i++)
        if (sf_snapshot_stages(self, i))
            return true;
    return false;
}

bool sf_snapshot_next_stretch(const struct sf_snapshot *self, const struct sf_block *block,
                              struct sf_stretch *stretch)
{
    const struct sf_block_layout *layout = block->layout;
    struct sf_stretch next = {0};
    for (size_t i = sf_max(stretch->end_chunk, layout->first_chunk); i < layout->end_chunk; i++) {
        if (self->chunks[i].unchanged)
            continue;
        size_t at = sf_offset_in(self->plan, layout, i), page = at / SF_IO_ALIGN * SF_IO_ALIGN;
        if (next.size == 0)
            next = (struct sf_stretch){.first_chunk = i, .offset = page};
        else if (page > next.offset + next.size)
            break;
        next.end_chunk = i + 1;
        next.size = sf_align_up(at + self->plan->manifest.chunks[i].stored_bytes, SF_IO_ALIGN) -
                    next.offset;
    }
    *stretch = next;
    return next.size > 0;
}

/* For each chunk, a rank adds a hash, and takes away the one that it expects the next rank to add.
 */
struct sf_digest sf_snapshot_digest_replicated(const struct sf_snapshot *self)
{
    const struct sf_plan *plan = self->plan;
    const struct sf_manifest *manifest = &plan->manifest;
    struct sf_digest sum = {0};
    for (size_t i = 0; i < manifest->chunk_count; i++) {
        const struct sf_buffer *buffer = &plan->buffers[plan->sources[i].buffer];
        if (!buffer->replicated)
            continue;
        uint64_t facts[] = {manifest->segments[0].rank,
                            self->chunks[i].digest.low,
                            self->chunks[i].digest.high,
                            buffer->identity,
                            i - manifest->first_chunk[buffer - plan->buffers],
                            manifest->segments[manifest->chunk_segments[i]].rank};
        struct sf_digest own = sf_digest_of(facts, sizeof facts);
        facts[0] = plan->sharers[buffer->group].next;
        struct sf_digest next = sf_digest_of(facts, sizeof facts);
        sum.low += own.low - next.low;
        sum.high += own.high - next.high;
    }
    return sum;
}

sf_status sf_snapshot_fail_torn(struct sf_snapshot *self, struct sf_tensor_set *unstable)
{
    const struct sf_plan *plan = self->plan;
    const struct sf_manifest *manifest = &plan->manifest;
    /* A buffer's first chunk comes to stand for all of it. */
    for (size_t i = 0; i < manifest->chunk_count; i++) {
        if (!self->chunks[i].torn)
            continue;
        self->may_retake &= plan->buffers[plan->sources[i].buffer].stable;
        self->chunks[manifest->first_chunk[plan->sources[i].buffer]].torn = true;
    }
    size_t count = 0;
    sf_error_set("%s", "");
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const struct sf_stored_tensor *stored = &manifest->tensors[i];
        if (stored->span_bytes == 0 || !self->chunks[manifest->first_chunk[stored->buffer]].torn)
            continue;
        if (self->may_retake)
            SF_TRY(sf_tensor_set_add(unstable, stored->tensor.name));
        if (count++ < TORN_NAMES_SHOWN)
            sf_error_append("%s%.250s", count > 1 ? ", " : "", stored->tensor.name);
    }
    sf_tensor_set_sort(unstable);
    if (count > TORN_NAMES_SHOWN)
        sf_error_append(" and %zu more", count - TORN_NAMES_SHOWN);
    sf_error_append(self->may_retake
                        ? " changed before the optimizer step"
                        : " changed during the call. Wait for other streams and threads before it; "
                          "if there are none, test the GPU and the host's memory");
    return SF_TORN;
}
