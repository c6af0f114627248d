/*
 * A receipt: how one rank's part of a snapshot went. Rank 0's comes last, and is the verdict on the
 * whole. Only the job that writes them reads them.
 */
#pragma once

#include "store/commit.h"

enum { SF_RECEIPT_TEXT_BYTES = 1024, SF_MAX_RANK_SEGMENTS = 18 };

struct sf_receipt {
    sf_status status;
    /* The failure; or with SF_OK, what has turned non-finite, or "". */
    char text[SF_RECEIPT_TEXT_BYTES];
    struct sf_digest manifest;
    struct sf_digest replicated; /* the ranks' add up to zero if their replicas agree */
    uint64_t tensor_count, bytes, stored_bytes;
    uint64_t bytes_by_cause[SF_CAUSES];
    struct sf_name segments[SF_MAX_RANK_SEGMENTS]; /* this rank's, old and new */
    size_t segment_count;
    struct sf_id base; /* the snapshot that has the old ones; of attempt 0 if there are none */
};

/* Adds the receipt's counts to the commit's. */
void sf_receipt_count(const struct sf_receipt *receipt, struct sf_commit *commit);

/* Records this thread's failure, unless `status` is SF_OK. */
void sf_receipt_fail(struct sf_receipt *receipt, sf_status status);

struct sf_name sf_receipt_name(struct sf_id id, uint32_t rank);

sf_status sf_receipt_write(struct sf_volume *volume, struct sf_id id, uint32_t rank,
                           const struct sf_receipt *receipt);
sf_status sf_receipt_read(struct sf_volume *volume, struct sf_id id, uint32_t rank,
                          struct sf_receipt *receipt);
sf_status sf_receipt_parse(const struct sf_lookup *found, struct sf_id id, uint32_t rank,
                           struct sf_receipt *receipt);

/*
 * A draft holds rank 0's receipt and what it would commit, so that another machine can finish the
 * snapshot. It is named as a receipt, and is pruned as one.
 */
static inline struct sf_name sf_draft_name(struct sf_id id)
{
    return sf_receipt_name(id, UINT32_MAX);
}

sf_status sf_draft_write(struct sf_volume *volume, const struct sf_commit *commit,
                         const struct sf_receipt *receipt);
sf_status sf_draft_read(struct sf_volume *volume, struct sf_id id, struct sf_commit **commit,
                        struct sf_receipt *receipt);
