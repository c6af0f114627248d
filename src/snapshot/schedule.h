/* When to take a snapshot. */
#ifndef SF_SNAPSHOT_SCHEDULE_H
#define SF_SNAPSHOT_SCHEDULE_H

#include "base/error.h"

struct sf_schedule {
    uint64_t every;          /* or SF_AUTO */
    uint64_t keep_every;     /* multiples are due, or there would be none to keep; 0 for none */
    uint64_t capacity_bytes; /* of the store; 0 if unknown */
    int64_t last_step;       /* the latest that was counted, saved or not */

    /* Of the latest snapshot. */
    bool any_taken;
    double taken_at, cost_seconds;
    uint64_t bytes;
};

/* What SF_AUTO leaves between snapshots; 0 for a fixed number of steps. */
double sf_schedule_interval(const struct sf_schedule *schedule);

static inline bool sf_schedule_keeps(const struct sf_schedule *schedule, int64_t step)
{
    return schedule->keep_every > 0 && (uint64_t)step % schedule->keep_every == 0;
}

/* For a step after last_step. */
bool sf_schedule_due(const struct sf_schedule *schedule, int64_t step, double now, bool store_busy);

#endif
