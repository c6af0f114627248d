/* Which of a run's snapshots stay. */
#pragma once

#include "store/catalog.h"

/* SF_AUTO keeps the newest few steps, and up to that many older ones that are spread over time. */
enum { SF_NEWEST_KEPT = 2, SF_OLDER_KEPT = 3 };

/* At this shortage no older snapshot is left, and the diverged ones go as well. */
enum { SF_WORST_SHORTAGE = SF_OLDER_KEPT + 1 };

struct sf_policy {
    uint64_t keep;       /* SF_AUTO, or 0 for all */
    uint64_t keep_every; /* 0 for none */
    bool remove_abandoned, remove_damaged;
    bool remove_all; /* whatever the rest says */

    /* The rest is for a job's own pruning, which nobody watches. */
    bool heeds_other_jobs; /* keep what earlier jobs wanted kept, or were the last to store */
    unsigned shortage;     /* how many of the older snapshots give way for want of space */
    struct sf_id spared;   /* a snapshot that stays in any case, unless its attempt is 0 */
    uint32_t ended_before; /* attempts below this one have ended, and will commit no more */
};

/*
 * Sets one flag for each snapshot, and `newest` to the newest intact one that stays. With none
 * intact, that is NULL and all stay. All commits must be loaded.
 */
sf_status sf_policy_choose(const struct sf_catalog *catalog, const struct sf_policy *policy,
                           bool *stays, const struct sf_commit **newest);
