/* The words for what the supervisor does. */
#include "cli/run_events.h"

#include "base/system.h"
#include "cli/cli.h"
#include "supervisor/signals.h"

static const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

static void describe_own_failure(FILE *out, const struct sf_ending *ending)
{
    static const char *const hangs[] = {[SF_HUNG_IDLE] = "no step and next to no work",
                                        [SF_HUNG_BUSY] = "it computed, but made no step",
                                        [SF_HUNG_OVERDUE] = "no step"};
    if (ending->rank.pid)
        fprintf(out, "rank %" PRIu32 " (pid %d) ", ending->rank.number, ending->rank.pid);
    else if (ending->hang == SF_HUNG_FROZEN)
        fputs("a process of the job ", out);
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
}

static void describe_ending(FILE *out, const struct sf_ending *ending)
{
    if (ending->where == SF_FAILED_HERE)
        describe_own_failure(out, ending);
    else
        fprintf(out, "the job %s the machine of rank %" PRIu32,
                ending->where == SF_MACHINE_LOST ? "lost" : "failed on", ending->machine);
    if (ending->step >= 0)
        fprintf(out, ", after step %" PRId64, ending->step);
    else
        fputs(", before its first step", out);
}

static const char *source_of(const struct sf_resumption *resumed)
{
    return resumed->step > 0 || resumed->source != SF_FROM_STORE
               ? sf_name_of_source(resumed->source)
               : NULL;
}

/* A machine that has come as a replacement does not know how far the job had got. */
static void describe_resumption(FILE *out, const struct sf_run_event *event)
{
    const struct sf_resumption *resumed = &event->resumption;
    if (source_of(resumed))
        fprintf(out, "resumed from step %" PRId64 " (%s)", resumed->step, source_of(resumed));
    else
        fputs("started over from step 0", out);
    if (resumed->lost_steps >= 0)
        fprintf(out, "; lost %" PRId64 " step%s and %.1f s", resumed->lost_steps,
                plural((uint64_t)resumed->lost_steps), resumed->lost_seconds);
}

static void describe_protection(FILE *out, const struct sf_run_event *event)
{
    fprintf(out,
            "step %" PRId64 " is on the machine of rank %" PRIu32 " too, by %s (%s); losing a "
            "machine would now cost %" PRId64 " step%s",
            event->step, event->machine, strcmp(event->transport, "rdma") == 0 ? "RDMA" : "TCP",
            sf_format_bytes(event->sent_bytes).text, event->lost_steps,
            plural((uint64_t)event->lost_steps));
}

static void describe_lack_of_protection(FILE *out, const struct sf_run_event *event)
{
    fputs("snapshots are not copied to other machines, so losing one would cost the work since the "
          "last durable snapshot: ",
          out);
    if (event->why_unprotected)
        print_text(out, event->why_unprotected);
    else
        fprintf(out, "memory is short. The log of the machine of rank %" PRIu32 " says more",
                event->machine);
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

static const struct {
    const char *key, *words;
} uses[SF_USES] = {[SF_PROGRESS] = {"progress_seconds", "progress"},
                   [SF_STARTUP] = {"startup_seconds", "start-up"},
                   [SF_SNAPSHOTS] = {"snapshot_seconds", "snapshots"},
                   [SF_RESTARTS] = {"restart_seconds", "restarts"},
                   [SF_REDONE] = {"redone_seconds", "steps made again"},
                   [SF_ENDING] = {"ending_seconds", "ending"}};

static void describe_goodput(FILE *out, const struct sf_goodput *goodput)
{
    fprintf(out, "goodput %.1f%% of %.1f s", 100 * goodput->share, goodput->whole_seconds);
    for (enum sf_use use = SF_STARTUP; use < SF_USES; use++)
        fprintf(out, "%s %s %.1f s", use == SF_STARTUP ? ";" : ",", uses[use].words,
                goodput->seconds[use]);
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
        if (event->warm)
            fputs(", from the standby", out);
        else if (event->why_cold)
            fprintf(out, "; it is cold, since %s", event->why_cold);
        break;
    case SF_RUN_RESUMED:
        describe_resumption(out, event);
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
    case SF_RUN_PROGRAM_CONSUMED:
        fputs("giving up: the program came from stdin, and cannot be read again. Put it in a file",
              out);
        break;
    case SF_RUN_STOPPING:
        fprintf(out, "got %s; waiting for the job to end", sf_signal_name(event->signal).text);
        break;
    case SF_RUN_STOPPED:
        fprintf(out, "stopped by %s", sf_signal_name(event->signal).text);
        if (event->step >= 0)
            fprintf(out, " after step %" PRId64 "%s", event->step,
                    event->saved ? ", which is saved" : ", which the job has not saved");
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
    case SF_RUN_AWAITING_MACHINE:
        fprintf(out, "waiting up to %" PRIu64 " s for a machine to replace that of rank %" PRIu32,
                options->replacement_seconds, event->machine);
        break;
    case SF_RUN_AWAITING_STORE:
        fprintf(out, "keeping what is in memory for up to %" PRIu64 " s, until ",
                event->flushed->outage_seconds);
        print_text(out, event->flushed->location);
        fputs(" answers: ", out);
        print_text(out, sf_error_message());
        break;
    case SF_RUN_NO_MACHINE:
        fprintf(out,
                "giving up: no machine has replaced that of rank %" PRIu32 ". Start the job again",
                event->machine);
        break;
    case SF_RUN_GAVE_UP_ELSEWHERE:
        fputs("giving up, as another machine has. Its log says why", out);
        break;
    case SF_RUN_COLD_START:
        print_text(out, event->why_cold);
        break;
    case SF_RUN_PROTECTED:
        describe_protection(out, event);
        break;
    case SF_RUN_UNPROTECTED:
        describe_lack_of_protection(out, event);
        break;
    case SF_RUN_SUMMARY:
        describe_goodput(out, &event->goodput);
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
    return json_pack("{ss si ss? ss? so so so sb}",
                     "event", "failed",
                     "status", ending->exit_status,
                     "signal", ending->signal && !ending->ended_here
                                   ? sf_signal_name(ending->signal).text : NULL,
                     "hang", hangs[ending->hang],
                     "rank", number_or_null(ending->rank.pid ? (int64_t)ending->rank.number : -1),
                     "step", number_or_null(ending->step),
                     "machine", number_or_null(ending->where != SF_FAILED_HERE
                                                   ? (int64_t)ending->machine : -1),
                     "lost", (int)(ending->where == SF_MACHINE_LOST));
    /* clang-format on */
}

static json_t *summary_json(const struct sf_goodput *goodput)
{
    json_t *json = json_pack("{ss sf sf}", "event", "summary", "goodput", goodput->share, "seconds",
                             goodput->whole_seconds);
    for (enum sf_use use = 0; use < SF_USES; use++)
        json_object_set_new(json, uses[use].key, json_real(goodput->seconds[use]));
    return json;
}

static json_t *gave_up_json(const char *reason)
{
    return json_pack("{ss ss}", "event", "gave_up", "reason", reason);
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
        return json_pack("{ss sf sb}", "event", "restarting", "delay_seconds", event->delay_seconds,
                         "standby", (int)event->warm);
    case SF_RUN_RESUMED:
        return json_pack("{ss sI ss? so so}", "event", "resumed", "step", (json_int_t)resumed->step,
                         "from", source_of(resumed), "lost_steps",
                         number_or_null(resumed->lost_steps), "lost_seconds",
                         resumed->lost_steps >= 0 ? json_real(resumed->lost_seconds) : json_null());
    case SF_RUN_PROTECTED:
        return json_pack("{ss sI sI sI ss sI}", "event", "protected", "step",
                         (json_int_t)event->step, "machine_loss_steps",
                         (json_int_t)event->lost_steps, "machine", (json_int_t)event->machine,
                         "transport", event->transport, "bytes", (json_int_t)event->sent_bytes);
    case SF_RUN_UNPROTECTED:
        return json_pack("{ss}", "event", "unprotected");
    case SF_RUN_OUT_OF_RESTARTS:
        return gave_up_json("max_restarts");
    case SF_RUN_NO_PROGRESS:
        return gave_up_json("no_progress");
    case SF_RUN_SUPERSEDED:
        return gave_up_json("superseded");
    case SF_RUN_NOTHING_DURABLE:
        return gave_up_json("store");
    case SF_RUN_PROGRAM_CONSUMED:
        return gave_up_json("stdin");
    case SF_RUN_NO_MACHINE:
        return gave_up_json("machine_lost");
    case SF_RUN_GAVE_UP_ELSEWHERE:
        return gave_up_json("elsewhere");
    case SF_RUN_AWAITING_MACHINE:
        return json_pack("{ss sI}", "event", "waiting", "machine", (json_int_t)event->machine);
    case SF_RUN_AWAITING_STORE:
        return json_pack("{ss so}", "event", "outage", "location",
                         json_text(event->flushed->location));
    case SF_RUN_COLD_START:
        return json_pack("{ss}", "event", "cold_start");
    case SF_RUN_SUMMARY:
        return summary_json(&event->goodput);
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
void report_run_text(const struct sf_run_options *options, const struct sf_run_event *event)
{
    if (event->kind == SF_RUN_SUMMARY && event->goodput.share == 0)
        return;
    char *message = message_of(options, event);
    fprintf(stderr, "stillframe run: %s\n", message ? message : "out of memory");
    free(message);
}

void report_run_json(const struct sf_run_options *options, const struct sf_run_event *event)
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
