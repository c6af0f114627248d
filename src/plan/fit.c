/*
 * Tells whether a plan still fits a state. The GPU idles while one is built, and from step to step
 * little changes.
 */
#include "plan/plan.h"
#include "store/tensor.h"

static bool same_list(const int64_t *a, const int64_t *b, uint32_t length)
{
    return a && b ? memcmp(a, b, length * sizeof *a) == 0 : !a == !b || length == 0;
}

static bool same_tensor(const struct sf_tensor *given, const struct sf_tensor *kept,
                        const struct sf_given_tensor *before)
{
    if (given->data != before->data || given->flags != before->flags ||
        given->device != kept->device || given->item_bytes != kept->item_bytes ||
        given->dimensions != kept->dimensions || !given->name || !given->dtype ||
        !given->global_shape != !kept->global_shape ||
        !same_list(given->shape, kept->shape, kept->dimensions))
        return false;
    int64_t strides[SF_MAX_DIMENSIONS];
    sf_tensor_strides(given, strides);
    return same_list(strides, kept->strides, kept->dimensions) &&
           same_list(given->global_shape, kept->global_shape, kept->dimensions) &&
           same_list(given->global_offset, kept->global_offset, kept->dimensions) &&
           strcmp(given->name, kept->name) == 0 && strcmp(given->dtype, kept->dtype) == 0;
}

bool sf_plan_fits(const struct sf_plan *plan, const struct sf_state *state,
                  const struct sf_planning *planning)
{
    bool fits = state && state->tensors && state->tensor_count == plan->manifest.tensor_count &&
                planning->edition == plan->edition &&
                (planning->slot_bytes == 0 || planning->slot_bytes == plan->slot_bytes) &&
                planning->by_machine == plan->by_machine;
    for (size_t i = 0; fits && i < state->tensor_count; i++)
        fits = same_tensor(&state->tensors[i], &plan->manifest.tensors[i].tensor, &plan->given[i]);
    return fits;
}
