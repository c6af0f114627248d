/* Audits a run's files, and repairs them if asked to. */
#include "store/run_audit.h"

#include "store/part.h"

sf_status sf_run_audit_begin(struct sf_run_audit *run_audit, struct sf_volume *volume,
                             struct sf_audit audit)
{
    *run_audit =
        (struct sf_run_audit){.volume = volume, .census = sf_volume_census(volume), .audit = audit};
    run_audit->audit.buffer = &run_audit->buffer;
    SF_TRY(sf_region_open_host(&run_audit->buffer, SF_AUDIT_BUFFER_BYTES, NULL));
    SF_TRY(sf_listing_take(volume, &run_audit->files));
    run_audit->of_file = sf_allocate(run_audit->files.count, sizeof *run_audit->of_file);
    return run_audit->of_file ? SF_OK : sf_fail_memory();
}

void sf_run_audit_end(struct sf_run_audit *run_audit)
{
    sf_region_close(&run_audit->buffer);
    sf_listing_free(&run_audit->files);
    free(run_audit->of_file);
}

static sf_status audit_file(struct sf_run_audit *run_audit, size_t number)
{
    struct sf_file_audit *file = &run_audit->of_file[number];
    if (file->audited || !run_audit->files.all[number].sealed)
        return SF_OK;
    struct sf_audit audit = run_audit->audit;
    sf_status status =
        sf_audit_segment(run_audit->volume, run_audit->files.all[number].name, &audit);
    /* It has been pruned, or else its snapshot will miss it. */
    if (status == SF_NOT_FOUND)
        return SF_OK;
    SF_TRY(status);
    file->audited = true;
    file->verdict = audit.verdict;
    run_audit->counts[audit.verdict.health]++;
    run_audit->repaired += audit.verdict.repaired;
    return SF_OK;
}

sf_status sf_run_audit_all(struct sf_run_audit *run_audit)
{
    for (size_t i = run_audit->files.count; i-- > 0;)
        SF_TRY(audit_file(run_audit, i));
    return SF_OK;
}

sf_status sf_run_audit_repair(struct sf_run_audit *run_audit)
{
    run_audit->audit.repair = true;
    SF_TRY(sf_run_audit_all(run_audit));
    return run_audit->counts[SF_SHORT] > 0
               ? SF_OK
               : sf_volume_settle(run_audit->volume, &run_audit->census);
}

static sf_status add_file(struct sf_run_audit *run_audit, struct sf_name name,
                          struct sf_verdict *verdict)
{
    const struct sf_listed_name *found =
        sf_listing_find(&run_audit->files, sf_name_format(&name).text, true);
    if (!found)
        return SF_OK;
    struct sf_file_audit *file = &run_audit->of_file[found - run_audit->files.all];
    SF_TRY(audit_file(run_audit, (size_t)(found - run_audit->files.all)));
    file->in_snapshot = true;
    sf_verdict_add(verdict, file->verdict.health, file->verdict.repaired, file->verdict.finding);
    return SF_OK;
}

/* Files that are each intact may still be empty, or another's. */
static sf_status check_fit(struct sf_volume *volume, const struct sf_commit *commit)
{
    sf_status status = SF_OK;
    for (size_t rank = 0; status == SF_OK && rank < commit->manifest_count; rank++) {
        struct sf_part part;
        if ((status = sf_part_open(volume, commit, rank, &part)) == SF_OK)
            status = sf_part_check_indexes(&part);
        sf_part_close(&part);
    }
    return status;
}

sf_status sf_run_audit_snapshot(struct sf_run_audit *run_audit, const struct sf_catalog *catalog,
                                struct sf_listed *listed, struct sf_verdict *verdict)
{
    *verdict = (struct sf_verdict){0};
    SF_TRY(sf_catalog_load(catalog, listed));
    const struct sf_commit *commit = listed->commit;
    SF_TRY(
        add_file(run_audit, (struct sf_name){.kind = SF_KIND_COMMIT, .id = listed->id}, verdict));
    for (size_t i = 1; commit && i < sf_commit_file_count(commit); i++)
        SF_TRY(add_file(run_audit, sf_commit_file(commit, i), verdict));
    if (commit && listed->status == SF_OK)
        SF_TRY(sf_catalog_blame(catalog, listed,
                                verdict->health == SF_BROKEN
                                    ? sf_fail(SF_DAMAGED, "%s", verdict->finding)
                                : run_audit->audit.shallow ? SF_OK
                                                           : check_fit(run_audit->volume, commit)));
    if (listed->status == SF_DAMAGED)
        sf_verdict_add(verdict, SF_BROKEN, 0, listed->problem);
    return SF_OK;
}

void sf_run_audit_each_stray(const struct sf_run_audit *run_audit,
                             void (*visit)(void *context, const char *name,
                                           const struct sf_verdict *verdict),
                             void *context)
{
    for (size_t i = 0; i < run_audit->files.count; i++) {
        const struct sf_file_audit *file = &run_audit->of_file[i];
        if (!file->in_snapshot && (file->verdict.health != SF_WHOLE || file->verdict.repaired > 0))
            visit(context, run_audit->files.all[i].name, &file->verdict);
    }
}

sf_status sf_check_newest_has_copies(const struct sf_catalog *catalog)
{
    struct sf_listed *newest = catalog->snapshots + catalog->snapshot_count;
    while (newest > catalog->snapshots && newest[-1].status != SF_OK)
        newest--;
    if (!catalog->volume->redundant || newest-- == catalog->snapshots)
        return SF_OK;
    struct sf_run_audit run_audit;
    struct sf_verdict verdict;
    sf_status status = sf_run_audit_begin(&run_audit, catalog->volume, (struct sf_audit){0});
    if (status == SF_OK)
        status = sf_run_audit_snapshot(&run_audit, catalog, newest, &verdict);
    sf_run_audit_end(&run_audit);
    if (status != SF_OK || verdict.health == SF_WHOLE)
        return status;
    return sf_fail(
        SF_DAMAGED,
        "nothing was removed from %s: step %" PRId64 " is %s: %s. Run `stillframe repair` first",
        catalog->volume->location, newest->id.step, sf_verdict_word(&verdict), verdict.finding);
}

const char *sf_verdict_word(const struct sf_verdict *verdict)
{
    return verdict->health == SF_BROKEN  ? "damaged"
           : verdict->health == SF_SHORT ? "degraded"
           : verdict->repaired > 0       ? "repaired"
                                         : "ok";
}
