/* `stillframe ls` on a folder of runs, a server or a prefix. */
#include "base/system.h"
#include "cli/cli.h"
#include "store/tags.h"
#include "volume/remote/remote.h"
#include "volume/runs.h"

struct row {
    const struct sf_found_run *run;
    const char *location, *status, *problem;
    int64_t step, time_ms; /* of the newest snapshot; -1 and 0 if unknown */
    size_t snapshot_count;
    bool wrong;
};

static bool is_of_run(const char *segment)
{
    return sf_name_is(segment, SF_KIND_COMMIT) || sf_name_is(segment, SF_KIND_DATA) ||
           sf_name_is(segment, SF_KIND_MANIFEST) || sf_name_is(segment, SF_KIND_ATTEMPT) ||
           sf_name_is(segment, SF_KIND_COMMITTED);
}

/* Only the newest commit is read, unless a job prunes it just then. */
static sf_status look_at(struct sf_catalog *catalog, struct row *row)
{
    enum { MAX_ROUNDS = 8 };
    SF_TRY(sf_catalog_open(catalog, row->location, SF_VOLUME_EXISTING));
    for (int round = 1; catalog->snapshot_count > 0; round++) {
        struct sf_listed *newest = &catalog->snapshots[catalog->snapshot_count - 1];
        row->snapshot_count = catalog->snapshot_count;
        row->step = newest->id.step;
        SF_TRY(sf_catalog_load(catalog, newest));
        if (newest->status == SF_NOT_FOUND && round < MAX_ROUNDS) {
            SF_TRY(sf_catalog_refresh(catalog));
            continue;
        }
        struct sf_name_text name;
        struct sf_snapshot_info info = sf_catalog_info(catalog, newest, &name);
        row->time_ms = info.time_ms;
        row->status = info.status;
        row->problem = info.problem;
        row->wrong = newest->status == SF_DAMAGED;
        return sf_tags_check(catalog, NULL);
    }
    row->status = "empty";
    return catalog->marked_committed ? sf_catalog_check_for_losses(catalog) : SF_OK;
}

static int64_t age_seconds(const struct row *row)
{
    int64_t now_ms = sf_wall_time_ms();
    return now_ms > row->time_ms ? (now_ms - row->time_ms) / 1000 : 0;
}

static struct sf_short_text format_age(const struct row *row)
{
    static const struct {
        int64_t seconds;
        char letter;
    } units[] = {{86400, 'd'}, {3600, 'h'}, {60, 'm'}, {1, 's'}};
    struct sf_short_text out = {"-"};
    if (row->time_ms <= 0)
        return out;
    int64_t age = age_seconds(row);
    size_t i = 0;
    while (i + 1 < SF_COUNT(units) && age < 2 * units[i].seconds)
        i++;
    snprintf(out.text, sizeof out.text, "%" PRId64 "%c", age / units[i].seconds, units[i].letter);
    return out;
}

static void print_row(const struct row *row)
{
    struct sf_short_text step = {"-"};
    if (row->step >= 0)
        snprintf(step.text, sizeof step.text, "%" PRId64, row->step);
    printf("%10s  %5s  %9zu  %9s  %-11s  ", step.text, format_age(row).text, row->snapshot_count,
           sf_format_bytes(row->run->bytes).text, row->status);
    print_text(stdout, row->run->name);
    if (row->problem) {
        fputs(": ", stdout);
        print_text(stdout, row->problem);
    }
    putchar('\n');
}

static json_t *row_json(const struct row *row)
{
    bool timed = row->time_ms > 0;
    /* clang-format off */
    return json_pack("{so so so ss? so sI sI ss so}",
                     "run", json_text(row->run->name),
                     "location", json_text(row->location),
                     "step", row->step < 0 ? json_null() : json_integer(row->step),
                     "time", timed ? format_time(row->time_ms).text : NULL,
                     "age_seconds", timed ? json_integer(age_seconds(row)) : json_null(),
                     "snapshots", (json_int_t)row->snapshot_count,
                     "stored_bytes", (json_int_t)sf_min(row->run->bytes, INT64_MAX),
                     "status", row->status,
                     "problem", json_text(row->problem));
    /* clang-format on */
}

/* What is wrong with one run goes into its row. Only a store that is away ends the listing. */
static sf_status report_run(const char *folder, const struct sf_found_run *run, json_t *rows,
                            bool *damaged)
{
    char *location = sf_runs_location(folder, run->name);
    SF_CHECK_MEMORY(location);
    struct sf_catalog catalog = {0};
    struct row row = {.run = run, .location = location, .step = -1};
    struct sf_error error = {0};
    sf_error_keep(&error,
                  run->problem ? sf_fail(SF_IO, "%s", run->problem) : look_at(&catalog, &row));
    if (error.status != SF_OK) {
        row.status = error.status == SF_DAMAGED ? "damaged" : "unreadable";
        row.problem = error.message;
    }
    *damaged |= row.wrong || error.status != SF_OK;
    if (rows)
        json_array_append_new(rows, row_json(&row));
    else
        print_row(&row);
    sf_catalog_close(&catalog);
    free(location);
    return error.status == SF_UNREACHABLE ? sf_error_raise(&error) : SF_OK;
}

static sf_status report(const struct arguments *arguments, const struct sf_run_search *search,
                        bool *damaged)
{
    json_t *rows = arguments->given & OPTION_JSON ? json_array() : NULL;
    if (!rows && search->count == 0)
        puts("no runs");
    else if (!rows)
        printf("%10s  %5s  %9s  %9s  %-11s  %s\n", "STEP", "AGE", "SNAPSHOTS", "STORED", "STATUS",
               "RUN");
    sf_status status = SF_OK;
    for (size_t i = 0; status == SF_OK && i < search->count; i++)
        status = report_run(arguments->operands[0], &search->runs[i], rows, damaged);
    return finish_report(rows, status);
}

sf_status list_runs(const struct arguments *arguments, bool *listed, bool *damaged)
{
    const char *location = arguments->operands[0];
    struct sf_run_search search = {.is_of_run = is_of_run};
    sf_status status = sf_runs_find(location, &search);
    *listed = status == SF_OK && (search.count > 0 || sf_is_whole_server(location));
    *damaged = search.incomplete;
    if (*listed)
        status = report(arguments, &search, damaged);
    sf_runs_free(&search);
    return status;
}
