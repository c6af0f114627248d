/* Auditing a run's files, each once, and saying what that means for each snapshot. */
#pragma once

#include "store/catalog.h"
#include "volume/audit.h"
#include "volume/listing.h"

struct sf_run_audit {
    struct sf_volume *volume;
    struct sf_census census; /* before the listing */
    struct sf_audit audit;
    struct sf_region buffer;
    struct sf_listing files;
    struct sf_file_audit {
        bool audited, in_snapshot;
        struct sf_verdict verdict;
    } * of_file;
    uint64_t counts[SF_BROKEN + 1], repaired; /* of files by health, and of copies made */
};

/* `audit` needs no buffer. End it after a failure too. */
sf_status sf_run_audit_begin(struct sf_run_audit *run_audit, struct sf_volume *volume,
                             struct sf_audit audit);
void sf_run_audit_end(struct sf_run_audit *run_audit);

/* Audits every file, the latest steps first. */
sf_status sf_run_audit_all(struct sf_run_audit *run_audit);

/* The same, with repairs. If all files then have their copies, the volume is told so. */
sf_status sf_run_audit_repair(struct sf_run_audit *run_audit);

/* Audits those of its files that have not been. One that is broken makes `listed` damaged. */
sf_status sf_run_audit_snapshot(struct sf_run_audit *run_audit, const struct sf_catalog *catalog,
                                struct sf_listed *listed, struct sf_verdict *verdict);

/* Visits the audited files that no snapshot has claimed, and of which there is something to say. */
void sf_run_audit_each_stray(const struct sf_run_audit *run_audit,
                             void (*visit)(void *context, const char *name,
                                           const struct sf_verdict *verdict),
                             void *context);

/* For pruning, with all loaded: a save that was cut off may have left one copy of its commit. */
sf_status sf_check_newest_has_copies(const struct sf_catalog *catalog);

/* "ok", "repaired", "degraded" or "damaged". */
const char *sf_verdict_word(const struct sf_verdict *verdict);
