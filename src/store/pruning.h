/* A job's own pruning: before its first write, after each commit, and when space runs short. */
#pragma once

#include "store/attempt.h"

/* These only warn of a failure, since the job can save all the same. */

/* Straight after sf_attempt_begin(): removes what a job that was killed had yet to remove. */
void sf_prune_leftovers(struct sf_attempt *attempt);

/* Straight after a commit that succeeded. */
void sf_prune_after_commit(struct sf_attempt *attempt);

/* Before a snapshot: removes what may give way, until one more like the newest would fit. */
void sf_prune_to_fit(struct sf_attempt *attempt);

/* After a write has found no space, on any rank: removes all of that. True if some may have gone.
 */
bool sf_prune_for_space(struct sf_attempt *attempt);

/* Whether the run is so large that the files of pruned snapshots wait for a later prune. */
bool sf_prune_may_lag(const struct sf_attempt *attempt);

/* Removes those files. */
void sf_prune_at_close(struct sf_attempt *attempt);
