#include "snapshot/slowdown.h"

#include "base/system.h"

#include <math.h>

enum { STEPS_REMEMBERED = 16, FEWEST_QUIET_STEPS = 4 };
#define DEVIATIONS_OF_NOISE 2.0

static void conclude(struct sf_slowdown *self)
{
    double noise = DEVIATIONS_OF_NOISE * sqrt(self->variance * (double)self->busy_steps);
    self->latest[self->snapshots++ % SF_SLOWDOWNS_KEPT] =
        self->excess_seconds > noise ? self->excess_seconds : 0;
    self->excess_seconds = 0;
    self->busy_steps = 0;
}

void sf_slowdown_note_step(struct sf_slowdown *self, double seconds, bool busy)
{
    double excess = seconds - self->mean;
    if (busy && self->quiet_steps >= FEWEST_QUIET_STEPS) {
        /* What takes longer still is some other work. */
        self->excess_seconds += sf_earlier(excess, self->mean);
        self->busy_steps++;
    }
    if (busy)
        return;
    if (self->busy_steps > 0)
        conclude(self);
    double weight = 1 / sf_earlier((double)++self->quiet_steps, STEPS_REMEMBERED);
    self->mean += weight * excess;
    self->variance = (1 - weight) * (self->variance + weight * excess * excess);
}

double sf_slowdown_seconds(const struct sf_slowdown *self)
{
    const double *of = self->latest;
    return sf_later(sf_earlier(of[0], of[1]), sf_earlier(sf_later(of[0], of[1]), of[2]));
}
