/* `stillframe verify`: reads every byte of a run's snapshots. */
#include "cli/cli.h"

static sf_status run(const struct arguments *arguments, struct sf_catalog *catalog, bool *damaged)
{
    return scan_selection(arguments, catalog, damaged);
}

const struct command verify_command = {
    .name = "verify",
    .operands = "LOCATION",
    .summary = "Read every stored byte and check it",
    .details = "Exits with 1 if any snapshot is damaged, or short of a copy. It is safe beside a\n"
               "running job.",
    .least_operands = 1,
    .most_operands = 1,
    .options = OPTION_STEP | OPTION_TAG,
    .run = run,
};
