/* Measures and verifies the snapshots that --step and --tag select. */
#include "base/log.h"
#include "cli/cli.h"
#include "store/tags.h"
#include "store/verify.h"

sf_status measure_selection(const struct sf_catalog *catalog, const struct sf_selector *selector,
                            uint64_t *bytes)
{
    SF_TRY(sf_catalog_load_all(catalog));
    if (selector->tag)
        SF_TRY(sf_tags_check(catalog, selector->tag));
    size_t count = 0;
    *bytes = 0;
    for (size_t i = 0; i < catalog->snapshot_count; i++) {
        const struct sf_listed *listed = &catalog->snapshots[i];
        if (!sf_is_selected(catalog, listed, selector))
            continue;
        /* What the first two share is read with them, and the others share the same. */
        if (listed->commit)
            *bytes += listed->commit->stored_bytes +
                      (count < 2 ? listed->commit->bytes_by_cause[SF_UNCHANGED] : 0);
        count++;
    }
    if (catalog->snapshot_count == 0)
        SF_TRY(sf_catalog_check_for_losses(catalog));
    return count > 0 ? SF_OK : sf_fail_unselected(catalog, selector);
}

bool warn_of_damaged_tags(const struct sf_catalog *catalog)
{
    bool damaged = sf_tags_check(catalog, NULL) != SF_OK;
    if (damaged)
        sf_warn("%s", sf_error_message());
    return damaged;
}

struct scan {
    struct sf_catalog *from;
    struct sf_run_audit *run_audit; /* or NULL, where one reading sees the only copy */
    struct progress_bar bar;
    struct sf_progress progress;
};

static sf_status scan_one(struct scan *scan, struct sf_listed *listed, struct sf_verdict *verdict)
{
    SF_TRY(scan->run_audit ? sf_run_audit_snapshot(scan->run_audit, scan->from, listed, verdict)
                           : sf_verify(scan->from, listed, scan->progress));
    if (listed->blemished)
        sf_verdict_add(verdict, SF_SHORT, 0, "a file is damaged where it does not use it");
    return SF_OK;
}

sf_status scan_selection(const struct arguments *arguments, struct sf_catalog *catalog,
                         bool *damaged)
{
    uint64_t bytes;
    SF_TRY(measure_selection(catalog, &arguments->selector, &bytes));
    SF_TRY(sf_catalog_check_for_losses(catalog));
    struct sf_run_audit run_audit = {0};
    struct scan scan = {.from = catalog,
                        .run_audit = catalog->volume->redundant ? &run_audit : NULL};
    scan.progress =
        progress_start(&scan.bar, "verifying", bytes * sf_volume_census(catalog->volume).copies);
    json_t *report = arguments->given & OPTION_JSON ? json_array() : NULL;
    sf_status status = scan.run_audit ? sf_run_audit_begin(&run_audit, catalog->volume,
                                                           progress_of_audit(&scan.bar))
                                      : SF_OK;
    for (size_t i = 0; i < catalog->snapshot_count && status == SF_OK; i++) {
        struct sf_listed *listed = &catalog->snapshots[i];
        if (!sf_is_selected(catalog, listed, &arguments->selector))
            continue;
        struct sf_verdict verdict = {0};
        status = scan_one(&scan, listed, &verdict);
        progress_clear(&scan.bar);
        if (status == SF_OK)
            *damaged |= report_outcome(report, catalog, listed, sf_verdict_word(&verdict), verdict);
    }
    sf_run_audit_end(&run_audit);
    *damaged |=
        status == SF_OK && !sf_names_one(&arguments->selector) && warn_of_damaged_tags(catalog);
    return finish_report(report, status);
}
