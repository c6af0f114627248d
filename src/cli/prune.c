/* `stillframe prune`: removes snapshots by hand. */
#include "cli/cli.h"
#include "store/lease.h"
#include "store/retention.h"
#include "store/verify.h"

/* Nothing is removed on the strength of a newest snapshot that has not been read. */
static sf_status verify_first(struct sf_catalog *catalog, bool all)
{
    uint64_t bytes;
    SF_TRY(measure_selection(catalog, &(struct sf_selector){.step = -1}, &bytes));
    struct sf_listed *newest = &catalog->snapshots[catalog->snapshot_count - 1];
    if (!all && newest->commit)
        bytes = newest->commit->stored_bytes + newest->commit->bytes_by_cause[SF_UNCHANGED];
    struct progress_bar bar;
    struct sf_progress progress = progress_start(&bar, "verifying", bytes);
    bool any_intact = false;
    for (struct sf_listed *listed = all ? catalog->snapshots : newest; listed <= newest; listed++) {
        sf_status status = sf_verify(catalog, listed, progress);
        progress_clear(&bar);
        SF_TRY(status);
        any_intact |= listed->status == SF_OK;
    }
    if (any_intact)
        return SF_OK;
    return sf_fail(
        SF_DAMAGED, "nothing was removed from %s: step %" PRId64 " cannot be used: %s. %s",
        catalog->volume->location, newest->id.step, newest->problem,
        all ? "No snapshot is intact; copy one back" : "Add --damaged to remove what is damaged");
}

static sf_status check_no_job(struct sf_catalog *catalog)
{
    sf_status status = sf_lease_check_free(&(struct sf_lease){0}, catalog);
    if (status != SF_SUPERSEDED)
        return status;
    return sf_fail(SF_EXISTS, "nothing was removed from %s: a job is writing there. Stop it first",
                   catalog->volume->location);
}

static uint64_t size_of(struct sf_volume *volume, const struct sf_entry *entry)
{
    struct sf_segment *segment = NULL;
    bool opened = entry->sealed &&
                  volume->ops->open(volume, sf_name_format(&entry->name).text, &segment) == SF_OK;
    uint64_t size = opened ? segment->size : 0;
    sf_segment_close(segment);
    return size;
}

static sf_status report(const struct arguments *arguments, const struct sf_removals *removals,
                        uint64_t bytes)
{
    bool dry_run = arguments->given & OPTION_DRY_RUN;
    bool as_json = arguments->given & OPTION_JSON;
    json_t *steps = json_array();
    json_t *segments = json_array();
    for (size_t i = 0; i < removals->count; i++) {
        const struct sf_entry *entry = &removals->entries[i];
        json_array_append_new(segments, json_string(sf_name_format(&entry->name).text));
        if (entry->name.kind != SF_KIND_COMMIT || !entry->sealed)
            continue;
        json_array_append_new(steps, json_integer(entry->name.id.step));
        if (!as_json)
            printf("%s step %" PRId64 " of attempt %" PRIu32 "\n",
                   dry_run ? "would remove" : "removed", entry->name.id.step,
                   entry->name.id.attempt);
    }
    json_t *json = json_pack("{sb so so sI}", "dry_run", (int)dry_run, "steps", steps, "segments",
                             segments, "bytes", (json_int_t)bytes);
    if (as_json)
        return print_json(json);
    json_decref(json);
    if (removals->count == 0)
        printf("nothing to remove%s\n",
               arguments->keep ? "" : "; --keep N removes older snapshots");
    else
        printf("%s %s\n", dry_run ? "would free" : "freed", sf_format_bytes(bytes).text);
    return SF_OK;
}

static sf_status run(const struct arguments *arguments, struct sf_catalog *catalog, bool *damaged)
{
    struct sf_policy policy = {.keep = arguments->keep,
                               .keep_every = arguments->keep_every,
                               .remove_abandoned = arguments->given & OPTION_ABANDONED,
                               .remove_damaged = arguments->given & OPTION_DAMAGED,
                               .remove_all = arguments->given & OPTION_ALL};
    *damaged = false;
    if (policy.remove_all) {
        SF_TRY(check_no_job(catalog));
    } else {
        /* Both read it. Only the second sees every copy, but it checks columns, and not chunks. */
        SF_TRY(verify_first(catalog, policy.remove_damaged));
        SF_TRY(sf_check_newest_has_copies(catalog));
    }
    struct sf_removals removals;
    sf_status status = sf_retention_plan(catalog, &policy, &removals);
    uint64_t bytes = 0;
    for (size_t i = 0; status == SF_OK && i < removals.count; i++)
        bytes += size_of(catalog->volume, &removals.entries[i]);
    if (status == SF_OK && !(arguments->given & OPTION_DRY_RUN))
        status = sf_retention_apply(catalog, &removals);
    if (status == SF_OK)
        status = report(arguments, &removals, bytes);
    free(removals.entries);
    return status;
}

const struct command prune_command = {
    .name = "prune",
    .operands = "LOCATION",
    .summary = "Remove old snapshots, and what interrupted saves left",
    .details = "The newest snapshot is verified first, and stays unless --all is given.",
    .least_operands = 1,
    .most_operands = 1,
    .options = OPTION_KEEP | OPTION_KEEP_EVERY | OPTION_ABANDONED | OPTION_DAMAGED | OPTION_ALL |
               OPTION_DRY_RUN,
    .run = run,
};
