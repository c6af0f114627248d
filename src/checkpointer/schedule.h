/* When to take a snapshot. */
#pragma once

#include "checkpointer/slowdown.h"
#include "save/writer.h"

struct sf_schedule {
    uint64_t every;        /* or SF_AUTO, which it is with `every_seconds` too */
    double every_seconds;  /* or 0 */
    uint64_t keep_every;   /* multiples are due, or there would be none to keep; 0 for none */
    uint64_t memory_every; /* or SF_AUTO; 0 for none */
    double overhead;       /* 0 for the default */
    uint64_t daily_bytes;  /* 0 for no limit */
    bool daily_bytes_given;
    bool spreads; /* on one rank only, or the slowest of many would always set the time */

    int64_t last_step; /* the latest that was counted, saved or not */
    struct sf_store_load store;
    struct sf_slowdown slowdown;

    /* Of the latest durable snapshot; before the first, `taken_at` is the job's start. */
    bool any_taken;
    double taken_at;
    double spread; /* from 0 to 1 */

    /* Of the latest of any kind, and of the one before. */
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

/* Whether SF_AUTO would still wait. */
bool sf_schedule_is_early(const struct sf_schedule *schedule, double now);
bool sf_schedule_is_early_for_memory(const struct sf_schedule *schedule, double now);

/* For a step after last_step. Only SF_AUTO heeds `wait`. */
bool sf_schedule_due(const struct sf_schedule *schedule, int64_t step, bool wait);
bool sf_schedule_due_in_memory(const struct sf_schedule *schedule, int64_t step, bool wait);

void sf_schedule_note(struct sf_schedule *schedule, double now, bool durable);
