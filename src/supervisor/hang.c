/* The limits on a job's silence, which grow with the gaps that it has shown between steps. */
#include "supervisor/hang.h"

#define HOUR 3600.0

/* Nothing tells a deadlock from a wait for an evaluation or an upload on another machine. */
#define LEAST_IDLE (HOUR / 2)

/* The job is looked at far more often than this, unless the supervisor itself was suspended. */
#define LONGEST_LOOK 1.0

/* Work pays off idleness at this rate, so a logger that wakes now and then hides no hang. */
#define WORK_WEIGHT 4.0

enum { MOST_DOUBLINGS = 6 };

static double larger(double a, double b)
{
    return a > b ? a : b;
}

void sf_hang_restart(struct sf_hang_watch *watch, bool in_vain)
{
    watch->doublings += in_vain && watch->doublings < MOST_DOUBLINGS;
    watch->has_stepped = watch->was_training = false;
    watch->quiet = watch->idle = watch->frozen = 0;
}

static void learn_gap(struct sf_hang_watch *watch)
{
    double gap = watch->quiet;
    if (!watch->was_training) {
        watch->longest_start = larger(watch->longest_start, gap);
    } else {
        /* One evaluation among short steps is the longest gap, and hardly moves the typical. */
        double typical = watch->typical_gap, capped = gap < 2 * typical ? gap : 2 * typical;
        watch->typical_gap = typical > 0 ? typical + (capped - typical) / 8 : gap;
        watch->longest_gap = larger(watch->longest_gap, gap);
    }
    watch->has_stepped = true;
    watch->quiet = watch->idle = 0;
}

static enum sf_hang judge_training(const struct sf_hang_watch *watch, double patience)
{
    if (watch->fixed_limit > 0)
        return watch->quiet > watch->fixed_limit ? SF_HUNG_OVERDUE : SF_NOT_HUNG;
    double usual = larger(20 * watch->typical_gap, 3 * watch->longest_gap);
    /* Until a gap has been seen, the wait for the first step is the only measure. */
    if (watch->typical_gap == 0)
        usual = 3 * watch->longest_start;
    if (watch->idle > patience * larger(LEAST_IDLE, usual))
        return SF_HUNG_IDLE;
    if (watch->quiet > patience * larger(larger(HOUR, usual), 20 * watch->longest_gap))
        return SF_HUNG_BUSY;
    return SF_NOT_HUNG;
}

/* Judges a job before its first step, or after its last checkpointer has closed. */
static enum sf_hang judge_waiting(const struct sf_hang_watch *watch, double patience)
{
    double longest = larger(watch->longest_start, watch->longest_gap);
    if (watch->quiet <= watch->fixed_limit)
        return SF_NOT_HUNG;
    bool restarting = !watch->has_stepped && watch->longest_start > 0;
    double least_idle = restarting && watch->fixed_limit > 0 ? watch->fixed_limit : LEAST_IDLE;
    if (watch->idle > patience * larger(least_idle, 3 * longest))
        return SF_HUNG_IDLE;
    /* Nothing says how long a first start, or the work after training, may compute. */
    if (restarting && watch->quiet > patience * larger(2 * HOUR, 20 * longest))
        return SF_HUNG_BUSY;
    return SF_NOT_HUNG;
}

enum sf_hang sf_hang_judge(struct sf_hang_watch *watch, const struct sf_observation *seen)
{
    double seconds = seen->seconds > LONGEST_LOOK || seen->debugged ? 0 : seen->seconds;
    watch->quiet += seconds;
    watch->idle = larger(0, watch->idle + (seen->working ? -WORK_WEIGHT * seconds : seconds));
    watch->frozen = seen->frozen ? watch->frozen + seconds : 0;
    if (seen->stepped)
        learn_gap(watch);
    watch->was_training = seen->training;

    double patience = 1U << watch->doublings;
    double frozen_limit = patience * larger(5, 20 * watch->typical_gap);
    if (watch->frozen > (watch->fixed_limit > 0 ? watch->fixed_limit : frozen_limit))
        return SF_HUNG_FROZEN;
    enum sf_hang hang = seen->training || seen->stopping ? judge_training(watch, patience)
                                                         : judge_waiting(watch, patience);
    return hang && seen->frozen ? SF_HUNG_FROZEN : hang;
}
