/*
 * Which tensors are replicated, that is, the same on all the ranks that hold them. Their digests
 * decide that, and not the wrappers around a model. Each commit checks it again.
 */
#pragma once

#include "plan/plan.h"
#include "ranks/team.h"

struct sf_replicas {
    struct sf_replica_group groups[SF_MAX_REPLICA_GROUPS];
    size_t group_count;
    /* At any comparison, so that a chance likeness is not relied on. */
    struct sf_tensor_set differed;
    uint64_t comparisons;
    uint64_t signature; /* of what was compared */
};

/* A hash of the identities of the buffers that could be replicated. */
uint64_t sf_replicas_signature(const struct sf_plan *plan);

/* Every rank must call it, and it waits for the GPU. `status` says how building the plan went. */
sf_status sf_replicas_compare(struct sf_replicas *replicas, struct sf_ranks *ranks,
                              struct sf_round round, sf_status status, const struct sf_plan *plan,
                              const struct sf_streams *streams);

void sf_replicas_free(struct sf_replicas *replicas);
