/* Compares two stored tensors of any strides: by their digests, or else through two windows. */
#include "cli/diff.h"

#define WINDOW_BYTES (32 * SF_MIB)

/* The items that both hold. Axis 0 is the innermost, and is a run of bytes on both sides. */
struct box {
    uint64_t starts[2]; /* in each buffer */
    uint32_t axis_count;
    struct box_axis {
        uint64_t size, steps[2];
    } axes[SF_MAX_DIMENSIONS + 1];
};

static int64_t start_of(const struct sf_tensor *tensor, uint32_t i)
{
    return tensor->global_offset ? tensor->global_offset[i] : 0;
}

static int64_t overlap_start(const struct sf_tensor *a, const struct sf_tensor *b, uint32_t i)
{
    return start_of(a, i) > start_of(b, i) ? start_of(a, i) : start_of(b, i);
}

static uint64_t overlap_size(const struct sf_tensor *a, const struct sf_tensor *b, uint32_t i)
{
    uint64_t start = (uint64_t)overlap_start(a, b, i);
    uint64_t end =
        sf_min((uint64_t)(start_of(a, i) + a->shape[i]), (uint64_t)(start_of(b, i) + b->shape[i]));
    return end > start ? end - start : 0;
}

uint64_t overlap_items(const struct sf_tensor *a, const struct sf_tensor *b)
{
    uint64_t items = 1;
    for (uint32_t i = 0; items > 0 && i < a->dimensions; i++)
        items *= overlap_size(a, b, i);
    return items;
}

static struct box box_of(const struct holding *pair[2])
{
    const struct sf_tensor *a = &pair[0]->stored->tensor, *b = &pair[1]->stored->tensor;
    struct box box = {.starts = {pair[0]->stored->offset_bytes, pair[1]->stored->offset_bytes},
                      .axis_count = 1,
                      .axes = {{a->item_bytes, {1, 1}}}};
    for (uint32_t i = a->dimensions; i-- > 0;) {
        struct box_axis *inner = &box.axes[box.axis_count - 1];
        struct box_axis axis = {.size = overlap_size(a, b, i)};
        bool continues = true;
        for (int side = 0; side < 2; side++) {
            const struct sf_tensor *tensor = side ? b : a;
            axis.steps[side] = (uint64_t)tensor->strides[i] * tensor->item_bytes;
            box.starts[side] +=
                (uint64_t)(overlap_start(a, b, i) - start_of(tensor, i)) * axis.steps[side];
            continues &= axis.steps[side] == inner->size * inner->steps[side];
        }
        if (continues)
            inner->size *= axis.size;
        else if (axis.size > 1 && (axis.steps[0] > 0 || axis.steps[1] > 0))
            box.axes[box.axis_count++] = axis;
    }
    return box;
}

static bool windows_match(const struct side sides[2], const struct box *box)
{
    uint64_t indices[SF_MAX_DIMENSIONS + 1] = {0}, at[2] = {0};
    for (uint32_t i = 0; i < box->axis_count;) {
        if (memcmp(sides[0].window + at[0], sides[1].window + at[1], box->axes[0].size) != 0)
            return false;
        for (i = 1; i < box->axis_count; i++) {
            const struct box_axis *axis = &box->axes[i];
            bool wraps = ++indices[i] == axis->size;
            for (int side = 0; side < 2; side++)
                at[side] =
                    at[side] + axis->steps[side] - (wraps ? axis->size * axis->steps[side] : 0);
            if (!wraps)
                break;
            indices[i] = 0;
        }
    }
    return true;
}

static sf_status read_window(struct side *side, const struct holding *holding, uint64_t start,
                             uint64_t bytes)
{
    if (!side->window)
        SF_CHECK_MEMORY(side->window = malloc(WINDOW_BYTES));
    side->read_bytes += bytes;
    struct sf_target target = {holding->stored->buffer, start, bytes, side->window, SF_HOST};
    return sf_reader_rank_read(side->reader, holding->rank, &target, 1);
}

/* Each level halves a size, until the bytes on both sides fit in their windows. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static sf_status compare_box(struct side sides[2], const struct holding *pair[2], struct box box,
                             bool *same)
{
    uint64_t spans[2] = {1, 1}, longest = 0;
    struct box_axis *widest = box.axes;
    for (struct box_axis *axis = box.axes; axis < box.axes + box.axis_count; axis++)
        for (int side = 0; side < 2; side++) {
            uint64_t reach = (axis->size - 1) * axis->steps[side];
            spans[side] += reach;
            widest = reach > longest ? axis : widest;
            longest = sf_max(longest, reach);
        }
    if (sf_max(spans[0], spans[1]) <= WINDOW_BYTES) {
        for (int side = 0; side < 2; side++)
            SF_TRY(read_window(&sides[side], pair[side], box.starts[side], spans[side]));
        *same = windows_match(sides, &box);
        return SF_OK;
    }
    uint64_t size = widest->size, half = widest->size = size / 2;
    SF_TRY(compare_box(sides, pair, box, same));
    widest->size = size - half;
    for (int side = 0; side < 2; side++)
        box.starts[side] += half * widest->steps[side];
    return *same ? compare_box(sides, pair, box, same) : SF_OK;
}

sf_status compare_overlap(struct side sides[2], const struct holding *pair[2], bool *same)
{
    const struct sf_tensor *a = &pair[0]->stored->tensor, *b = &pair[1]->stored->tensor;
    uint64_t items = overlap_items(a, b);
    *same = true;
    if (items == 0)
        return SF_OK;
    bool same_box = items == overlap_items(a, a) && items == overlap_items(b, b);
    if (same_box && pair[0]->content == pair[1]->content)
        return SF_OK;
    /* Other digests may be of a neighbour's bytes, or of the same items in another order. */
    struct box box = box_of(pair);
    *same = !(same_box && box.axis_count == 1 && pair[0]->fills_buffer && pair[1]->fills_buffer);
    return *same ? compare_box(sides, pair, box, same) : SF_OK;
}
