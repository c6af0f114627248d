#include "snapshot/plan.h"

#include "store/tensor.h"

#include <string.h>

/* A block wastes up to a chunk of its slot: about 3% at the largest size. */
#define MIN_SLOT_BYTES (2 * SF_MIB)
#define MAX_SLOT_BYTES (32 * SF_MIB)
enum { MIN_SLOTS_WANTED = 8, SMALL_CHUNK_ALIGN = 16, LARGE_CHUNK_ALIGN = 256 };

/* The memory of one tensor, and after merging that of one buffer. */
struct range {
    const uint8_t *start;
    uint64_t size;
    int device;
    bool stable;
    uint32_t first_tensor, number;
};

static const char *keep_text(uint8_t **room, const char *text)
{
    size_t size = strlen(text) + 1;
    const char *kept = memcpy(*room, text, size);
    *room += size;
    return kept;
}

static const int64_t *keep_list(int64_t **room, const int64_t *list, uint32_t length)
{
    int64_t *kept = *room;
    for (uint32_t i = 0; list && i < length; i++)
        *(*room)++ = list[i];
    return list ? kept : NULL;
}

static sf_status copy_tensors(const struct sf_state *state, const struct sf_restless *restless,
                              struct sf_manifest *manifest)
{
    const char *values = state->values ? state->values : "";
    size_t text_bytes = strlen(values) + 1;
    size_t dimensions = 0;
    for (size_t i = 0; i < state->tensor_count; i++) {
        text_bytes += strlen(state->tensors[i].name) + strlen(state->tensors[i].dtype) + 2;
        dimensions += state->tensors[i].dimensions;
    }
    uint8_t *text = manifest->text = malloc(text_bytes);
    int64_t *numbers = manifest->numbers =
        sf_allocate(SF_LISTS_PER_TENSOR * dimensions, sizeof *numbers);
    manifest->tensors = sf_allocate(state->tensor_count, sizeof *manifest->tensors);
    if (!text || !numbers || !manifest->tensors)
        return sf_fail_memory();

    manifest->values = keep_text(&text, values);
    manifest->tensor_count = state->tensor_count;
    for (size_t i = 0; i < state->tensor_count; i++) {
        const struct sf_tensor *given = &state->tensors[i];
        struct sf_tensor *kept = &manifest->tensors[i].tensor;
        int64_t strides[SF_MAX_DIMENSIONS];
        sf_tensor_strides(given, strides);
        sf_tensor_span(given, &manifest->tensors[i].span_bytes);
        *kept = *given;
        kept->data = NULL;
        kept->name = keep_text(&text, given->name);
        kept->dtype = keep_text(&text, given->dtype);
        kept->shape = keep_list(&numbers, given->shape, given->dimensions);
        kept->strides = keep_list(&numbers, strides, given->dimensions);
        kept->global_shape = keep_list(&numbers, given->global_shape, given->dimensions);
        kept->global_offset = keep_list(&numbers, given->global_offset, given->dimensions);
        kept->flags = sf_restless_has(restless, given->name) ? SF_STORED_RESTLESS : 0;
    }
    return SF_OK;
}

static int address_order(const void *a, const void *b)
{
    const struct range *x = a;
    const struct range *y = b;
    return x->device != y->device ? SF_COMPARE(x->device, y->device)
                                  : SF_COMPARE((uintptr_t)x->start, (uintptr_t)y->start);
}

static int storage_order(const void *a, const void *b)
{
    const struct range *x = a;
    const struct range *y = b;
    return x->device != y->device   ? SF_COMPARE(x->device, y->device)
           : x->stable != y->stable ? SF_COMPARE(x->stable, y->stable)
                                    : SF_COMPARE(x->first_tensor, y->first_tensor);
}

/* Leaves one range for each buffer, and points each tensor at its range's number. */
static size_t merge_ranges(struct range *ranges, struct sf_manifest *manifest)
{
    sf_sort(ranges, manifest->tensor_count, sizeof *ranges, address_order);
    uint32_t count = 0;
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        struct range next = ranges[i];
        struct range *last = &ranges[count > 0 ? count - 1 : 0];
        uint64_t offset = (uintptr_t)next.start - (uintptr_t)last->start;
        if (count > 0 && next.device == last->device && offset < last->size) {
            last->size = sf_max(last->size, offset + next.size);
            last->stable &= next.stable;
            last->first_tensor = (uint32_t)sf_min(last->first_tensor, next.first_tensor);
        } else {
            offset = 0;
            next.number = count;
            ranges[count++] = next;
        }
        manifest->tensors[next.first_tensor].buffer = count - 1;
        manifest->tensors[next.first_tensor].offset_bytes = offset;
    }
    return count;
}

static sf_status make_buffers(const struct sf_state *state, struct range *ranges,
                              struct sf_plan *plan)
{
    struct sf_manifest *manifest = &plan->manifest;
    for (uint32_t i = 0; i < state->tensor_count; i++) {
        const struct sf_tensor *given = &state->tensors[i];
        const struct sf_stored_tensor *stored = &manifest->tensors[i];
        ranges[i] = (struct range){
            .start = stored->span_bytes > 0 ? given->data : NULL,
            .size = stored->span_bytes,
            .device = stored->span_bytes > 0 ? given->device : SF_HOST,
            .stable = given->device != SF_HOST && given->flags & SF_TENSOR_STABLE &&
                      !(stored->tensor.flags & SF_STORED_RESTLESS),
            .first_tensor = i,
        };
    }
    size_t count = manifest->buffer_count = merge_ranges(ranges, manifest);
    sf_sort(ranges, count, sizeof *ranges, storage_order);

    manifest->buffer_bytes = sf_allocate(count, sizeof *manifest->buffer_bytes);
    size_t *place = sf_allocate(count, sizeof *place);
    bool allocated = manifest->buffer_bytes && place;
    for (size_t i = 0; allocated && i < count; i++) {
        place[ranges[i].number] = i;
        manifest->buffer_bytes[i] = ranges[i].size;
        plan->state_bytes += ranges[i].size;
    }
    for (size_t i = 0; allocated && i < manifest->tensor_count; i++)
        manifest->tensors[i].buffer = place[manifest->tensors[i].buffer];
    free(place);
    return allocated ? SF_OK : sf_fail_memory();
}

static size_t choose_slot_bytes(uint64_t staged_bytes)
{
    size_t size = MIN_SLOT_BYTES;
    while (size < MAX_SLOT_BYTES && 2 * size * MIN_SLOTS_WANTED <= staged_bytes)
        size *= 2;
    return size;
}

static sf_status place_chunk(struct sf_plan *plan, size_t *capacity, const struct range *range,
                             size_t number, uint32_t size)
{
    struct sf_block *block = plan->block_count > 0 ? &plan->blocks[plan->block_count - 1] : NULL;
    uint64_t offset =
        sf_align_up(plan->data_bytes, size < SF_IO_ALIGN ? SMALL_CHUNK_ALIGN : LARGE_CHUNK_ALIGN);
    if (!block || block->device != range->device || block->stable != range->stable ||
        offset + size - block->offset > plan->slot_bytes) {
        SF_TRY(sf_grow(&plan->blocks, plan->block_count, capacity, sizeof *block));
        offset = sf_align_up(plan->data_bytes, SF_IO_ALIGN);
        block = &plan->blocks[plan->block_count++];
        *block = (struct sf_block){.device = range->device,
                                   .stable = range->stable,
                                   .first_chunk = number,
                                   .offset = offset};
    }
    plan->manifest.chunks[number] = (struct sf_chunk){.offset = offset, .stored_bytes = size};
    plan->data_bytes = offset + size;
    block->chunk_count++;
    block->size = sf_align_up(plan->data_bytes - block->offset, SF_IO_ALIGN);
    return SF_OK;
}

static sf_status make_blocks(const struct range *ranges, struct sf_plan *plan)
{
    struct sf_manifest *manifest = &plan->manifest;
    SF_TRY(sf_manifest_number_chunks(manifest));
    if (manifest->chunk_count > SF_MAX_CHUNKS)
        return sf_fail(SF_INVALID,
                       "the state passes the limit of 32 TiB. Check the tensors' shapes");
    SF_TRY(sf_manifest_allocate_chunks(manifest));
    plan->sources = sf_allocate(manifest->chunk_count, sizeof *plan->sources);
    if (!plan->sources)
        return sf_fail_memory();

    size_t capacity = 0;
    size_t number = 0;
    for (uint32_t buffer = 0; buffer < manifest->buffer_count; buffer++) {
        const struct range *range = &ranges[buffer];
        for (uint64_t at = 0; at < range->size; at += SF_CHUNK_BYTES, number++) {
            plan->sources[number] = (struct sf_source){.data = range->start + at, .buffer = buffer};
            SF_TRY(place_chunk(plan, &capacity, range, number,
                               (uint32_t)sf_min(SF_CHUNK_BYTES, range->size - at)));
        }
    }
    plan->data_bytes = sf_align_up(plan->data_bytes, SF_IO_ALIGN);
    return SF_OK;
}

sf_status sf_plan_build(const struct sf_state *state, const struct sf_restless *restless,
                        uint64_t staging_limit, struct sf_plan *plan)
{
    *plan = (struct sf_plan){0};
    SF_TRY(sf_check_state(state));
    SF_TRY(copy_tensors(state, restless, &plan->manifest));
    struct range *ranges = sf_allocate(state->tensor_count, sizeof *ranges);
    sf_status status = ranges ? make_buffers(state, ranges, plan) : sf_fail_memory();
    if (status == SF_OK) {
        plan->slot_bytes = choose_slot_bytes(sf_min(plan->state_bytes, staging_limit));
        status = make_blocks(ranges, plan);
    }
    free(ranges);
    return status;
}

void sf_plan_free(struct sf_plan *plan)
{
    sf_manifest_free(&plan->manifest);
    free(plan->sources);
    free(plan->blocks);
    *plan = (struct sf_plan){0};
}
