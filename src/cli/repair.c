/* `stillframe repair`: makes the copies that a mirror lacks. */
#include "base/log.h"
#include "cli/cli.h"

static void warn_of_stray(void *unused, const char *name, const struct sf_verdict *verdict)
{
    (void)unused;
    if (verdict->health != SF_WHOLE)
        sf_warn("%s, which no snapshot needs, is %s: %s", name, sf_verdict_word(verdict),
                verdict->finding);
}

static sf_status report_all(const struct arguments *arguments, struct sf_catalog *catalog,
                            struct sf_run_audit *run_audit, bool *damaged)
{
    json_t *report = arguments->given & OPTION_JSON ? json_array() : NULL;
    sf_status status = SF_OK;
    for (size_t i = 0; status == SF_OK && i < catalog->snapshot_count; i++) {
        struct sf_listed *listed = &catalog->snapshots[i];
        struct sf_verdict verdict;
        if ((status = sf_run_audit_snapshot(run_audit, catalog, listed, &verdict)) == SF_OK)
            *damaged |= report_outcome(report, catalog, listed, sf_verdict_word(&verdict), verdict);
    }
    sf_run_audit_each_stray(run_audit, warn_of_stray, NULL);
    return finish_report(report, status);
}

static sf_status run(const struct arguments *arguments, struct sf_catalog *catalog, bool *damaged)
{
    uint64_t bytes = 0;
    if (catalog->snapshot_count > 0)
        SF_TRY(measure_selection(catalog, &arguments->selector, &bytes));
    struct progress_bar bar;
    struct sf_run_audit run_audit;
    progress_start(&bar, "repairing", bytes * sf_volume_census(catalog->volume).copies);
    sf_status status = sf_run_audit_begin(&run_audit, catalog->volume, progress_of_audit(&bar));
    if (status == SF_OK)
        status = sf_run_audit_repair(&run_audit);
    progress_clear(&bar);
    *damaged = run_audit.counts[SF_SHORT] > 0;
    if (status == SF_OK)
        status = report_all(arguments, catalog, &run_audit, damaged);
    sf_run_audit_end(&run_audit);
    return status == SF_OK ? sf_catalog_check_for_losses(catalog) : status;
}

const struct command repair_command = {
    .name = "repair",
    .operands = "LOCATION",
    .summary = "Check every copy, and replace those that are bad or missing",
    .details =
        "Exits with 1 if a snapshot is damaged, or still short of a copy. It is safe beside\n"
        "a running job. `stillframe verify` says what it would find.",
    .least_operands = 1,
    .most_operands = 1,
    .options = OPTION_COPIES | OPTION_REPLACE | OPTION_ACCEPT_LOSS,
    .run = run,
};
