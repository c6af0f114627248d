#include "save/request.h"

#include "base/log.h"

#include <inttypes.h>
#include <stdio.h>

enum { TORN_NAMES_SHOWN = 3 };

void sf_order_free(struct sf_order *order)
{
    if (!order)
        return;
    sf_plan_free(&order->plan);
    free(order->claim.heirlooms);
    free(order->tag);
    free(order->extra);
    free(order);
}

void sf_order_retire(struct sf_order *order)
{
    sf_order_free(atomic_exchange(order->spent, order));
}

void sf_order_name_segments(struct sf_order *order)
{
    struct sf_manifest *manifest = &order->plan.manifest;
    for (size_t i = 0; i < manifest->segment_count; i++)
        manifest->segments[i].id = order->id;
}

struct sf_commit sf_order_commit(const struct sf_order *order, char *meta)
{
    return (struct sf_commit){.id = order->id,
                              .reason = (char *)order->reason,
                              .tag = order->tag,
                              .meta = meta,
                              .extra = order->extra};
}

/* Flags and names the tensors that were torn. Returns whether copying them at the call can help. */
static bool blame_tensors(struct sf_plan *plan)
{
    struct sf_manifest *manifest = &plan->manifest;
    bool curable = true;
    for (size_t i = 0; i < manifest->chunk_count; i++) {
        if (!plan->sources[i].torn)
            continue;
        curable &= plan->buffers[plan->sources[i].buffer].stable;
        plan->sources[manifest->first_chunk[plan->sources[i].buffer]].torn = true;
    }
    size_t count = 0;
    sf_error_set("%s", "");
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        struct sf_stored_tensor *stored = &manifest->tensors[i];
        if (stored->span_bytes == 0 || !plan->sources[manifest->first_chunk[stored->buffer]].torn)
            continue;
        stored->tensor.flags |= SF_STORED_RESTLESS;
        if (count++ < TORN_NAMES_SHOWN)
            sf_error_append("%s%.250s", count > 1 ? ", " : "", stored->tensor.name);
    }
    if (count > TORN_NAMES_SHOWN)
        sf_error_append(" and %zu more", count - TORN_NAMES_SHOWN);
    return curable;
}

sf_status sf_order_judge(struct sf_order *order, sf_status status, struct sf_names *restless)
{
    if (status != SF_TORN)
        return status;
    order->may_retake &= blame_tensors(&order->plan);
    if (!order->may_retake) {
        sf_error_append(
            " changed during the call. Wait for other streams and threads before it; if "
            "there are none, test the GPU and the host's memory");
        return SF_TORN;
    }
    sf_error_append(" changed before the optimizer step");
    SF_TRY(sf_names_add_restless(restless, &order->plan.manifest));
    return SF_TORN;
}

void sf_order_warn_torn(const struct sf_order *order)
{
    sf_warn("dropped the snapshot of step %" PRId64 ": %s. It is retaken at the next step, and "
            "from now on that is copied at the call. Or call fence() before the change",
            order->id.step, sf_error_message());
}

sf_status sf_order_seal(const struct sf_order *order, struct sf_segment *segment)
{
    struct sf_index index;
    SF_TRY(sf_plan_index(&order->plan, &index));
    sf_status status = sf_index_seal(segment, &index);
    free(index.chunks);
    return status;
}

struct sf_receipt sf_order_receipt(const struct sf_order *order)
{
    const struct sf_plan *plan = &order->plan;
    struct sf_receipt receipt = {.shared = sf_plan_digest_shared(plan), .bytes = plan->own_bytes};
    uint64_t count = 0;
    const struct sf_buffer *first = NULL;
    for (size_t i = 0; i < plan->manifest.chunk_count; i++) {
        const struct sf_buffer *buffer = &plan->buffers[plan->sources[i].buffer];
        count += plan->sources[i].non_finite;
        if (plan->sources[i].non_finite > 0 &&
            (!first || buffer->first_tensor < first->first_tensor))
            first = buffer;
    }
    if (first)
        snprintf(receipt.text, sizeof receipt.text,
                 "%" PRIu64 " non-finite value%s, the first in %.300s", count, count > 1 ? "s" : "",
                 sf_buffer_name(plan, first));
    return receipt;
}
