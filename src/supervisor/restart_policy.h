/*
 * The restart policy: how far the tries have got, whether another is worth making, and what a
 * restart has cost.
 */
#pragma once

#include "shm/shm.h"

struct sf_step_time {
    int64_t step; /* or -1 */
    double at;
};

struct sf_restart_policy {
    int64_t best[SF_RANK_ENTRIES]; /* the highest step that each entry has counted, or -1 */
    unsigned vain_tries;           /* in a row */
    bool has_stepped;              /* the job has, though perhaps before this machine joined it */

    /* The entry that steps most in this try, and its first and latest steps. */
    size_t lead;
    struct sf_step_time first, latest;

    /* The same for the last failed try that made a step. */
    size_t failed_lead;
    struct sf_step_time failed;
    double seconds_per_step;
};

struct sf_resumption {
    int64_t step;
    int64_t lost_steps;  /* -1 if the job has not stepped since this machine joined it */
    double lost_seconds; /* since the last step before the failure, and the steps to do again */
    enum sf_source_of_restore source;
};

void sf_restart_policy_init(struct sf_restart_policy *policy, double now);

/* Call it whenever an entry has stepped. */
void sf_restart_policy_note_step(struct sf_restart_policy *policy,
                                 const struct sf_rank_entry *entries, double now);

void sf_restart_policy_note_failure(struct sf_restart_policy *policy,
                                    const struct sf_rank_entry *entries);

/* The highest step of all tries that have failed, or -1. */
int64_t sf_restart_policy_best(const struct sf_restart_policy *policy);

/* How long to wait before the next try. Returns false if there should be none. */
bool sf_restart_policy_plan_restart(const struct sf_restart_policy *policy, double *delay_seconds);

/* Returns false until the job has restored. */
bool sf_restart_policy_find_resumption(const struct sf_restart_policy *policy,
                                       const struct sf_rank_entry *entries, double now,
                                       struct sf_resumption *resumption);
