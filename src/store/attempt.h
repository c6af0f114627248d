/* One job's turn at writing a run. It ends, for good, when a later attempt appears. */
#ifndef SF_STORE_ATTEMPT_H
#define SF_STORE_ATTEMPT_H

#include "store/manifest.h"
#include "store/retention.h"

/* The history that a job continues. Zeroed, it means starting over. */
struct sf_origin {
    bool resumed;
    struct sf_id id;
    struct sf_gap *gaps;
    size_t gap_count;
};

/* `commit` may be NULL, which frees the origin and zeroes it. */
sf_status sf_origin_set(struct sf_origin *origin, const struct sf_commit *commit);

/* Start with {.catalog.volume = ...}. */
struct sf_attempt {
    struct sf_catalog catalog;
    struct sf_origin origin;
    bool follow_newest; /* take the origin from the store: the newest step that is no later */
    struct sf_id last;  /* attempt 0 until the first write */
    uint64_t run;
    bool unfinished; /* the last snapshot was not committed, and may have left files */
};

/* Names the next snapshot. The first call takes the attempt's number from the store. */
sf_status sf_attempt_next(struct sf_attempt *attempt, int64_t step, struct sf_id *id);

/*
 * Writes the manifest and then the commit, for data that is already sealed. `commit` brings the id,
 * the tag, the notes and the data's stored size. SF_OK means that it may be reported durable.
 */
sf_status sf_attempt_commit(struct sf_attempt *attempt, const struct sf_manifest *manifest,
                            struct sf_commit commit);

/* After a failure: removes what exists of the snapshot. Returns SF_SUPERSEDED if that is why. */
sf_status sf_attempt_discard(struct sf_attempt *attempt, struct sf_id id);

/* Only straight after a commit that succeeded. */
sf_status sf_attempt_prune(struct sf_attempt *attempt, const struct sf_policy *policy);

/* Records that the run has had a snapshot, unless the catalog shows that it is recorded. */
sf_status sf_mark_committed(struct sf_catalog *catalog, uint32_t attempt);

void sf_attempt_free(struct sf_attempt *attempt);

#endif
