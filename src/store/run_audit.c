#include "store/run_audit.h"

#include "store/part.h"

#include <inttypes.h>

sf_status sf_checkup_begin(struct sf_checkup *checkup, struct sf_volume *volume,
                           struct sf_audit audit)
{
    *checkup =
        (struct sf_checkup){.volume = volume, .census = sf_mirror_census(volume), .audit = audit};
    checkup->audit.buffer = &checkup->buffer;
    SF_TRY(sf_region_open_host(&checkup->buffer, SF_AUDIT_BUFFER_BYTES, NULL));
    SF_TRY(sf_listing_take(volume, &checkup->files));
    checkup->of_file = sf_allocate(checkup->files.count, sizeof *checkup->of_file);
    return checkup->of_file ? SF_OK : sf_fail_memory();
}

void sf_checkup_end(struct sf_checkup *checkup)
{
    sf_region_close(&checkup->buffer);
    sf_listing_free(&checkup->files);
    free(checkup->of_file);
}

static sf_status audit_file(struct sf_checkup *checkup, size_t number)
{
    struct sf_file_checkup *file = &checkup->of_file[number];
    if (file->audited || !checkup->files.all[number].sealed)
        return SF_OK;
    struct sf_audit audit = checkup->audit;
    sf_status status = sf_audit_segment(checkup->volume, checkup->files.all[number].name, &audit);
    /* It has been pruned, or else its snapshot will miss it. */
    if (status == SF_NOT_FOUND)
        return SF_OK;
    SF_TRY(status);
    file->audited = true;
    file->verdict = audit.verdict;
    checkup->counts[audit.verdict.health]++;
    checkup->mended += audit.verdict.mended;
    return SF_OK;
}

sf_status sf_checkup_all(struct sf_checkup *checkup)
{
    for (size_t i = checkup->files.count; i-- > 0;)
        SF_TRY(audit_file(checkup, i));
    return SF_OK;
}

sf_status sf_checkup_repair(struct sf_checkup *checkup)
{
    checkup->audit.mend = true;
    SF_TRY(sf_checkup_all(checkup));
    return checkup->counts[SF_SHORT] > 0 ? SF_OK
                                         : sf_mirror_settle(checkup->volume, &checkup->census);
}

static sf_status add_file(struct sf_checkup *checkup, struct sf_name name,
                          struct sf_verdict *verdict)
{
    const struct sf_listed_name *found =
        sf_listing_find(&checkup->files, sf_name_format(&name).text, true);
    if (!found)
        return SF_OK;
    struct sf_file_checkup *file = &checkup->of_file[found - checkup->files.all];
    SF_TRY(audit_file(checkup, (size_t)(found - checkup->files.all)));
    file->in_snapshot = true;
    sf_verdict_add(verdict, file->verdict.health, file->verdict.mended, file->verdict.finding);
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

sf_status sf_checkup_snapshot(struct sf_checkup *checkup, const struct sf_catalog *catalog,
                              struct sf_listed *listed, struct sf_verdict *verdict)
{
    *verdict = (struct sf_verdict){0};
    SF_TRY(sf_catalog_load(catalog, listed));
    const struct sf_commit *commit = listed->commit;
    SF_TRY(add_file(checkup, (struct sf_name){.kind = SF_KIND_COMMIT, .id = listed->id}, verdict));
    for (size_t i = 1; commit && i < sf_commit_file_count(commit); i++)
        SF_TRY(add_file(checkup, sf_commit_file(commit, i), verdict));
    if (commit && listed->status == SF_OK)
        SF_TRY(sf_catalog_blame(catalog, listed,
                                verdict->health == SF_BROKEN
                                    ? sf_fail(SF_DAMAGED, "%s", verdict->finding)
                                : checkup->audit.shallow ? SF_OK
                                                         : check_fit(checkup->volume, commit)));
    if (listed->status == SF_DAMAGED)
        sf_verdict_add(verdict, SF_BROKEN, 0, listed->problem);
    return SF_OK;
}

void sf_checkup_each_stray(const struct sf_checkup *checkup,
                           void (*visit)(void *context, const char *name,
                                         const struct sf_verdict *verdict),
                           void *context)
{
    for (size_t i = 0; i < checkup->files.count; i++) {
        const struct sf_file_checkup *file = &checkup->of_file[i];
        if (!file->in_snapshot && (file->verdict.health != SF_WHOLE || file->verdict.mended > 0))
            visit(context, checkup->files.all[i].name, &file->verdict);
    }
}

sf_status sf_check_newest_has_copies(const struct sf_catalog *catalog)
{
    struct sf_listed *newest = catalog->snapshots + catalog->snapshot_count;
    while (newest > catalog->snapshots && newest[-1].status != SF_OK)
        newest--;
    if (!catalog->volume->redundant || newest-- == catalog->snapshots)
        return SF_OK;
    struct sf_checkup checkup;
    struct sf_verdict verdict;
    sf_status status = sf_checkup_begin(&checkup, catalog->volume, (struct sf_audit){0});
    if (status == SF_OK)
        status = sf_checkup_snapshot(&checkup, catalog, newest, &verdict);
    sf_checkup_end(&checkup);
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
           : verdict->mended > 0         ? "repaired"
                                         : "ok";
}
