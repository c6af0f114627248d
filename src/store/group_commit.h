/*
 * One commit for many ranks. They meet in the store alone, so no thread runs a collective.
 *
 *   rank r:  data, manifest, receipt ............................. reads the verdict
 *   rank 0:  data, manifest, reads all receipts, commit, verdict
 */
#pragma once

#include "store/attempt.h"

struct sf_group_commit {
    struct sf_attempt *attempt;
    uint32_t ranks;
    double timeout_seconds;     /* for the slowest rank, once this one is done */
    bool by_supervisor;         /* the user did not choose that time */
    uint64_t stored_bytes;      /* by all ranks, for the latest commit */
    _Atomic double given_up_at; /* when this rank began to end on a failure, or 0 */

    /* A receipt that the store would not take, and that others are waiting for. */
    bool receipt_pending;
    struct sf_id pending_id;
    struct sf_receipt pending;
};

/*
 * Takes this rank's receipt, good or bad, and returns how the whole snapshot went. SF_MISMATCH
 * means that what the ranks stored once between them was not the same on all.
 */
sf_status sf_group_commit_conclude(struct sf_group_commit *group, struct sf_commit commit,
                                   const struct sf_receipt *own);

/* Does rank 0's share of that, without the verdict. */
sf_status sf_group_commit_write(struct sf_group_commit *group, struct sf_commit commit,
                                const struct sf_receipt *own);

/* Tries again to write a pending receipt. */
void sf_group_commit_retry_receipt(struct sf_group_commit *group);
