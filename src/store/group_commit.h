/*
 * One commit for many ranks. They meet in the store alone, so no thread runs a collective.
 *
 *   rank r:  data, manifest, receipt ............................. reads the verdict
 *   rank 0:  data, manifest, reads all receipts, commit, verdict
 */
#pragma once

#include "store/attempt.h"

struct sf_joint {
    struct sf_attempt *attempt;
    uint32_t ranks;
    double timeout_seconds; /* for the slowest rank, once this one is done */
    uint64_t stored_bytes;  /* by all ranks, for the latest commit */

    /* A receipt that the store would not take, and that others are waiting for. */
    bool owes;
    struct sf_id owed_for;
    struct sf_receipt owed;
};

/*
 * Takes this rank's receipt, good or bad, and returns how the whole snapshot went. SF_MISMATCH
 * means that what the ranks stored once between them was not the same on all.
 */
sf_status sf_joint_conclude(struct sf_joint *joint, struct sf_commit commit,
                            const struct sf_receipt *own);

/* Rank 0's share of that, without the verdict. */
sf_status sf_joint_commit(struct sf_joint *joint, struct sf_commit commit,
                          const struct sf_receipt *own);

/* Tries again to write what is owed. */
void sf_joint_pay(struct sf_joint *joint);
