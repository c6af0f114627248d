#include "save/request.h"

#include "base/log.h"

#include <inttypes.h>
#include <stdio.h>

enum { TORN_NAMES_SHOWN = 3 };

void sf_save_request_free(struct sf_save_request *request)
{
    if (!request)
        return;
    sf_plan_free(&request->plan);
    free(request->reuse.known_chunks);
    free(request->tag);
    free(request->extra);
    free(request);
}

void sf_save_request_retire(struct sf_save_request *request)
{
    sf_save_request_free(atomic_exchange(request->spent, request));
}

void sf_save_request_name_segments(struct sf_save_request *request)
{
    struct sf_manifest *manifest = &request->plan.manifest;
    for (size_t i = 0; i < manifest->segment_count; i++)
        manifest->segments[i].id = request->id;
}

struct sf_commit sf_save_request_commit(const struct sf_save_request *request, char *meta)
{
    return (struct sf_commit){.id = request->id,
                              .reason = (char *)request->reason,
                              .tag = request->tag,
                              .meta = meta,
                              .extra = request->extra};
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
        stored->tensor.flags |= SF_STORED_UNSTABLE;
        if (count++ < TORN_NAMES_SHOWN)
            sf_error_append("%s%.250s", count > 1 ? ", " : "", stored->tensor.name);
    }
    if (count > TORN_NAMES_SHOWN)
        sf_error_append(" and %zu more", count - TORN_NAMES_SHOWN);
    return curable;
}

sf_status sf_save_request_judge(struct sf_save_request *request, sf_status status,
                                struct sf_tensor_set *unstable)
{
    if (status != SF_TORN)
        return status;
    request->may_retake &= blame_tensors(&request->plan);
    if (!request->may_retake) {
        sf_error_append(
            " changed during the call. Wait for other streams and threads before it; if "
            "there are none, test the GPU and the host's memory");
        return SF_TORN;
    }
    sf_error_append(" changed before the optimizer step");
    SF_TRY(sf_tensor_set_add_unstable(unstable, &request->plan.manifest));
    return SF_TORN;
}

void sf_save_request_warn_torn(const struct sf_save_request *request)
{
    sf_warn("dropped the snapshot of step %" PRId64 ": %s. It is retaken at the next step, and "
            "from now on that is copied at the call. Or call fence() before the change",
            request->id.step, sf_error_message());
}

sf_status sf_save_request_seal(const struct sf_save_request *request, struct sf_segment *segment)
{
    struct sf_index index;
    SF_TRY(sf_plan_index(&request->plan, &index));
    sf_status status = sf_index_seal(segment, &index);
    free(index.chunks);
    return status;
}

struct sf_receipt sf_save_request_receipt(const struct sf_save_request *request)
{
    const struct sf_plan *plan = &request->plan;
    struct sf_receipt receipt = {.replicated = sf_plan_digest_replicated(plan),
                                 .bytes = plan->own_bytes};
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
