/* Checks tensors' shapes and strides, and measures their spans. */
#include "store/tensor.h"

#include "store/commit.h"
#include "store/manifest.h"

void sf_tensor_strides(const struct sf_tensor *tensor, int64_t *strides)
{
    uint64_t row_major = 1;
    for (uint32_t i = tensor->dimensions; i-- > 0;) {
        strides[i] = tensor->strides ? tensor->strides[i] : (int64_t)(row_major & INT64_MAX);
        row_major *= sf_max((uint64_t)tensor->shape[i], 1);
    }
}

const char *sf_tensor_span(const struct sf_tensor *tensor, uint64_t *span)
{
    if (tensor->dimensions > SF_MAX_DIMENSIONS)
        return "it has more than 64 dimensions";
    if (tensor->dimensions > 0 && !tensor->shape)
        return "it has no shape";
    if (tensor->item_bytes == 0)
        return "its items have no size";
    if (tensor->device < SF_HOST || tensor->device >= SF_MAX_DEVICES)
        return "its device is neither the host nor one of 64 GPUs";
    if (!tensor->global_shape != !tensor->global_offset)
        return "it has only one of global_shape and global_offset";

    int64_t strides[SF_MAX_DIMENSIONS];
    sf_tensor_strides(tensor, strides);
    bool empty = false;
    bool overflow = false;
    uint64_t items = 1;
    uint64_t extent = 1;
    for (uint32_t i = 0; i < tensor->dimensions; i++) {
        int64_t size = tensor->shape[i];
        if (size < 0 || strides[i] < 0)
            return "a size or a stride is negative";
        if (tensor->global_shape &&
            (tensor->global_offset[i] < 0 || tensor->global_shape[i] < size ||
             tensor->global_offset[i] > tensor->global_shape[i] - size))
            return "it lies outside its global shape";
        empty |= size == 0;
        uint64_t reach;
        overflow |= __builtin_mul_overflow(sf_max((uint64_t)size, 1) - 1, strides[i], &reach);
        overflow |= __builtin_add_overflow(extent, reach, &extent);
        overflow |= __builtin_mul_overflow(items, sf_max((uint64_t)size, 1), &items);
    }
    if (overflow || items > INT64_MAX || extent > SF_MAX_SPAN_BYTES / tensor->item_bytes)
        return "it is larger than 256 TiB";
    *span = empty ? 0 : extent * tensor->item_bytes;
    return NULL;
}

static const char *fault_of(const struct sf_tensor *tensor)
{
    if (!tensor->name || strlen(tensor->name) > SF_MAX_NAME_BYTES)
        return "its name is missing or longer than 4096 bytes";
    if (!tensor->dtype || strlen(tensor->dtype) > SF_MAX_DTYPE_BYTES)
        return "its dtype is missing or longer than 4096 bytes";
    uint64_t span = 0;
    const char *fault = sf_tensor_span(tensor, &span);
    return !fault && span > 0 && !tensor->data ? "it has no memory" : fault;
}

sf_status sf_check_state(const struct sf_state *state)
{
    if (!state || (state->tensor_count > 0 && !state->tensors))
        return sf_fail(SF_INVALID, "the state or its tensors are NULL. Describe the state");
    if (state->tensor_count > SF_MAX_TENSORS)
        return sf_fail(SF_INVALID, "the state has %zu tensors, and the limit is %d. Stack some",
                       state->tensor_count, SF_MAX_TENSORS);
    if (state->values && strlen(state->values) > SF_MAX_VALUES_BYTES)
        return sf_fail(SF_INVALID, "the state's plain values pass the limit of 1 GiB. Keep bulk "
                                   "data in tensors");
    for (size_t i = 0; i < state->tensor_count; i++) {
        const struct sf_tensor *tensor = &state->tensors[i];
        const char *fault = fault_of(tensor);
        if (fault)
            return sf_fail(SF_INVALID, "cannot use tensor %zu (%.200s): %s. Fix it or leave it out",
                           i, tensor->name ? tensor->name : "", fault);
    }
    return sf_check_note("extra", state->extra);
}

struct sf_tensor_text sf_tensor_format(const struct sf_tensor *tensor)
{
    enum { ROOM_FOR_ONE_MORE = 32 };
    struct sf_tensor_text out;
    size_t at = (size_t)snprintf(out.text, sizeof out.text, "%.64s[", tensor->dtype);
    uint32_t i = 0;
    for (; i < tensor->dimensions && at + ROOM_FOR_ONE_MORE < sizeof out.text; i++)
        at += (size_t)snprintf(out.text + at, sizeof out.text - at, "%s%" PRId64, i ? ", " : "",
                               tensor->shape[i]);
    snprintf(out.text + at, sizeof out.text - at, i < tensor->dimensions ? ", ...]" : "]");
    return out;
}
