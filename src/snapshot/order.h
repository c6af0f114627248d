/* One snapshot, from the call until it is stored or given up. */
#ifndef SF_SNAPSHOT_ORDER_H
#define SF_SNAPSHOT_ORDER_H

#include "snapshot/plan.h"
#include "store/commit.h"
#include "store/receipt.h"

#include <stdatomic.h>

struct sf_order {
    struct sf_plan plan;
    struct sf_id id; /* with attempt 0, the writer names it */
    char *tag, *extra;
    bool durable;    /* it goes to the store */
    bool kept;       /* it goes to the memory tier, and any writing is done from there */
    bool may_retake; /* if it is torn, or lost by the server */
    bool may_skip;   /* if the server is away */
    double called_at;
    _Atomic(struct sf_order *) *spent; /* where it goes when it is done with */
};

void sf_order_free(struct sf_order *order);

/* Leaves it for the next order to take its plan from. */
void sf_order_retire(struct sf_order *order);

/* Gives the plan's segments the order's id, and returns the name of this rank's own. */
struct sf_name_text sf_order_name_segments(struct sf_order *order);

/*
 * Takes the capture's outcome. After SF_TORN it names the tensors, and learns them as `restless` if
 * copying them at the call will help; if it will not, `may_retake` is cleared.
 */
sf_status sf_order_judge(struct sf_order *order, sf_status status, struct sf_names *restless);

/* After SF_TORN from that, for an order that may be retaken. */
void sf_order_warn_torn(const struct sf_order *order);

/* Writes the index and seals the data. */
sf_status sf_order_seal(const struct sf_order *order, struct sf_segment *segment);

/* For an order that was captured whole: all but what the manifest adds. */
struct sf_receipt sf_order_receipt(const struct sf_order *order);

#endif
