/* The reader behind sf_reader. It selects one snapshot from the store and from any faster tiers,
 * and all ranks select the same. */
#pragma once

#include "ranks/team.h"
#include "restore/selection.h"

/* A place besides the store that may hold a recent snapshot. */
struct sf_tier {
    /* Lists the tier's snapshots that continue the run in `store` and that this job can read. */
    sf_status (*list)(void *context, const struct sf_catalog *store, struct sf_catalog *usable);
    void *context;
    bool has_all_parts; /* and not only this rank's: it is on other machines */
};

enum { SF_STORE_TIER = 0, SF_MAX_TIERS = 4 };

/* Another rank's part. Its segments are open only while it is read, as there may be thousands. */
struct sf_other_part {
    struct sf_part part;
    struct sf_contents contents;
};

struct sf_reader {
    struct sf_selection
        tiers[SF_MAX_TIERS];        /* the newest snapshot left in each, the store's first */
    struct sf_selection *selection; /* the newest of those; NULL once none is left */
    bool has_all_parts[SF_MAX_TIERS];
    bool from_peers;          /* some rank reads the selection from another machine */
    struct sf_error unstored; /* why the store has none left */
    struct sf_error damage;   /* of the selected snapshot */
    struct sf_ranks *ranks;   /* or NULL */
    uint64_t spare_limit;
    struct sf_read_ahead *ahead; /* in this rank's part of the selection; or NULL */
    struct sf_name_text name;
    struct sf_snapshot_info info;
    struct sf_contents contents;
    struct sf_other_part **others; /* by rank; each is NULL until it is asked for */
};

struct sf_reader_options {
    struct sf_ranks *ranks;          /* or NULL */
    struct sf_volume *volume;        /* with `ranks`: the location, as this rank has it open */
    const struct sf_catalog *listed; /* on rank 0: what it has just found there; or NULL */
    const struct sf_tier *tiers;     /* with `ranks`: fewer than SF_MAX_TIERS, the fastest last */
    size_t tier_count;
    uint64_t spare_limit;
    bool allow_non_finite;
};

sf_status sf_reader_open_with(const char *location, const struct sf_selector *selector,
                              struct sf_reader_options options, sf_reader **reader);

/* For a caller that will want all of this rank's part. `memory_bytes` is what the rank may use. */
void sf_reader_read_ahead(sf_reader *reader, uint64_t memory_bytes);
