/* `stillframe ls`: lists a run's snapshots. */
#include "cli/cli.h"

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
    if (info.tag) {
        fputs(", tag ", stdout);
        print_text(stdout, info.tag);
    }
    if (info.problem) {
        fputs(": ", stdout);
        print_text(stdout, info.problem);
    }
    putchar('\n');
}

static sf_status run(const struct arguments *arguments, struct sf_catalog *catalog, bool *damaged)
{
    SF_TRY(sf_catalog_check_for_losses(catalog));
    SF_TRY(sf_catalog_load_all(catalog));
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

const struct command ls_command = {
    .name = "ls",
    .operands = "LOCATION",
    .summary = "List a run's snapshots, oldest first",
    .details = "It reads only the commits, and notices missing files; `verify` reads the data.",
    .least_operands = 1,
    .most_operands = 1,
    .run = run,
};
