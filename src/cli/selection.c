#include "cli/cli.h"
#include "store/verify.h"

sf_status measure_selection(const struct sf_catalog *catalog, const struct sf_selector *selector,
                            uint64_t *bytes)
{
    SF_TRY(sf_catalog_load_all(catalog));
    bool any = false;
    *bytes = 0;
    for (size_t i = 0; i < catalog->snapshot_count; i++) {
        const struct sf_listed *listed = &catalog->snapshots[i];
        if (!sf_is_selected(catalog, listed, selector))
            continue;
        any = true;
        *bytes += listed->commit ? listed->commit->stored_bytes : 0;
    }
    if (catalog->snapshot_count == 0)
        SF_TRY(sf_catalog_check_for_losses(catalog));
    return any ? SF_OK : sf_fail_unselected(catalog, selector);
}

sf_status scan_selection(const struct arguments *arguments, struct sf_catalog *catalog,
                         struct sf_catalog *to, bool *damaged)
{
    uint64_t bytes;
    SF_TRY(measure_selection(catalog, &arguments->selector, &bytes));
    SF_TRY(sf_catalog_check_for_losses(catalog));
    struct progress_bar bar;
    struct sf_progress progress = progress_start(&bar, to ? "copying" : "verifying", bytes);
    json_t *report = arguments->given & OPTION_JSON ? json_array() : NULL;
    sf_status status = SF_OK;
    for (size_t i = 0; i < catalog->snapshot_count && status == SF_OK; i++) {
        struct sf_listed *listed = &catalog->snapshots[i];
        if (!sf_is_selected(catalog, listed, &arguments->selector))
            continue;
        static const char *const words[] = {[SF_COPY_MADE] = "copied",
                                            [SF_COPY_PRESENT] = "present",
                                            [SF_COPY_REPLACED] = "replaced"};
        enum sf_copy_outcome outcome = SF_COPY_MADE;
        status = to ? sf_copy(catalog, listed, to, progress, &outcome)
                    : sf_verify(catalog, listed, progress);
        progress_clear(&bar);
        if (status == SF_OK)
            report_outcome(report, catalog, listed, to ? words[outcome] : "ok");
        *damaged |= listed->status != SF_OK && listed->status != SF_NOT_FOUND;
    }
    if (status == SF_OK && report)
        return print_json(report);
    json_decref(report);
    return status;
}
