/* Builds a plan: merges the tensors into buffers, and cuts those into chunks. */
#include "plan/plan.h"

#include "base/finite.h"
#include "store/tensor.h"

/* A block wastes up to a chunk of its slot: about 3% at the largest size. */
#define MIN_SLOT_BYTES (2 * SF_MIB)
#define MAX_SLOT_BYTES (32 * SF_MIB)
/* A smaller buffer is cheaper for every rank to store than to compare and to look up. */
enum { MIN_SLOTS_WANTED = 8, MIN_REPLICATED_BYTES = 1024 };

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

static sf_status copy_tensors(const struct sf_state *state, const struct sf_tensor_set *unstable,
                              struct sf_manifest *manifest)
{
    size_t text_bytes = 1;
    size_t dimensions = 0;
    for (size_t i = 0; i < state->tensor_count; i++) {
        text_bytes += strlen(state->tensors[i].name) + strlen(state->tensors[i].dtype) + 2;
        dimensions += state->tensors[i].dimensions;
    }
    uint8_t *text = manifest->text = malloc(text_bytes);
    int64_t *numbers = manifest->numbers =
        sf_allocate(SF_LISTS_PER_TENSOR * dimensions, sizeof *numbers);
    manifest->tensors = sf_allocate(state->tensor_count, sizeof *manifest->tensors);
    SF_CHECK_MEMORY(text && numbers && manifest->tensors);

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
        kept->flags = (given->flags & SF_TENSOR_TRAINED ? SF_TENSOR_TRAINED : SF_STORED_UNTRAINED) |
                      (sf_tensor_set_has(unstable, given->name) ? SF_STORED_UNSTABLE : 0);
    }
    return SF_OK;
}

static int address_order(const void *a, const void *b)
{
    const struct sf_buffer *x = a;
    const struct sf_buffer *y = b;
    return x->device != y->device ? SF_COMPARE(x->device, y->device)
                                  : SF_COMPARE((uintptr_t)x->start, (uintptr_t)y->start);
}

static int storage_order(const void *a, const void *b)
{
    const struct sf_buffer *x = a;
    const struct sf_buffer *y = b;
    return x->device != y->device           ? SF_COMPARE(x->device, y->device)
           : x->stable != y->stable         ? SF_COMPARE(x->stable, y->stable)
           : x->replicated != y->replicated ? SF_COMPARE(y->replicated, x->replicated)
           : x->group != y->group           ? SF_COMPARE(x->group, y->group)
                                            : SF_COMPARE(x->first_tensor, y->first_tensor);
}

/* Takes a range for each tensor, leaves one for each buffer, and points the tensors at them. */
static size_t merge_ranges(struct sf_buffer *ranges, struct sf_manifest *manifest)
{
    sf_sort(ranges, manifest->tensor_count, sizeof *ranges, address_order);
    uint32_t count = 0;
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        struct sf_buffer next = ranges[i];
        struct sf_buffer *last = &ranges[count > 0 ? count - 1 : 0];
        uint64_t offset = (uintptr_t)next.start - (uintptr_t)last->start;
        if (count > 0 && next.device == last->device && offset < last->size) {
            last->size = sf_max(last->size, offset + next.size);
            last->stable &= next.stable;
            last->replicable &= next.replicable;
            if (last->mask != next.mask ||
                offset % manifest->tensors[next.first_tensor].tensor.item_bytes != 0)
                last->mask = 0;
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

uint64_t sf_hash_box(const struct sf_tensor *tensor)
{
    size_t size = tensor->dimensions * sizeof(int64_t);
    if (!tensor->global_shape || size == 0 ||
        memcmp(tensor->global_shape, tensor->shape, size) == 0)
        return 0;
    return sf_mix(sf_digest_of(tensor->global_shape, size).low,
                  sf_digest_of(tensor->global_offset, size).low,
                  sf_digest_of(tensor->shape, size).low) |
           1;
}

static struct sf_buffer range_of(const struct sf_tensor *given,
                                 const struct sf_stored_tensor *stored, bool watch)
{
    bool trained = given->flags & SF_TENSOR_TRAINED;
    return (struct sf_buffer){
        .start = stored->span_bytes > 0 ? given->data : NULL,
        .size = stored->span_bytes,
        .mask = trained && watch ? sf_non_finite_mask(given->dtype) : 0,
        .device = stored->span_bytes > 0 ? given->device : SF_HOST,
        .stable = stored->span_bytes > 0 && given->device != SF_HOST &&
                  given->flags & SF_TENSOR_STABLE && !(stored->tensor.flags & SF_STORED_UNSTABLE),
        .replicable = trained && stored->span_bytes >= MIN_REPLICATED_BYTES,
    };
}

static int name_order(const void *a, const void *b)
{
    const struct sf_buffer *x = a;
    const struct sf_buffer *y = b;
    return x->identity != y->identity ? SF_COMPARE(x->identity, y->identity)
                                      : SF_COMPARE(x->first_tensor, y->first_tensor);
}

/* A reader pairs the buffers that have one name by their order, so that is part of the identity. */
static void identify_buffers(struct sf_plan *plan)
{
    struct sf_buffer *end = plan->buffers + plan->manifest.buffer_count;
    for (struct sf_buffer *at = plan->buffers; at < end; at++)
        at->identity = sf_digest_of(sf_buffer_name(plan, at), strlen(sf_buffer_name(plan, at))).low;
    sf_sort(plan->buffers, plan->manifest.buffer_count, sizeof *plan->buffers, name_order);
    uint64_t name = 0, earlier = 0;
    for (struct sf_buffer *at = plan->buffers; at < end; at++) {
        earlier = at->identity == name ? earlier + 1 : 0;
        name = at->identity;
        at->identity = sf_mix(sf_mix(name, earlier, 0), at->size,
                              sf_hash_box(&plan->manifest.tensors[at->first_tensor].tensor));
    }
}

static void place_in_group(struct sf_plan *plan, const struct sf_planning *planning,
                           struct sf_buffer *buffer)
{
    uint64_t unique_bytes = buffer->size;
    for (size_t i = 0; buffer->replicable && !buffer->replicated && i < plan->group_count; i++) {
        const struct sf_replica_group *group = &planning->groups[i];
        if (plan->sharers[i].writer_count < 2 ||
            !sf_tensor_set_has_hash(&group->same, buffer->identity))
            continue;
        buffer->replicated = true;
        buffer->group = (uint8_t)i;
        unique_bytes = group->on_every_machine ? 0 : buffer->size / group->on_machine.writer_count;
    }
    plan->unique_bytes += unique_bytes;
}

static sf_status make_buffers(const struct sf_state *state, const struct sf_planning *planning,
                              struct sf_plan *plan)
{
    struct sf_manifest *manifest = &plan->manifest;
    struct sf_buffer *ranges = plan->buffers = sf_allocate(state->tensor_count, sizeof *ranges);
    plan->given = sf_allocate(state->tensor_count, sizeof *plan->given);
    SF_CHECK_MEMORY(ranges && plan->given);
    for (uint32_t i = 0; i < state->tensor_count; i++) {
        ranges[i] =
            range_of(&state->tensors[i], &manifest->tensors[i], !planning->allow_non_finite);
        ranges[i].first_tensor = i;
        plan->given[i] = (struct sf_given_tensor){state->tensors[i].data, state->tensors[i].flags};
    }
    size_t count = manifest->buffer_count = merge_ranges(ranges, manifest);
    identify_buffers(plan);
    for (size_t i = 0; i < count; i++)
        place_in_group(plan, planning, &ranges[i]);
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

static size_t choose_slot_bytes(const struct sf_plan *plan, uint64_t limit_bytes)
{
    uint64_t staged_bytes = 0;
    for (const struct sf_buffer *at = plan->buffers;
         at < plan->buffers + plan->manifest.buffer_count; at++)
        staged_bytes += at->size / (at->replicated ? plan->sharers[at->group].writer_count : 1);
    size_t size = MIN_SLOT_BYTES;
    while (size < MAX_SLOT_BYTES &&
           2 * size * MIN_SLOTS_WANTED <= sf_min(staged_bytes, limit_bytes))
        size *= 2;
    return size;
}

static sf_status make_chunks(struct sf_plan *plan)
{
    struct sf_manifest *manifest = &plan->manifest;
    SF_TRY(sf_manifest_number_chunks(manifest));
    if (manifest->chunk_count > SF_MAX_CHUNKS)
        return sf_fail(SF_INVALID,
                       "the state passes the limit of 32 TiB. Check the tensors' shapes");
    SF_TRY(sf_manifest_allocate_chunks(manifest));
    plan->sources = sf_allocate(manifest->chunk_count, sizeof *plan->sources);
    SF_CHECK_MEMORY(plan->sources);
    size_t number = 0;
    for (uint32_t i = 0; i < manifest->buffer_count; i++) {
        const struct sf_buffer *buffer = &plan->buffers[i];
        for (uint64_t at = 0; at < buffer->size; at += SF_CHUNK_BYTES, number++) {
            plan->sources[number] = (struct sf_source){.data = buffer->start + at, .buffer = i};
            manifest->chunks[number].stored_bytes =
                (uint32_t)sf_min(SF_CHUNK_BYTES, buffer->size - at);
        }
    }
    return SF_OK;
}

static sf_status fill(struct sf_plan *plan, const struct sf_state *state,
                      const struct sf_planning *planning)
{
    for (size_t i = 0; i < plan->group_count; i++)
        plan->sharers[i] =
            plan->by_machine ? planning->groups[i].on_machine : planning->groups[i].in_job;
    SF_TRY(copy_tensors(state, planning->unstable, &plan->manifest));
    SF_TRY(make_buffers(state, planning, plan));
    SF_TRY(make_chunks(plan));
    plan->slot_bytes = planning->slot_bytes ? planning->slot_bytes
                                            : choose_slot_bytes(plan, planning->staging_limit);
    return sf_plan_lay_out(plan, planning->rank);
}

static void destroy(struct sf_plan *plan)
{
    sf_manifest_free(&plan->manifest);
    free(plan->given);
    free(plan->buffers);
    free(plan->sources);
    free(plan->blocks);
    free(plan);
}

sf_status sf_plan_build(const struct sf_state *state, const struct sf_planning *planning,
                        const struct sf_plan **built)
{
    SF_TRY(sf_check_state(state));
    struct sf_plan *plan = sf_allocate(1, sizeof *plan);
    SF_CHECK_MEMORY(plan);
    *plan = (struct sf_plan){.manifest.values = "",
                             .group_count = planning->group_count,
                             .by_machine = planning->by_machine,
                             .edition = planning->edition,
                             .references = 1};
    sf_status status = fill(plan, state, planning);
    if (status == SF_OK)
        *built = plan;
    else
        destroy(plan);
    return status;
}

const struct sf_plan *sf_plan_retain(const struct sf_plan *plan)
{
    ((struct sf_plan *)plan)->references++;
    return plan;
}

void sf_plan_release(const struct sf_plan *held)
{
    struct sf_plan *plan = (struct sf_plan *)held;
    if (plan && --plan->references == 0)
        destroy(plan);
}
