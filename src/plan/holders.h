/* Which ranks hold the same part of the same tensor. Only those can be replicas of each other. */
#pragma once

#include "plan/plan.h"
#include "ranks/team.h"

/*
 * Gives each buffer a hash of the ranks that hold it, or leaves its 0 if it is this rank's alone or
 * is not replicable. Every rank must call it. `status` is this rank's so far, and unless that is
 * SF_OK, the plan and `holders` may be NULL.
 */
sf_status sf_find_holders(struct sf_ranks *ranks, struct sf_round round, sf_status status,
                          const struct sf_plan *plan, uint64_t *holders);
