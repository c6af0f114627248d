/* `stillframe run`: its options, and the words for what the supervisor does. */
#include "base/system.h"
#include "cli/cli.h"
#include "supervisor/signals.h"
#include "supervisor/supervisor.h"

static const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

static void describe_ending(FILE *out, const struct sf_ending *ending)
{
    static const char *const hangs[] = {[SF_HUNG_IDLE] = "no step and next to no work",
                                        [SF_HUNG_BUSY] = "it computed, but made no step",
                                        [SF_HUNG_OVERDUE] = "no step"};
    if (ending->rank.pid)
        fprintf(out, "rank %" PRIu32 " (pid %d) ", ending->rank.number, ending->rank.pid);
    if (ending->hang == SF_HUNG_FROZEN)
        fprintf(out, "hung: it was in the stopped state for %.0f s", ending->hung_seconds);
    else if (ending->rank.pid)
        fputs(ending->ended_here && !ending->hang ? "died" : "died, and ", out);

    if (ending->hang > SF_HUNG_FROZEN)
        fprintf(out, "the job hung: %s for %.0f s", hangs[ending->hang], ending->hung_seconds);
    else if (!ending->hang && !ending->ended_here && ending->signal)
        fprintf(out, "the job was killed by %s", sf_signal_name(ending->signal).text);
    else if (!ending->hang && !ending->ended_here)
        fprintf(out, "the job exited with status %d", ending->exit_status);

    if (ending->step >= 0)
        fprintf(out, ", after step %" PRId64, ending->step);
    else
        fputs(", before its first step", out);
}

static void describe_resumption(FILE *out, const struct sf_resumption *resumed)
{
    if (resumed->step > 0 || resumed->from_memory)
        fprintf(out, "resumed from step %" PRId64 " (%s)", resumed->step,
                resumed->from_memory ? "memory" : "store");
    else
        fputs("started over from step 0", out);
    fprintf(out, "; lost %" PRId64 " step%s and %.1f s", resumed->lost_steps,
            plural((uint64_t)resumed->lost_steps), resumed->lost_seconds);
}

static void describe_flush(FILE *out, const struct sf_flushed *flushed)
{
    if (flushed->status != SF_OK)
        fputs("cannot write what is in memory to ", out);
    else
        fprintf(out, "wrote %sstep %" PRId64 " from memory to ",
                flushed->whole ? "" : "this machine's part of ", flushed->step);
    print_text(out, flushed->location);
    if (flushed->status != SF_OK) {
        fputs(": ", out);
        print_text(out, sf_error_message());
    }
}

static void describe(FILE *out, const struct sf_run_options *options,
                     const struct sf_run_event *event)
{
    switch (event->kind) {
    case SF_RUN_CANNOT_START:
        fputs("cannot start \"", out);
        print_text(out, options->command[0]);
        fprintf(out, "\": %s. %s", strerror(event->error),
                sf_has_suffix(options->command[0], ".py")
                    ? "Put `python` or `torchrun` before the script's name"
                : event->error == ENOENT ? "Check its name and PATH"
                                         : "Name an executable file, or put its interpreter first");
        break;
    case SF_RUN_FAILED:
        describe_ending(out, &event->ending);
        break;
    case SF_RUN_RESTARTING:
        fprintf(out, "restart %" PRIu64, event->restarts);
        if (options->max_restarts != UINT64_MAX)
            fprintf(out, " of %" PRIu64, options->max_restarts);
        if (event->delay_seconds > 0)
            fprintf(out, " in %.0f s, since that try got no further", event->delay_seconds);
        break;
    case SF_RUN_RESUMED:
        describe_resumption(out, &event->resumption);
        break;
    case SF_RUN_OUT_OF_RESTARTS:
        fprintf(out, "giving up: --max-restarts is %" PRIu64, options->max_restarts);
        break;
    case SF_RUN_NO_PROGRESS:
        fprintf(out, "giving up: %u tries in a row ", event->vain_tries);
        if (event->step >= 0)
            fprintf(out, "got no further than step %" PRId64, event->step);
        else
            fputs("failed before any checkpointer's first step", out);
        fputs(". Fix what the job reports above, and run it again", out);
        break;
    case SF_RUN_SUPERSEDED:
        fputs("giving up: another job has taken over the run", out);
        break;
    case SF_RUN_NOTHING_DURABLE:
        fputs("giving up: the store keeps refusing the job's snapshots. Fix what is reported above",
              out);
        break;
    case SF_RUN_STOPPING:
        fprintf(out, "got %s; waiting for the job to end", sf_signal_name(event->signal).text);
        break;
    case SF_RUN_STOPPED:
        fprintf(out, "stopped by %s", sf_signal_name(event->signal).text);
        if (event->step >= 0)
            fprintf(out, " after step %" PRId64 "%s", event->step,
                    event->saved ? ", which is saved" : "");
        break;
    case SF_RUN_FLUSHED:
        describe_flush(out, event->flushed);
        break;
    case SF_RUN_SHORT_OF_MEMORY:
        fputs("the job ran out of host memory, so from now on ", out);
        if (event->starved)
            fprintf(
                out,
                "staging takes %s unless staging_bytes is set, and snapshots wait for the store",
                sf_format_bytes(SF_STARVED_STAGING_BYTES).text);
        else
            fputs("no snapshots are kept in memory", out);
        fputs(". To avoid that, give the job more memory", out);
        break;
    }
}

/* Malloc'd, or NULL. */
static char *message_of(const struct sf_run_options *options, const struct sf_run_event *event)
{
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (out) {
        describe(out, options, event);
        fclose(out);
    }
    return text;
}

static json_t *number_or_null(int64_t number)
{
    return number >= 0 ? json_integer(number) : json_null();
}

static json_t *ending_json(const struct sf_ending *ending)
{
    static const char *const hangs[] = {[SF_HUNG_FROZEN] = "frozen",
                                        [SF_HUNG_IDLE] = "idle",
                                        [SF_HUNG_BUSY] = "busy",
                                        [SF_HUNG_OVERDUE] = "overdue"};
    /* clang-format off */
    return json_pack("{ss si ss? ss? so so}",
                     "event", "failed",
                     "status", ending->exit_status,
                     "signal", ending->signal && !ending->ended_here
                                   ? sf_signal_name(ending->signal).text : NULL,
                     "hang", hangs[ending->hang],
                     "rank", number_or_null(ending->rank.pid ? (int64_t)ending->rank.number : -1),
                     "step", number_or_null(ending->step));
    /* clang-format on */
}

static json_t *event_json(const struct sf_run_event *event)
{
    const struct sf_resumption *resumed = &event->resumption;
    struct sf_short_text signal = sf_signal_name(event->signal);
    switch (event->kind) {
    case SF_RUN_CANNOT_START:
        return json_pack("{ss}", "event", "cannot_start");
    case SF_RUN_FAILED:
        return ending_json(&event->ending);
    case SF_RUN_RESTARTING:
        return json_pack("{ss sf}", "event", "restarting", "delay_seconds", event->delay_seconds);
    case SF_RUN_RESUMED:
        return json_pack(
            "{ss sI ss? sI sf}", "event", "resumed", "step", (json_int_t)resumed->step, "from",
            resumed->from_memory ? "memory"
            : resumed->step > 0  ? "store"
                                 : NULL,
            "lost_steps", (json_int_t)resumed->lost_steps, "lost_seconds", resumed->lost_seconds);
    case SF_RUN_OUT_OF_RESTARTS:
        return json_pack("{ss ss}", "event", "gave_up", "reason", "max_restarts");
    case SF_RUN_NO_PROGRESS:
        return json_pack("{ss ss}", "event", "gave_up", "reason", "no_progress");
    case SF_RUN_SUPERSEDED:
        return json_pack("{ss ss}", "event", "gave_up", "reason", "superseded");
    case SF_RUN_NOTHING_DURABLE:
        return json_pack("{ss ss}", "event", "gave_up", "reason", "store");
    case SF_RUN_STOPPING:
        return json_pack("{ss ss}", "event", "stopping", "signal", signal.text);
    case SF_RUN_STOPPED:
        return json_pack("{ss ss so sb}", "event", "stopped", "signal", signal.text, "step",
                         number_or_null(event->step), "saved", (int)event->saved);
    case SF_RUN_SHORT_OF_MEMORY:
        return json_pack("{ss ss}", "event", "short_of_memory", "gives_up",
                         event->starved ? "staging" : "images");
    case SF_RUN_FLUSHED:
        return json_pack("{ss so so sb}", "event", "flushed", "location",
                         json_text(event->flushed->location), "step",
                         number_or_null(event->flushed->step), "saved",
                         event->flushed->status == SF_OK && event->flushed->whole);
    }
    return NULL;
}

/* Each line is one write, so that the job's output does not land inside it. */
static void report_text(const struct sf_run_options *options, const struct sf_run_event *event)
{
    char *message = message_of(options, event);
    fprintf(stderr, "stillframe run: %s\n", message ? message : "out of memory");
    free(message);
}

static void report_json(const struct sf_run_options *options, const struct sf_run_event *event)
{
    char *message = message_of(options, event);
    json_t *json = event_json(event);
    json_object_set_new(json, "restarts", json_integer((json_int_t)event->restarts));
    json_object_set_new(json, "time", json_string(format_time(sf_wall_time_ms()).text));
    json_object_set_new(json, "message", json_text(message));
    char *line = json_dumps(json, JSON_REAL_PRECISION(6));
    fprintf(stderr, "%s\n", line ? line : "{}");
    free(line);
    json_decref(json);
    free(message);
}

static sf_status supervise(const struct arguments *arguments, int *exit_status)
{
    struct sf_run_options options = arguments->run;
    options.report = arguments->given & OPTION_JSON ? report_json : report_text;
    if (arguments->given & OPTION_NO_MEMORY)
        options.memory_every = 0;
    return sf_supervise(&options, exit_status);
}

const struct command run_command = {
    .name = "run",
    .operands = "-- COMMAND...",
    .summary = "Run a training job, and restart it when it crashes or hangs",
    .details = "Gives up after 3 tries in a row that get no further. SIGTERM and SIGUSR1 make the\n"
               "job save and stop. The exit status is the job's. Events go to stderr.",
    .least_operands = 1,
    .most_operands = SIZE_MAX,
    .options = OPTION_MAX_RESTARTS | OPTION_MEMORY_EVERY | OPTION_NO_MEMORY | OPTION_HANG_AFTER |
               OPTION_GRACE,
    .run_job = supervise,
};
