/* Finds the files that a run no longer needs, and removes them in an order safe to interrupt. */
#pragma once

#include "store/policy.h"

/* Entries of the catalog: tags and commits, then manifests, data and markers. */
struct sf_removals {
    struct sf_entry *entries; /* the caller frees this, after a failure too */
    size_t count, capacity;
};

/* All commits must be loaded. The newest intact snapshot always stays; with none, all stays. */
sf_status sf_retention_plan(const struct sf_catalog *catalog, const struct sf_policy *policy,
                            struct sf_removals *removals);

/*
 * Takes the catalog that was planned from. What a snapshot or a tag has come to need since
 * then stays, and is taken off the list. Stops at the first failure, since what follows may still
 * be needed.
 */
sf_status sf_retention_apply(const struct sf_catalog *catalog, struct sf_removals *removals);

/*
 * The first phase alone, which is safe by an old listing. The other files wait for a whole prune.
 * SF_PENDING, with nothing removed, if a tag that was set by hand is involved.
 */
sf_status sf_retention_remove_commits(struct sf_catalog *catalog, const struct sf_policy *policy);

/* Sealed neighbours of one kind go together, and each kind is gone before the next is begun. */
sf_status sf_remove_entries(struct sf_volume *volume, const struct sf_entry *entries, size_t count);
