/* When to take a snapshot. */
#pragma once

#include "checkpointer/slowdown.h"
#include "save/writer.h"

struct sf_schedule {
    uint64_t every;        /* or SF_AUTO, as it is when `every_seconds` is set */
    double every_seconds;  /* or 0 */
    uint64_t keep_every;   /* its multiples are always due; 0 for none */
    uint64_t memory_every; /* or SF_AUTO; 0 for none */
    double overhead;       /* 0 for the default */
    uint64_t daily_bytes;  /* 0 for no limit */
    bool daily_bytes_given;
    bool metered; /* the store charges for each request */
    bool spreads; /* adds random jitter; only one rank does, or the largest of many would win */

    int64_t last_step; /* the latest that was counted, saved or not */
    struct sf_store_load store;
    struct sf_slowdown slowdown, copy_slowdown; /* the second is by copies to the next machine */

    /* These are of the latest durable snapshot. Before the first, `taken_at` is the job's start. */
    bool any_taken;
    double taken_at;
    double spread; /* from 0 to 1 */

    /* These are of the latest snapshot of either kind, and of the one before it. */
    double kept_at, cost_seconds, earlier_cost_seconds;
};

struct sf_interval {
    double seconds; /* 0 for a fixed number of steps */
    const char *reason;
    double longest_seconds; /* if the server stays crowded */
};

struct sf_interval sf_schedule_interval(const struct sf_schedule *schedule);

static inline bool sf_schedule_keeps(const struct sf_schedule *schedule, int64_t step)
{
    return schedule->keep_every > 0 && (uint64_t)step % schedule->keep_every == 0;
}

/* Whether the automatic schedule would still wait. */
bool sf_schedule_is_early(const struct sf_schedule *schedule, double now);
bool sf_schedule_is_early_for_memory(const struct sf_schedule *schedule, double now);

/* For the supervisor. `step_seconds` is the time of the latest step. */
double sf_schedule_rest_between_copies(const struct sf_schedule *schedule, double step_seconds);

/* Whether a step after last_step is due. `wait` holds back only the automatic schedule. */
bool sf_schedule_due(const struct sf_schedule *schedule, int64_t step, bool wait);
bool sf_schedule_due_in_memory(const struct sf_schedule *schedule, int64_t step, bool wait);

void sf_schedule_note(struct sf_schedule *schedule, double now, bool durable);
