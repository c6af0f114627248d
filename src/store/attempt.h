/* One job's turn at writing a run. It ends, for good, when a later attempt appears. */
#pragma once

#include "store/manifest.h"
#include "store/receipt.h"
#include "store/retention.h"

/* The history that a job continues. Zeroed, it means starting over. */
struct sf_origin {
    bool resumed;
    struct sf_id id;
    int64_t began_ms;
    struct sf_gap *gaps;
    size_t gap_count;
};

/* `commit` may be NULL, which frees the origin and zeroes it. */
sf_status sf_origin_set(struct sf_origin *origin, const struct sf_commit *commit);

/* Start with {.catalog.volume = ...}. */
struct sf_attempt {
    struct sf_catalog catalog;
    struct sf_origin origin;
    bool follow_newest;     /* take the origin from the store: the newest step that is no later */
    struct sf_id last;      /* attempt 0 until the first write */
    struct sf_id confirmed; /* its latest commit that is sure not to be taken back */
    uint64_t run;
    /* If `watchful`, an attempt past `seen` means that this job slept while its successor began. */
    bool watchful;
    uint32_t seen;
    struct sf_id newest_seen;
    uint64_t keep, keep_every; /* as in a policy */
    uint32_t rank;             /* only rank 0 begins an attempt, commits and removes */
    bool unfinished;           /* the last snapshot was not committed, and may have left files */
    bool in_doubt; /* its commit stands, but a prune may have been about to take its older data */

    /* For rank 0 of a run with many snapshots. */
    bool leased;           /* the holder's file of its attempt is its own */
    struct sf_name holder; /* that file, once a listing has shown it */
    bool unlisted;         /* its latest commit was checked without a listing */
    size_t unswept; /* since the last whole prune: saves, or commits removed if those are more */
};

/* Notes which attempts there are now, as the job reads its run or starts over. */
sf_status sf_attempt_look(struct sf_attempt *attempt);

/* Gives the next number as last listed, or SF_SUPERSEDED if another job has come first. */
sf_status sf_attempt_choose(const struct sf_attempt *attempt, uint32_t *number);

/*
 * Takes that number in the store, and sets `last`. `step` is the first to be saved. After
 * SF_EXISTS, list the store and choose again.
 */
sf_status sf_attempt_begin(struct sf_attempt *attempt, uint32_t number, int64_t step);

/* Makes way for a snapshot that the caller has named, within the attempt. */
sf_status sf_attempt_start(struct sf_attempt *attempt, struct sf_id id);

/* SF_SUPERSEDED if a later attempt has begun. On rank 0 it lists the store again. */
sf_status sf_attempt_check_standing(struct sf_attempt *attempt);

/* The same on rank 0 without a listing. SF_PENDING if the run is small, or anything is in doubt. */
sf_status sf_attempt_spot_check(const struct sf_attempt *attempt);

/* Whether that commit is there: on rank 0 as last seen, and on the others now. */
bool sf_attempt_sees(const struct sf_attempt *attempt, struct sf_id id);

/* Fills in the run, the time and the history. `origin` holds text that the commit points to. */
void sf_attempt_describe(const struct sf_attempt *attempt, struct sf_commit *commit,
                         struct sf_name_text *origin);

/* Writes a rank's manifest, and adds it and its data segments to the receipt. */
sf_status sf_manifest_write(struct sf_volume *volume, const struct sf_manifest *manifest,
                            struct sf_id id, uint32_t rank, struct sf_receipt *receipt);

/* Makes `commit` name that one manifest, through `link`, and borrow from the receipt. */
void sf_commit_one_part(struct sf_commit *commit, uint32_t rank, struct sf_receipt *receipt,
                        struct sf_manifest_link *link);

/* Writes a commit, all of whose files are sealed. SF_OK means that it may be reported durable. */
sf_status sf_attempt_seal(struct sf_attempt *attempt, const struct sf_commit *commit);

/* For a job of one process: the manifest, and then the commit. */
sf_status sf_attempt_commit(struct sf_attempt *attempt, const struct sf_manifest *manifest,
                            struct sf_commit commit, struct sf_receipt *receipt);

/* After a failure: removes what exists of the snapshot. Returns SF_SUPERSEDED if that is why. */
sf_status sf_attempt_discard(struct sf_attempt *attempt, struct sf_id id);

/* Records that the run has had a snapshot, or renews the time of that record. */
sf_status sf_mark_committed(struct sf_catalog *catalog, uint32_t attempt);

void sf_attempt_free(struct sf_attempt *attempt);
