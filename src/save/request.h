/* One snapshot, from the call until it is stored or given up. */
#pragma once

#include "save/incremental/chunk_history.h"

#include <stdatomic.h>

struct sf_order {
    struct sf_plan plan;
    struct sf_id id;
    char *tag, *extra;
    const char *reason; /* static */
    struct sf_claim claim;
    bool compress;
    bool durable;    /* it goes to the store */
    bool kept;       /* it goes to the memory tier, and any writing is done from there */
    bool may_retake; /* if it is torn, or lost by the server */
    bool prunes;
    bool may_skip; /* if the server is away */
    double called_at;
    _Atomic(struct sf_order *) *spent; /* where it goes when it is done with */
};

void sf_order_free(struct sf_order *order);

/* Leaves it for the next order to take its plan from. */
void sf_order_retire(struct sf_order *order);

/* Gives the plan's segments the order's id. */
void sf_order_name_segments(struct sf_order *order);

/* What the order itself says of its commit. */
struct sf_commit sf_order_commit(const struct sf_order *order, char *meta);

/*
 * Takes the capture's outcome. After SF_TORN it names the tensors, and learns them as `restless` if
 * copying them at the call will help; if it will not, `may_retake` is cleared.
 */
sf_status sf_order_judge(struct sf_order *order, sf_status status, struct sf_names *restless);

/* After SF_TORN from that, for an order that may be retaken. */
void sf_order_warn_torn(const struct sf_order *order);

/* Writes the index and seals the data. */
sf_status sf_order_seal(const struct sf_order *order, struct sf_segment *segment);

/* For an order that was captured whole: what it holds, and not yet where. */
struct sf_receipt sf_order_receipt(const struct sf_order *order);
