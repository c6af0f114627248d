/*
 * Lays a plan's chunks out in blocks. The replicated buffers of a group form one stream, which is
 * cut into a slice for each of its writers, so every rank can tell who stores any chunk.
 */
#include "plan/plan.h"

/* Segment 0 is this rank's data. Another rank's manifest is named once, for all groups. */
static uint32_t segment_of(struct sf_manifest *manifest, uint32_t rank)
{
    uint32_t number = 0;
    while (number < manifest->segment_count && manifest->segments[number].rank != rank)
        number++;
    if (number == manifest->segment_count)
        manifest->segments[manifest->segment_count++] =
            (struct sf_name){.kind = SF_KIND_MANIFEST, .rank = rank};
    return number;
}

static bool is_in_group(const struct sf_buffer *buffer, size_t group)
{
    return buffer && buffer->replicated && buffer->group == group;
}

static void deal_replicated(struct sf_plan *plan, size_t group)
{
    struct sf_manifest *manifest = &plan->manifest;
    const struct sf_sharers *sharers = &plan->sharers[group];
    uint64_t total = 0;
    for (size_t i = 0; i < manifest->buffer_count; i++)
        total += is_in_group(&plan->buffers[i], group) ? plan->buffers[i].size : 0;
    if (total == 0)
        return;
    uint64_t slice_bytes = sf_divide_up(total, sharers->writer_count), at = 0;
    for (size_t tensor = 0; tensor < manifest->tensor_count; tensor++) {
        const struct sf_buffer *buffer = sf_buffer_led_by(plan, tensor);
        if (!is_in_group(buffer, group))
            continue;
        size_t first = manifest->first_chunk[buffer - plan->buffers];
        for (size_t i = first; i < first + sf_buffer_chunks(buffer); i++) {
            manifest->chunk_segments[i] = segment_of(manifest, sharers->writers[at / slice_bytes]);
            at += manifest->chunks[i].stored_bytes;
        }
    }
}

/* Returns the last block if the chunk is of its kind and comes straight after it, or NULL. */
static struct sf_block_layout *open_block(const struct sf_plan *plan,
                                          const struct sf_buffer *buffer, size_t number)
{
    struct sf_block_layout *block =
        plan->block_count > 0 ? &plan->blocks[plan->block_count - 1] : NULL;
    return block && block->device == buffer->device && block->stable == buffer->stable &&
                   block->end_chunk == number
               ? block
               : NULL;
}

static sf_status add_block(struct sf_plan *plan, size_t *capacity, size_t number,
                           struct sf_block_layout **block)
{
    const struct sf_buffer *buffer = &plan->buffers[plan->sources[number].buffer];
    SF_TRY(sf_grow(&plan->blocks, plan->block_count, capacity, sizeof **block));
    *block = &plan->blocks[plan->block_count++];
    **block = (struct sf_block_layout){.device = buffer->device,
                                       .stable = buffer->stable,
                                       .first_chunk = number,
                                       .offset = plan->manifest.chunks[number].offset};
    return SF_OK;
}

/*
 * Another rank stores this chunk. A GPU digests all its chunks in one go, so only the host's need a
 * block for that.
 */
static sf_status pack_foreign(struct sf_plan *plan, size_t *capacity,
                              const struct sf_buffer *buffer, size_t number)
{
    if (buffer->device != SF_HOST)
        return SF_OK;
    struct sf_block_layout *block = open_block(plan, buffer, number);
    if (!block || block->size > 0 ||
        (number - block->first_chunk) * SF_CHUNK_BYTES >= plan->slot_bytes)
        SF_TRY(add_block(plan, capacity, number, &block));
    block->end_chunk = number + 1;
    return SF_OK;
}

static sf_status pack_own(struct sf_plan *plan, size_t *capacity, const struct sf_buffer *buffer,
                          size_t number)
{
    struct sf_chunk *chunk = &plan->manifest.chunks[number];
    uint32_t size = chunk->stored_bytes;
    struct sf_block_layout *block = open_block(plan, buffer, number);
    chunk->offset = sf_align_up(plan->data_bytes, sf_chunk_alignment(size));
    if (!block || block->size == 0 || chunk->offset + size - block->offset > plan->slot_bytes) {
        chunk->offset = sf_align_up(chunk->offset, SF_IO_ALIGN);
        SF_TRY(add_block(plan, capacity, number, &block));
        plan->slot_count++;
    }
    plan->data_bytes = chunk->offset + size;
    plan->own_bytes += size;
    block->end_chunk = number + 1;
    block->size = sf_align_up(chunk->offset + size - block->offset, SF_IO_ALIGN);
    return SF_OK;
}

sf_status sf_plan_lay_out(struct sf_plan *plan, uint32_t rank)
{
    struct sf_manifest *manifest = &plan->manifest;
    manifest->segments = sf_allocate(1 + SF_MAX_PEERS, sizeof *manifest->segments);
    SF_CHECK_MEMORY(manifest->segments);
    manifest->segments[manifest->segment_count++] =
        (struct sf_name){.kind = SF_KIND_DATA, .rank = rank};
    for (size_t group = 0; group < plan->group_count; group++)
        deal_replicated(plan, group);
    size_t capacity = 0;
    for (size_t i = 0; i < manifest->chunk_count; i++)
        SF_TRY((manifest->chunk_segments[i] == 0 ? pack_own : pack_foreign)(
            plan, &capacity, &plan->buffers[plan->sources[i].buffer], i));
    plan->data_bytes = sf_align_up(plan->data_bytes, SF_IO_ALIGN);
    return SF_OK;
}

uint64_t sf_plan_segment_bytes(const struct sf_plan *plan)
{
    struct sf_index index = {.data_bytes = plan->data_bytes};
    for (size_t i = 0; i < plan->manifest.chunk_count; i++)
        index.count += plan->manifest.chunk_segments[i] == 0;
    return sf_index_segment_bytes(&index);
}
