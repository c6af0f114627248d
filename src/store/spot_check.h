/*
 * How a job that retains many snapshots commits without listing them. It looks up the few names
 * that matter, which shows either that all is well or that it must list after all.
 *
 * A successor seals the marker after this job's, and then lists. A prune removes this job's holder
 * file before that marker. This job commits, and then looks for the marker and for its holder file,
 * in that order. So either it sees that it has a successor, or that one sees its commit.
 */
#pragma once

#include "store/catalog.h"

/* With no more snapshots than this, a listing costs no more than looking names up. */
enum { SF_FEW_SNAPSHOTS = 8 };

/*
 * `holder` is the job's own file, which a listing with no later attempt has shown. SF_OK if the job
 * has no successor, and the commit's bases and files are there: all but its own unless `written`.
 * `commit` may be NULL. SF_PENDING means to list.
 */
sf_status sf_spot_check(const struct sf_catalog *catalog, const struct sf_name *holder,
                        const struct sf_commit *commit, bool written);

/*
 * For a job that has sealed marker `number` and then listed. Where numbers were skipped, it seals
 * the marker that an earlier job looks for. Then it sets `any`, and the caller must list again.
 */
sf_status sf_fence_holders(const struct sf_catalog *catalog, uint32_t number, bool *any);
