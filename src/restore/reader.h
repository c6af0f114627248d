#pragma once

#include "ranks/team.h"
#include "restore/selection.h"
#include "shm/shm.h"

/* Another rank's part. Its segments are open only while it is read, as there may be thousands. */
struct sf_other_part {
    struct sf_part part;
    struct sf_contents contents;
};

struct sf_reader {
    struct sf_selection stored, in_memory;
    struct sf_selection *selection; /* the one with the newer snapshot; NULL once none is left */
    struct sf_error unstored;       /* why the store has none left */
    struct sf_error damage;         /* of the chosen snapshot */
    struct sf_ranks *ranks;         /* or NULL */
    uint64_t spare_limit;
    struct sf_name_text name;
    struct sf_snapshot_info info;
    struct sf_contents contents;
    struct sf_other_part **others; /* by rank; each NULL until it is asked for */
};

struct sf_reader_options {
    struct sf_ranks *ranks;   /* or NULL */
    struct sf_volume *volume; /* with `ranks`: the location, as this rank has it open */
    const struct sf_shm *shm; /* or NULL */
    size_t entry;
    uint64_t spare_limit;
    bool allow_non_finite;
};

sf_status sf_reader_open_with(const char *location, const struct sf_selector *selector,
                              struct sf_reader_options options, sf_reader **reader);
