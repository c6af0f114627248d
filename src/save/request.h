/* A request to save: one snapshot, from the call until it is stored or given up. */
#pragma once

#include "capture/block_source.h"
#include "save/incremental/chunk_history.h"

struct sf_save_request {
    struct sf_snapshot snapshot;
    struct sf_block_source *source; /* where the store's writer gets the blocks */
    struct sf_id id;
    char *values, *tag, *extra;
    const char *meta, *reason; /* borrowed */
    struct sf_reuse_plan reuse;
    bool durable;  /* it goes to the store */
    bool prunes;   /* older snapshots may be removed for it */
    bool may_skip; /* it is dropped if the store is away */
    double called_at;
};

void sf_save_request_free(struct sf_save_request *request);

/* The fields of its commit that the request alone decides. */
struct sf_commit sf_save_request_commit(const struct sf_save_request *request);

/* For a snapshot that was captured whole: what it holds, but not yet where it is stored. */
struct sf_receipt sf_save_request_receipt(const struct sf_save_request *request);

/* Warns that the snapshot is retaken, with this thread's SF_TORN message as the cause. */
void sf_save_request_warn_torn(const struct sf_save_request *request);
