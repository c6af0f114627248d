/* How far the tries have got: whether another is worth making, and what a restart has cost. */
#pragma once

#include "shm/shm.h"

struct sf_mark {
    int64_t step; /* or -1 */
    double at;
};

struct sf_ledger {
    int64_t best[SF_SEATS]; /* the highest step that each seat has counted, or -1 */
    unsigned vain_tries;    /* in a row */

    /* The seat that steps most in this try, and its first and latest steps. */
    size_t lead;
    struct sf_mark first, latest;

    /* The same of the last try that stepped. */
    size_t fallen_lead;
    struct sf_mark fallen;
    double seconds_per_step;
};

struct sf_resumption {
    int64_t step, lost_steps;
    double lost_seconds; /* since the last step before the failure, and the steps to do again */
    bool from_memory;
};

void sf_ledger_init(struct sf_ledger *ledger, double now);

/* Whenever a seat has stepped. */
void sf_ledger_note_step(struct sf_ledger *ledger, const struct sf_seat *seats, double now);

void sf_ledger_note_failure(struct sf_ledger *ledger, const struct sf_seat *seats);

/* The highest step of all tries that have failed, or -1. */
int64_t sf_ledger_best(const struct sf_ledger *ledger);

/* How long to wait before the next try. Returns false if there should be none. */
bool sf_ledger_plan_restart(const struct sf_ledger *ledger, double *delay_seconds);

/* Returns false until the job has restored. */
bool sf_ledger_find_resumption(const struct sf_ledger *ledger, const struct sf_seat *seats,
                               double now, struct sf_resumption *resumption);
