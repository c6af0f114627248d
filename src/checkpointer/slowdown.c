/* Compares the steps that run beside a snapshot with those that do not. */
#include "checkpointer/slowdown.h"

#include "base/system.h"

#include <math.h>

enum { STEPS_REMEMBERED = 16, FEWEST_QUIET_STEPS = 4 };
#define DEVIATIONS_OF_NOISE 2.0

/* The mean is uncertain too, and its error counts once for each step that is compared with it. */
static double noise_of(const struct sf_slowdown *self, double steps)
{
    double in_mean = sf_earlier((double)self->quiet_steps, 2 * STEPS_REMEMBERED - 1);
    return DEVIATIONS_OF_NOISE * sqrt(self->variance * (steps + steps * steps / in_mean));
}

/* If the steps afterwards are slow too, the snapshot was not the cause. */
static void conclude(struct sf_slowdown *self)
{
    double drift = sf_later(0, self->after.excess_seconds / self->after.steps);
    double excess = self->beside.excess_seconds - drift * self->beside.steps;
    self->latest[self->snapshots++ % SF_SLOWDOWNS_KEPT] = excess > self->noise_seconds ? excess : 0;
    self->beside = self->after = (struct sf_steps){0};
}

static void extend(struct sf_steps *stretch, double seconds, double usual)
{
    /* A step that takes more than twice as long was doing something else, such as an evaluation. */
    stretch->excess_seconds += sf_earlier(seconds - usual, usual);
    stretch->steps++;
}

void sf_slowdown_note_step(struct sf_slowdown *self, double seconds, bool busy)
{
    if (self->after.steps >= (busy ? 1 : STEPS_REMEMBERED))
        conclude(self);
    if (busy && self->quiet_steps >= FEWEST_QUIET_STEPS) {
        extend(&self->beside, seconds, self->before = self->mean);
        self->noise_seconds = noise_of(self, self->beside.steps);
    }
    if (busy)
        return;
    if (self->beside.steps > 0)
        extend(&self->after, seconds, self->before);
    double excess = seconds - self->mean;
    double weight = 1 / sf_earlier((double)++self->quiet_steps, STEPS_REMEMBERED);
    self->mean += weight * excess;
    self->variance = (1 - weight) * (self->variance + weight * excess * excess);
}

double sf_slowdown_seconds(const struct sf_slowdown *self)
{
    const double *of = self->latest;
    return sf_later(sf_earlier(of[0], of[1]), sf_earlier(sf_later(of[0], of[1]), of[2]));
}
