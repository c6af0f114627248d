#include "cli/cli.h"
#include "store/verify.h"

static sf_status run(const struct arguments *arguments, struct sf_catalog *catalog, bool *damaged)
{
    /* First, so that a mistyped step creates no directory. */
    uint64_t bytes;
    SF_TRY(measure_selection(catalog, &arguments->selector, &bytes));
    struct sf_catalog to;
    struct sf_mirror_options options = {.mode = SF_VOLUME_CREATE,
                                        .copies = arguments->mirror.copies};
    sf_status status = sf_catalog_open_with(&to, arguments->operands[1], &options);
    if (status == SF_OK)
        status = sf_check_destination(catalog, &to);
    if (status == SF_OK)
        status = scan_selection(arguments, catalog, &to, damaged);
    sf_catalog_close(&to);
    return status;
}

const struct command cp_command = {
    .name = "cp",
    .operands = "FROM_LOCATION TO_LOCATION",
    .summary = "Copy snapshots, checking every byte",
    .details = "Those already there are checked, so run it again to resume, catch up or mend.",
    .least_operands = 2,
    .most_operands = 2,
    .options = OPTION_STEP | OPTION_TAG | OPTION_COPIES,
    .run = run,
};
