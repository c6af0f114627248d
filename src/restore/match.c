/* Finds each of the caller's tensors in the snapshot, and says how the two differ. */
#include "restore/match.h"

#include "store/tensor.h"

enum { DIFFERENCES_SHOWN = 8 };

struct candidate {
    const char *name;
    const struct sf_stored_tensor *stored;
    bool used;
};

static int name_order(const void *a, const void *b)
{
    return strcmp(((const struct candidate *)a)->name, ((const struct candidate *)b)->name);
}

static int address_order(const void *a, const void *b)
{
    const struct sf_target *x = a;
    const struct sf_target *y = b;
    return x->device != y->device ? SF_COMPARE(x->device, y->device)
                                  : SF_COMPARE((uintptr_t)x->data, (uintptr_t)y->data);
}

/* Starts a line of the message, if there is room for one more. */
static bool differs(size_t *count, const char *name)
{
    bool shown = (*count)++ < DIFFERENCES_SHOWN;
    if (shown)
        sf_error_append("\n  %.200s: ", name);
    return shown;
}

static bool same_shape(const struct sf_tensor *a, const struct sf_tensor *b)
{
    bool same = strcmp(a->dtype, b->dtype) == 0 && a->item_bytes == b->item_bytes &&
                a->dimensions == b->dimensions;
    for (uint32_t i = 0; same && i < a->dimensions; i++)
        same = a->shape[i] == b->shape[i] && (!a->global_offset || !b->global_offset ||
                                              a->global_offset[i] == b->global_offset[i]);
    return same;
}

/* A tensor is read in one piece, so its items must lie as they do in the snapshot, with no gaps. */
static bool same_dense_layout(const struct sf_tensor *live, const struct sf_stored_tensor *stored)
{
    int64_t strides[SF_MAX_DIMENSIONS];
    sf_tensor_strides(live, strides);
    bool same = true;
    uint64_t items = 1;
    for (uint32_t i = 0; i < live->dimensions; i++) {
        same &= live->shape[i] == 1 || strides[i] == stored->tensor.strides[i];
        items *= strides[i] == 0 ? 1 : (uint64_t)live->shape[i];
    }
    return stored->span_bytes == 0 || (same && stored->span_bytes / live->item_bytes <= items);
}

static void pair(const struct sf_tensor *live, struct candidate *found, size_t *count,
                 struct sf_target *target)
{
    if (!found || found->used) {
        if (differs(count, live->name))
            sf_error_append(found ? "is given twice" : "is not in the snapshot");
        return;
    }
    found->used = true;
    const struct sf_stored_tensor *stored = found->stored;
    if (!same_shape(live, &stored->tensor)) {
        if (differs(count, live->name))
            sf_error_append("is %s here, and %s in the snapshot", sf_tensor_format(live).text,
                            sf_tensor_format(&stored->tensor).text);
    } else if (!same_dense_layout(live, stored)) {
        if (differs(count, live->name))
            sf_error_append("has gaps, or other strides than in the snapshot");
    } else {
        *target = (struct sf_target){stored->buffer, stored->offset_bytes, stored->span_bytes,
                                     live->data, live->device};
    }
}

static bool ties_agree(struct sf_target *targets, size_t count)
{
    sf_sort(targets, count, sizeof *targets, address_order);
    const struct sf_target *furthest = NULL;
    for (const struct sf_target *next = targets; next < targets + count; next++) {
        if (next->size_bytes == 0)
            continue;
        uint64_t distance = furthest ? (uintptr_t)next->data - (uintptr_t)furthest->data : 0;
        bool overlaps =
            furthest && next->device == furthest->device && distance < furthest->size_bytes;
        if (overlaps && (next->buffer != furthest->buffer ||
                         next->offset_bytes != furthest->offset_bytes + distance))
            return false;
        if (!overlaps || distance + next->size_bytes > furthest->size_bytes)
            furthest = next;
    }
    return true;
}

sf_status sf_match(const struct sf_state *state, const struct sf_contents *contents,
                   struct sf_target *targets)
{
    size_t stored_count = contents->tensor_count;
    struct candidate *candidates = sf_allocate(stored_count, sizeof *candidates);
    SF_CHECK_MEMORY(candidates);
    for (size_t i = 0; i < stored_count; i++)
        candidates[i] =
            (struct candidate){contents->tensors[i].tensor.name, &contents->tensors[i], false};
    sf_sort(candidates, stored_count, sizeof *candidates, name_order);

    size_t count = 0;
    sf_error_set("the state does not match step %" PRId64 ", so nothing was read from it:",
                 contents->info->step);
    for (size_t i = 0; i < state->tensor_count; i++) {
        struct candidate key = {.name = state->tensors[i].name};
        pair(&state->tensors[i], sf_find(&key, candidates, stored_count, sizeof key, name_order),
             &count, &targets[i]);
    }
    for (size_t i = 0; i < stored_count; i++)
        if (!candidates[i].used && differs(&count, candidates[i].name))
            sf_error_append("is only in the snapshot");
    free(candidates);
    if (count == 0 && !ties_agree(targets, state->tensor_count) && differs(&count, "some tensors"))
        sf_error_append("share memory here, and not in the snapshot");
    if (count > DIFFERENCES_SHOWN)
        sf_error_append("\n  and %zu more", count - DIFFERENCES_SHOWN);
    sf_error_append("\nDescribe the state as it was saved, or read parts with sf_reader_read()");
    return count == 0 ? SF_OK : SF_MISMATCH;
}
