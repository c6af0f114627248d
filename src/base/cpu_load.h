/* How many cores stand idle that this process could use. */
#pragma once

#include "base/memory.h"

struct sf_cpu_sample {
    double at;
    double idle_seconds; /* so far, of the cores that this thread may run on */
    double quota_cores;  /* of its most limited cgroup; or 0 */
    double used_seconds; /* so far, by that cgroup */
};

/* /proc and /sys are read below `root`. */
struct sf_cpu_sample sf_cpu_sample_under(const char *root);

static inline struct sf_cpu_sample sf_cpu_sample(void)
{
    return sf_cpu_sample_under("");
}

/* An equal share of the cores that were idle between two samples. 0 if the system does not say. */
double sf_idle_cores(const struct sf_cpu_sample *before, const struct sf_cpu_sample *after,
                     struct sf_neighbours neighbours);
