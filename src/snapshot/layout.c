/*
 * Where a plan's chunks lie. The shared buffers form one stream, which is cut into a slice for each
 * sharer. A rank's segment starts with its slice, so every rank can tell where any chunk will be.
 *
 *   | this rank's slice of the shared buffers | what only this rank has |
 */
#include "snapshot/plan.h"

enum { SMALL_CHUNK_ALIGN = 16, LARGE_CHUNK_ALIGN = 256 };

static uint32_t add_segment(struct sf_manifest *manifest, uint32_t rank)
{
    manifest->segments[manifest->segment_count] =
        (struct sf_name){.kind = SF_KIND_DATA, .rank = rank};
    return (uint32_t)manifest->segment_count++;
}

static void place_shared(struct sf_plan *plan, uint32_t rank)
{
    struct sf_manifest *manifest = &plan->manifest;
    uint64_t total = 0;
    for (size_t i = 0; i < manifest->buffer_count; i++)
        total += plan->buffers[i].shared ? sf_align_up(plan->buffers[i].size, SF_IO_ALIGN) : 0;
    if (total == 0)
        return;
    uint64_t slice_bytes = sf_divide_up(total, plan->sharers.count), at = 0, slice_start = 0;
    uint32_t owner = UINT32_MAX, segment = 0;
    for (size_t tensor = 0; tensor < manifest->tensor_count; tensor++) {
        const struct sf_buffer *buffer = sf_buffer_led_by(plan, tensor);
        if (!buffer || !buffer->shared)
            continue;
        size_t first = manifest->first_chunk[buffer - plan->buffers];
        for (size_t i = first; i < first + sf_buffer_chunks(buffer); i++) {
            if (owner != plan->sharers.first + at / slice_bytes) {
                owner = plan->sharers.first + (uint32_t)(at / slice_bytes);
                segment = owner == rank ? 0 : add_segment(manifest, owner);
                slice_start = at;
            }
            manifest->chunk_segments[i] = segment;
            manifest->chunks[i].offset = at - slice_start;
            at += sf_align_up(manifest->chunks[i].stored_bytes, SF_IO_ALIGN);
            if (segment == 0)
                plan->data_bytes = at - slice_start;
        }
    }
}

/* The last block, if the chunk is of its kind and comes straight after it. */
static struct sf_block *open_block(const struct sf_plan *plan, const struct sf_buffer *buffer,
                                   size_t number)
{
    struct sf_block *block = plan->block_count > 0 ? &plan->blocks[plan->block_count - 1] : NULL;
    return block && block->device == buffer->device && block->stable == buffer->stable &&
                   block->shared == buffer->shared &&
                   block->first_chunk + block->chunk_count == number
               ? block
               : NULL;
}

static sf_status add_block(struct sf_plan *plan, size_t *capacity, size_t number,
                           struct sf_block **block)
{
    const struct sf_buffer *buffer = &plan->buffers[plan->sources[number].buffer];
    SF_TRY(sf_grow(&plan->blocks, plan->block_count, capacity, sizeof **block));
    *block = &plan->blocks[plan->block_count++];
    **block = (struct sf_block){.device = buffer->device,
                                .stable = buffer->stable,
                                .shared = buffer->shared,
                                .first_chunk = number,
                                .offset = plan->manifest.chunks[number].offset};
    return SF_OK;
}

/* A GPU digests all its chunks in one go, so only the host's need a block for it. */
static sf_status pack_foreign(struct sf_plan *plan, size_t *capacity,
                              const struct sf_buffer *buffer, size_t number)
{
    if (buffer->device != SF_HOST)
        return SF_OK;
    struct sf_block *block = open_block(plan, buffer, number);
    if (!block || block->size > 0 || block->chunk_count * SF_CHUNK_BYTES >= plan->slot_bytes)
        SF_TRY(add_block(plan, capacity, number, &block));
    block->chunk_count++;
    return SF_OK;
}

static sf_status pack_own(struct sf_plan *plan, size_t *capacity, const struct sf_buffer *buffer,
                          size_t number)
{
    struct sf_chunk *chunk = &plan->manifest.chunks[number];
    uint32_t size = chunk->stored_bytes;
    struct sf_block *block = open_block(plan, buffer, number);
    if (!buffer->shared)
        chunk->offset = sf_align_up(plan->data_bytes,
                                    size < SF_IO_ALIGN ? SMALL_CHUNK_ALIGN : LARGE_CHUNK_ALIGN);
    else if (block && (block->size == 0 || block->offset + block->size != chunk->offset))
        block = NULL;
    if (!block || chunk->offset + size - block->offset > plan->slot_bytes) {
        chunk->offset = sf_align_up(chunk->offset, SF_IO_ALIGN);
        SF_TRY(add_block(plan, capacity, number, &block));
        plan->slot_count++;
    }
    plan->data_bytes = sf_max(plan->data_bytes, chunk->offset + size);
    plan->own_bytes += size;
    block->chunk_count++;
    block->size = sf_align_up(chunk->offset + size - block->offset, SF_IO_ALIGN);
    return SF_OK;
}

sf_status sf_plan_lay_out(struct sf_plan *plan, uint32_t rank)
{
    struct sf_manifest *manifest = &plan->manifest;
    manifest->segments = sf_allocate(1 + (size_t)plan->sharers.count, sizeof *manifest->segments);
    if (!manifest->segments)
        return sf_fail_memory();
    add_segment(manifest, rank);
    place_shared(plan, rank);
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

sf_status sf_plan_index(const struct sf_plan *plan, struct sf_index *index)
{
    const struct sf_manifest *manifest = &plan->manifest;
    *index = (struct sf_index){.chunks = sf_allocate(manifest->chunk_count, sizeof *index->chunks),
                               .data_bytes = plan->data_bytes};
    if (!index->chunks)
        return sf_fail_memory();
    for (size_t i = 0; i < manifest->chunk_count; i++)
        if (manifest->chunk_segments[i] == 0)
            index->chunks[index->count++] = manifest->chunks[i];
    sf_sort(index->chunks, index->count, sizeof *index->chunks, sf_chunk_order);
    return SF_OK;
}

struct sf_digest sf_plan_digest_shared(const struct sf_plan *plan)
{
    const struct sf_manifest *manifest = &plan->manifest;
    struct sf_digest sum = {0};
    for (size_t i = 0; i < manifest->chunk_count; i++) {
        if (!plan->buffers[plan->sources[i].buffer].shared)
            continue;
        const struct sf_chunk *chunk = &manifest->chunks[i];
        uint64_t facts[] = {chunk->digest.low, chunk->digest.high, chunk->offset,
                            manifest->segments[manifest->chunk_segments[i]].rank -
                                plan->sharers.first};
        struct sf_digest digest = sf_digest_of(facts, sizeof facts);
        sum.low += digest.low;
        sum.high += digest.high;
    }
    return sum;
}
