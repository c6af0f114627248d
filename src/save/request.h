/* One snapshot, from the call until it is stored or given up. */
#pragma once

#include "save/incremental/chunk_history.h"

#include <stdatomic.h>

struct sf_save_request {
    struct sf_plan plan;
    struct sf_id id;
    char *tag, *extra;
    const char *reason; /* static */
    struct sf_reuse_plan reuse;
    bool compress;
    bool durable;    /* it goes to the store */
    bool kept;       /* it goes to the memory tier, and any writing is done from there */
    bool may_retake; /* if it is torn, or lost by the server */
    bool prunes;
    bool may_skip; /* if the server is away */
    double called_at;
    _Atomic(struct sf_save_request *) *spent; /* where it goes when it is done with */
};

void sf_save_request_free(struct sf_save_request *request);

/* Leaves it for the next order to take its plan from. */
void sf_save_request_retire(struct sf_save_request *request);

/* Gives the plan's segments the order's id. */
void sf_save_request_name_segments(struct sf_save_request *request);

/* What the order itself says of its commit. */
struct sf_commit sf_save_request_commit(const struct sf_save_request *request, char *meta);

/*
 * Takes the capture's outcome. After SF_TORN it names the tensors, and learns them as `unstable` if
 * copying them at the call will help; if it will not, `may_retake` is cleared.
 */
sf_status sf_save_request_judge(struct sf_save_request *request, sf_status status,
                                struct sf_tensor_set *unstable);

/* After SF_TORN from that, for an order that may be retaken. */
void sf_save_request_warn_torn(const struct sf_save_request *request);

/* Writes the index and seals the data. */
sf_status sf_save_request_seal(const struct sf_save_request *request, struct sf_segment *segment);

/* For an order that was captured whole: what it holds, and not yet where. */
struct sf_receipt sf_save_request_receipt(const struct sf_save_request *request);
