/* `stillframe run`: its options. */
#include "base/environment.h"
#include "cli/cli.h"
#include "cli/run_events.h"

static sf_status supervise(const struct arguments *arguments, int *exit_status)
{
    struct sf_run_options options = arguments->run;
    options.report = arguments->given & OPTION_JSON ? report_run_json : report_run_text;
    if (arguments->given & OPTION_NO_MEMORY)
        options.memory_every = 0;
    options.standby = !(arguments->given & OPTION_NO_STANDBY);
    options.peer_copies = !(arguments->given & (OPTION_NO_PEER_COPIES | OPTION_NO_MEMORY));
    /* Slurm adds no node to a job that is running. */
    if (!(arguments->given & OPTION_WAIT_FOR_MACHINE) && *sf_variable("SLURM_JOB_ID").text)
        options.replacement_seconds = 0;
    return sf_supervise(&options, exit_status);
}

const struct command run_command = {
    .name = "run",
    .operands = "-- COMMAND...",
    .summary = "Run a training job, and restart it when it crashes or hangs",
    .details =
        "Gives up after 3 tries in a row that get no further. SIGTERM and SIGUSR1 make the\n"
        "job save and stop. The exit status is the job's, or 200 if a machine is lost and none\n"
        "takes its place. Events go to stderr.",
    .least_operands = 1,
    .most_operands = SIZE_MAX,
    .options = OPTION_MAX_RESTARTS | OPTION_MEMORY_EVERY | OPTION_NO_MEMORY | OPTION_HANG_AFTER |
               OPTION_GRACE | OPTION_WAIT_FOR_MACHINE | OPTION_NO_STANDBY | OPTION_NO_PEER_COPIES,
    .run_job = supervise,
};
