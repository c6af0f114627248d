/* When to take a snapshot. */
#ifndef SF_SNAPSHOT_SCHEDULE_H
#define SF_SNAPSHOT_SCHEDULE_H

#include "base/error.h"

struct sf_schedule {
    uint64_t every;          /* or SF_AUTO */
    uint64_t keep_every;     /* multiples are due, or there would be none to keep; 0 for none */
    uint64_t capacity_bytes; /* of the store; 0 if unknown */
    int64_t last_step;       /* the latest that was counted, saved or not */

    uint64_t memory_every; /* or SF_AUTO; 0 for none */

    /* Of the latest durable snapshot. */
    bool any_taken;
    double taken_at;
    uint64_t bytes;

    /* Of the latest of any kind, and of the one before. */
    double kept_at, cost_seconds, earlier_cost_seconds;
};

/* What SF_AUTO leaves between snapshots; 0 for a fixed number of steps. */
double sf_schedule_interval(const struct sf_schedule *schedule);

static inline bool sf_schedule_keeps(const struct sf_schedule *schedule, int64_t step)
{
    return schedule->keep_every > 0 && (uint64_t)step % schedule->keep_every == 0;
}

/* Whether SF_AUTO would still wait. */
bool sf_schedule_is_early(const struct sf_schedule *schedule, double now);
bool sf_schedule_is_early_for_memory(const struct sf_schedule *schedule, double now);

/* For a step after last_step. Only SF_AUTO heeds `wait`. */
bool sf_schedule_due(const struct sf_schedule *schedule, int64_t step, bool wait);
bool sf_schedule_due_in_memory(const struct sf_schedule *schedule, int64_t step, bool wait);

void sf_schedule_note(struct sf_schedule *schedule, double now, bool durable, uint64_t bytes);

#endif
