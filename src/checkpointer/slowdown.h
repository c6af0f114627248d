/* What a snapshot's background work costs training, from the times of steps with and without it. */
#pragma once

#include "base/error.h"

enum { SF_SLOWDOWNS_KEPT = 3 };

struct sf_steps {
    double steps, excess_seconds;
};

/* It starts zeroed. */
struct sf_slowdown {
    double mean, variance; /* of the recent steps with nothing under way */
    uint64_t quiet_steps;
    /* The steps beside the latest snapshot and after it, each compared with the mean before it. */
    struct sf_steps beside, after;
    double before, noise_seconds;
    double latest[SF_SLOWDOWNS_KEPT];
    uint64_t snapshots;
};

/* `seconds` leaves out the time spent in the library. */
void sf_slowdown_note_step(struct sf_slowdown *slowdown, double seconds, bool busy);

/* The median of the last three snapshots, so that one evaluation beside a save does not count. */
double sf_slowdown_seconds(const struct sf_slowdown *slowdown);
