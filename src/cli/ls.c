/* `stillframe ls`: lists a run's snapshots, or the runs below a location. */
#include "cli/cli.h"
#include "store/tags.h"
#include "volume/remote/remote.h"

/* Why the snapshot stored most of the bytes that it added. */
static const char *why(const struct sf_snapshot_info *info)
{
    uint64_t most =
        sf_max(info->changed_bytes, sf_max(info->second_copy_bytes, info->rewritten_bytes));
    return most == 0                         ? "-"
           : most == info->changed_bytes     ? "changed"
           : most == info->second_copy_bytes ? "second copy"
                                             : "rewritten";
}

static void print_row(const struct sf_catalog *catalog, const struct sf_listed *listed)
{
    struct sf_name_text name;
    struct sf_snapshot_info info = sf_catalog_info(catalog, listed, &name);
    printf("%10" PRId64 "  %7" PRIu64 "  %-20s  %9s  %9s  %-11s  %s", info.step, info.attempt,
           format_time(info.time_ms).text, listed->commit ? sf_format_bytes(info.bytes).text : "-",
           listed->commit ? sf_format_bytes(info.stored_bytes).text : "-", why(&info), info.status);
    if (info.abandoned)
        fputs(", abandoned", stdout);
    size_t cursor = 0;
    for (const char *tag; (tag = sf_tags_next(catalog, listed, &cursor));) {
        fputs(", tag ", stdout);
        print_text(stdout, tag);
    }
    if (info.problem) {
        fputs(": ", stdout);
        print_text(stdout, info.problem);
    }
    putchar('\n');
}

static sf_status list_snapshots(const struct arguments *arguments, struct sf_catalog *catalog,
                                bool *damaged)
{
    SF_TRY(sf_catalog_check_for_losses(catalog));
    SF_TRY(sf_catalog_load_all(catalog));
    *damaged |= warn_of_damaged_tags(catalog);
    bool as_json = arguments->given & OPTION_JSON;
    json_t *rows = as_json ? json_array() : NULL;
    if (!as_json && catalog->snapshot_count == 0)
        puts("no snapshots");
    else if (!as_json)
        printf("%10s  %7s  %-20s  %9s  %9s  %-11s  %s\n", "STEP", "ATTEMPT", "TIME", "SIZE",
               "ADDED", "WHY", "STATUS");
    for (size_t i = 0; i < catalog->snapshot_count; i++) {
        const struct sf_listed *listed = &catalog->snapshots[i];
        *damaged |= listed->status == SF_DAMAGED;
        if (listed->status == SF_NOT_FOUND)
            continue;
        if (as_json)
            json_array_append_new(rows, snapshot_json(catalog, listed));
        else
            print_row(catalog, listed);
    }
    return as_json ? print_json(rows) : SF_OK;
}

/* Where the location is no run and has none below it, the answer is the one for a run. */
static sf_status run(const struct arguments *arguments, bool *damaged)
{
    const char *location = arguments->operands[0];
    bool listed = false;
    if (sf_is_whole_server(location))
        return list_runs(arguments, &listed, damaged);
    struct sf_catalog catalog;
    struct sf_error error = {0};
    sf_error_keep(&error, sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
    sf_status status = SF_OK;
    if (error.status == SF_OK ? catalog.entry_count == 0 : error.status == SF_NOT_FOUND)
        status = list_runs(arguments, &listed, damaged);
    if (!listed && error.status != SF_OK)
        status = sf_error_raise(&error);
    else if (!listed && status == SF_OK)
        status = list_snapshots(arguments, &catalog, damaged);
    sf_catalog_close(&catalog);
    return status;
}

const struct command ls_command = {
    .name = "ls",
    .operands = "LOCATION",
    .summary = "List a run's snapshots, or the runs of a folder, server or prefix",
    .details =
        "It reads only the commits, and notices missing files; `verify` reads the data.\n"
        "Snapshots come oldest first. Each run comes with its newest step, its age and its size.",
    .least_operands = 1,
    .most_operands = 1,
    .run_alone = run,
};
