/*
 * Which tensors are the same on all ranks. Their digests say so, not the wrappers around a model,
 * and each commit checks it again.
 */
#pragma once

#include "plan/plan.h"
#include "ranks/team.h"

struct sf_replicas {
    struct sf_tensor_set same;
    struct sf_tensor_set differed; /* at any time, so that a chance likeness is not relied on */
    uint64_t comparisons;
    uint64_t signature; /* of what was compared */
};

/* Of the names and sizes of the buffers that could be shared. */
uint64_t sf_replicas_signature(const struct sf_plan *plan);

/* All ranks together. It waits for the GPU. `status` is how making the plan went. */
sf_status sf_replicas_compare(struct sf_replicas *replicas, struct sf_ranks *ranks,
                              struct sf_round round, sf_status status, const struct sf_plan *plan,
                              const struct sf_streams *streams);

void sf_replicas_free(struct sf_replicas *replicas);
