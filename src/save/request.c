/* What a request contributes to its commit and its receipt. */
#include "save/request.h"

#include "base/log.h"

void sf_save_request_free(struct sf_save_request *request)
{
    sf_snapshot_close(&request->snapshot);
    free(request->values);
    free(request->reuse.known_chunks);
    free(request->tag);
    free(request->extra);
    free(request);
}

struct sf_commit sf_save_request_commit(const struct sf_save_request *request)
{
    return (struct sf_commit){.id = request->id,
                              .reason = (char *)request->reason,
                              .tag = request->tag,
                              .meta = (char *)request->meta,
                              .extra = request->extra};
}

void sf_save_request_warn_torn(const struct sf_save_request *request)
{
    sf_warn("dropped the snapshot of step %" PRId64 ": %s. It is retaken at the next step, and "
            "from now on that is copied at the call. Or call fence() before the change",
            request->id.step, sf_error_message());
}

struct sf_receipt sf_save_request_receipt(const struct sf_save_request *request)
{
    const struct sf_plan *plan = request->snapshot.plan;
    const struct sf_chunk_state *chunks = request->snapshot.chunks;
    struct sf_receipt receipt = {.replicated = sf_snapshot_digest_replicated(&request->snapshot),
                                 .bytes = plan->own_bytes};
    uint64_t count = 0;
    const struct sf_buffer *first = NULL;
    for (size_t i = 0; i < plan->manifest.chunk_count; i++) {
        const struct sf_buffer *buffer = &plan->buffers[plan->sources[i].buffer];
        count += chunks[i].non_finite;
        if (chunks[i].non_finite > 0 && (!first || buffer->first_tensor < first->first_tensor))
            first = buffer;
    }
    if (first)
        snprintf(receipt.text, sizeof receipt.text,
                 "%" PRIu64 " non-finite value%s, the first in %.300s", count, count > 1 ? "s" : "",
                 sf_buffer_name(plan, first));
    return receipt;
}
