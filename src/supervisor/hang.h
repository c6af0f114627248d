/* Decides whether a job hangs. It reads no clock and no process: it is told what was seen. */
#pragma once

#include <stdbool.h>

enum sf_hang {
    SF_NOT_HUNG,
    SF_HUNG_FROZEN,  /* a rank stayed in the stopped state */
    SF_HUNG_IDLE,    /* no step, and no work */
    SF_HUNG_BUSY,    /* no step, though it computes */
    SF_HUNG_OVERDUE, /* no step within the fixed limit */
};

/* What was seen since the last look. */
struct sf_observation {
    double seconds;
    bool stepped;
    bool training; /* a checkpointer that has stepped is open */
    bool stopping; /* the job has been asked to end */
    bool working, frozen, debugged;
};

/* Starts as zeros. All times are in seconds. */
struct sf_hang_watch {
    double fixed_limit; /* or 0 */

    /* Kept across restarts. */
    double typical_gap, longest_gap, longest_start;
    unsigned doublings;

    bool has_stepped, was_training;
    double quiet, idle, frozen;
};

/* Call it before each restart. `in_vain` says that the job hung without getting any further. */
void sf_hang_restart(struct sf_hang_watch *watch, bool in_vain);

enum sf_hang sf_hang_judge(struct sf_hang_watch *watch, const struct sf_observation *seen);
