#include "cli/cli.h"
#include "store/verify.h"

sf_status measure_selection(const struct sf_catalog *catalog, const struct sf_selector *selector,
                            uint64_t *bytes)
{
    SF_TRY(sf_catalog_load_all(catalog));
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

struct scan {
    struct sf_catalog *from, *to;
    struct sf_checkup *checkup; /* or NULL, where one reading sees the only copy */
    struct progress_bar bar;
    struct sf_progress progress;
};

static sf_status scan_one(struct scan *scan, struct sf_listed *listed, const char **outcome,
                          struct sf_verdict *verdict)
{
    static const char *const words[] = {
        [SF_COPY_MADE] = "copied", [SF_COPY_PRESENT] = "present", [SF_COPY_REPLACED] = "replaced"};
    enum sf_copy_outcome copied = SF_COPY_MADE;
    SF_TRY(scan->to        ? sf_copy(scan->from, listed, scan->to, scan->progress, &copied)
           : scan->checkup ? sf_checkup_snapshot(scan->checkup, scan->from, listed, verdict)
                           : sf_verify(scan->from, listed, scan->progress));
    if (listed->blemished && !scan->to)
        sf_verdict_add(verdict, SF_SHORT, 0, "a file is damaged where it does not use it");
    *outcome = scan->to ? words[copied] : sf_verdict_word(verdict);
    return SF_OK;
}

sf_status scan_selection(const struct arguments *arguments, struct sf_catalog *catalog,
                         struct sf_catalog *to, bool *damaged)
{
    uint64_t bytes;
    SF_TRY(measure_selection(catalog, &arguments->selector, &bytes));
    SF_TRY(sf_catalog_check_for_losses(catalog));
    struct sf_checkup checkup = {0};
    struct scan scan = {
        .from = catalog, .to = to, .checkup = !to && catalog->volume->redundant ? &checkup : NULL};
    scan.progress = progress_start(&scan.bar, to ? "copying" : "verifying",
                                   to ? bytes : bytes * sf_mirror_census(catalog->volume).copies);
    json_t *report = arguments->given & OPTION_JSON ? json_array() : NULL;
    sf_status status =
        scan.checkup ? sf_checkup_begin(&checkup, catalog->volume, progress_of_audit(&scan.bar))
                     : SF_OK;
    for (size_t i = 0; i < catalog->snapshot_count && status == SF_OK; i++) {
        struct sf_listed *listed = &catalog->snapshots[i];
        if (!sf_is_selected(catalog, listed, &arguments->selector))
            continue;
        const char *outcome;
        struct sf_verdict verdict = {0};
        status = scan_one(&scan, listed, &outcome, &verdict);
        progress_clear(&scan.bar);
        if (status == SF_OK)
            *damaged |= report_outcome(report, catalog, listed, outcome, verdict);
    }
    sf_checkup_end(&checkup);
    return finish_report(report, status);
}
