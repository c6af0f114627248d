/*
 * The supervisor's loop: start the job, watch it, end it, flush, and decide whether to try again.
 */
#include "supervisor/supervisor.h"

#include "base/memory.h"
#include "base/system.h"
#include "supervisor/job.h"
#include "supervisor/signals.h"

#include <sys/wait.h>

#define LOOK_SECONDS 0.05

/* Reading all of /proc is costly, so it is done this seldom, and only while no step comes. */
#define WORK_SAMPLE_SECONDS 2.0

/* A launcher gets this long to notice a dead rank, and to say what it knows. */
#define LAUNCHER_SECONDS 3.0

/* What the command left behind, such as a pipe into a log, gets this long to finish by itself. */
#define SETTLE_SECONDS 0.25
/* Other machines get this long to write their parts, once this machine's are written. */
#define FLUSH_SECONDS 60.0
#define FLUSH_BEFORE_RESTART_SECONDS 15.0
enum { MAX_FAILED_FLUSHES = 3 };

struct trial {
    struct sf_ending ending;
    struct sf_entries_view view;
    bool resumption_told, working;
    double looked_at, sampled_at, dead_since;
    uint64_t earlier_oom_kills;
    pid_t told[SF_RANK_ENTRIES];
};

struct supervisor {
    const struct sf_run_options *options;
    struct sf_shm shm;
    struct sf_signals signals;
    struct sf_supervised job;
    struct sf_restart_policy policy;
    struct sf_hang_watch watch;
    struct trial trial;
    uint64_t restarts;
    bool flush_failed, flush_partial;
    unsigned failed_flushes; /* in a row, each before a restart */
    int stop_signal;         /* once it is set, nothing is restarted */
};

static void report(const struct supervisor *self, struct sf_run_event event)
{
    event.restarts = self->restarts;
    self->options->report(self->options, &event);
}

static void pass_on(struct supervisor *self, struct sf_signal signal)
{
    pid_t command = self->job.command;
    bool delivered = signal.whole_group && command && getpgid(command) == getpgrp();
    if (sf_signal_preempts(signal.number))
        delivered = sf_entries_signal(&self->shm, signal.number, self->trial.told);
    if (!delivered && command)
        kill(command, signal.number);
}

/* Returns whether a signal came. */
static bool take_signal(struct supervisor *self, double seconds)
{
    struct sf_signal signal = sf_signals_wait(&self->signals, seconds);
    if (!signal.number)
        return false;
    if (signal.number != SIGUSR2 && !self->stop_signal) {
        self->stop_signal = signal.number;
        report(self, (struct sf_run_event){SF_RUN_STOPPING, .signal = signal.number});
        /* The time that it has been quiet so far was under other limits. */
        if (!self->trial.view.training)
            sf_hang_restart(&self->watch, false);
    }
    pass_on(self, signal);
    return true;
}

/* Returns whether the job has stepped since the last look. */
static bool read_entries(struct supervisor *self, double now)
{
    struct trial *trial = &self->trial;
    const struct sf_rank_entry *entries = self->shm.header->entries;
    struct sf_entries_view view = sf_entries_look(&self->shm);
    bool stepped = view.beats != trial->view.beats;
    if (stepped)
        sf_restart_policy_note_step(&self->policy, entries, now);

    /* The first to die is the cause: the launcher kills the others. */
    if (view.dead.pid && !trial->view.dead.pid) {
        trial->ending.rank = view.dead;
        trial->dead_since = now;
    }
    if (!view.dead.pid)
        trial->ending.rank = view.dead;
    trial->view = view;

    struct sf_run_event event = {.kind = SF_RUN_RESUMED};
    if (self->restarts > 0 && !trial->resumption_told &&
        sf_restart_policy_find_resumption(&self->policy, entries, now, &event.resumption)) {
        trial->resumption_told = true;
        report(self, event);
    }
    return stepped;
}

static bool hangs(struct supervisor *self, bool stepped, double now)
{
    struct trial *trial = &self->trial;
    if (stepped) {
        trial->working = true;
        trial->sampled_at = now;
    } else if (now - trial->sampled_at >= WORK_SAMPLE_SECONDS) {
        trial->working = sf_supervised_worked(&self->job, now - trial->sampled_at);
        trial->sampled_at = now;
    }
    struct sf_rank frozen = sf_entries_find_in_state(&self->shm, 'T');
    struct sf_observation seen = {.seconds = now - trial->looked_at,
                                  .stepped = stepped,
                                  .training = trial->view.training,
                                  .stopping = self->stop_signal != 0,
                                  .working = trial->working || trial->view.waiting,
                                  .frozen = frozen.pid != 0,
                                  .debugged = sf_entries_find_in_state(&self->shm, 't').pid != 0};
    trial->looked_at = now;
    trial->ending.hang = sf_hang_judge(&self->watch, &seen);
    trial->ending.hung_seconds = self->watch.quiet;
    if (trial->ending.hang == SF_HUNG_FROZEN) {
        trial->ending.rank = frozen;
        trial->ending.hung_seconds = self->watch.frozen;
    }
    return trial->ending.hang != SF_NOT_HUNG;
}

/* Returns when the job has ended, or must be ended. */
static void watch_try(struct supervisor *self)
{
    for (;;) {
        take_signal(self, LOOK_SECONDS);
        sf_supervised_reap(&self->job);
        /* A signal to the whole group is here by the time that it has killed the command. */
        while (!self->job.command && take_signal(self, 0))
            continue;
        double now = sf_now_seconds();
        bool stepped = read_entries(self, now);
        /* Reaches ranks that have only now stepped. They may outlive a shell that started them. */
        bool saving = sf_signal_preempts(self->stop_signal) &&
                      sf_entries_signal(&self->shm, self->stop_signal, self->trial.told);
        if (!self->job.command && !saving)
            return;
        if (self->trial.view.dead.pid && now - self->trial.dead_since > LAUNCHER_SECONDS)
            return;
        if (self->options->hang_seconds != 0 && hangs(self, stepped, now))
            return;
    }
}

/* Leaves no process of the job, and completes the try's ending. */
static sf_status end_try(struct supervisor *self)
{
    struct sf_supervised *job = &self->job;
    struct sf_ending *ending = &self->trial.ending;
    ending->ended_here = job->command != 0;
    if (!job->command && !ending->hang && !sf_supervised_ask_to_end(job, 0, SETTLE_SECONDS)) {
        /* After a failure, ranks would take SIGTERM for preemption, and may be stuck besides. */
        if (job->wait_status == 0 || self->stop_signal || self->trial.view.stopped_by)
            sf_supervised_ask_to_end(job, SIGTERM, (double)self->options->grace_seconds);
    }
    SF_TRY(sf_supervised_kill(job));
    struct sf_entries_view last = sf_entries_look(&self->shm);
    if (last.beats != self->trial.view.beats)
        sf_restart_policy_note_step(&self->policy, self->shm.header->entries, sf_now_seconds());
    ending->out_of_memory = sf_oom_kills() > self->trial.earlier_oom_kills;
    ending->step = self->policy.latest.step;
    ending->signal = WIFSIGNALED(job->wait_status) ? WTERMSIG(job->wait_status) : 0;
    ending->exit_status = ending->signal ? 128 + ending->signal : WEXITSTATUS(job->wait_status);
    return SF_OK;
}

static void note_flush(void *context, const struct sf_flushed *flushed)
{
    struct supervisor *self = context;
    self->flush_failed |= flushed->status != SF_OK;
    self->flush_partial |= !flushed->whole;
    report(self, (struct sf_run_event){SF_RUN_FLUSHED, .flushed = flushed});
}

/*
 * The next try may resume past a snapshot that was owed to the store, and would never write it.
 * Returns false if the store keeps refusing: a job that lives on in memory alone is at risk.
 */
static bool finish_writing(struct supervisor *self)
{
    self->flush_failed = false;
    sf_shm_flush(&self->shm, SF_FLUSH_OWED, FLUSH_BEFORE_RESTART_SECONDS, note_flush, self);
    self->failed_flushes = self->flush_failed ? self->failed_flushes + 1 : 0;
    return self->failed_flushes < MAX_FAILED_FLUSHES;
}

/* Images that the store does not get stay, and the next try frees them once it has resumed. */
static void give_up_images(struct supervisor *self)
{
    report(self,
           (struct sf_run_event){SF_RUN_SHORT_OF_MEMORY,
                                 .starved = self->shm.header->oom_kills >= SF_OOM_KILLS_TO_STARVE});
    self->flush_failed = self->flush_partial = false;
    sf_shm_flush(&self->shm, SF_FLUSH_NEWEST, FLUSH_BEFORE_RESTART_SECONDS, note_flush, self);
    for (size_t entry = 0; entry < SF_RANK_ENTRIES && !self->flush_failed && !self->flush_partial;
         entry++)
        sf_shm_free_arena(&self->shm, entry);
}

/* Tells why the try ended, unless it is no failure. Returns whether to restart. */
static bool plan_restart(struct supervisor *self)
{
    const struct trial *trial = &self->trial;
    bool broke = trial->ending.hang || trial->ending.rank.pid;
    /* A launcher sends SIGTERM to the ranks that outlive a dead one. That is no preemption. */
    if (!self->stop_signal && !trial->ending.rank.pid)
        self->stop_signal = trial->view.stopped_by;
    /* This is Ctrl-C, when the command has taken the terminal for a process group of its own. */
    if (!self->stop_signal && trial->ending.signal == SIGINT)
        self->stop_signal = SIGINT;
    if (!self->stop_signal || (broke && trial->ending.signal != self->stop_signal))
        report(self, (struct sf_run_event){SF_RUN_FAILED, .ending = trial->ending});
    if (self->stop_signal)
        return false;

    /* A restart would take the run back from the job that has it now. */
    if (sf_entries_look(&self->shm).superseded) {
        report(self, (struct sf_run_event){.kind = SF_RUN_SUPERSEDED});
        return false;
    }
    double delay;
    sf_restart_policy_note_failure(&self->policy, self->shm.header->entries);
    if (self->restarts >= self->options->max_restarts) {
        report(self, (struct sf_run_event){.kind = SF_RUN_OUT_OF_RESTARTS});
        return false;
    }
    /* A try that lacked the memory which stillframe held says nothing about the next. */
    bool relieved = trial->ending.out_of_memory && sf_restart_policy_best(&self->policy) >= 0 &&
                    sf_shm_ask_for_less_memory(&self->shm);
    if (relieved)
        self->policy.vain_tries = 0;
    if (!sf_restart_policy_plan_restart(&self->policy, &delay)) {
        report(self, (struct sf_run_event){SF_RUN_NO_PROGRESS,
                                           .step = sf_restart_policy_best(&self->policy),
                                           .vain_tries = self->policy.vain_tries});
        return false;
    }
    if (!finish_writing(self)) {
        report(self, (struct sf_run_event){.kind = SF_RUN_NOTHING_DURABLE});
        return false;
    }
    if (relieved)
        give_up_images(self);
    self->restarts++;
    sf_hang_restart(&self->watch, trial->ending.hang && self->policy.vain_tries > 0);
    report(self, (struct sf_run_event){SF_RUN_RESTARTING, .delay_seconds = delay});
    for (double until = sf_now_seconds() + delay; !self->stop_signal && sf_now_seconds() < until;)
        take_signal(self, LOOK_SECONDS);
    while (take_signal(self, 0))
        continue;
    return !self->stop_signal;
}

static sf_status run_tries(struct supervisor *self, int *exit_status)
{
    do {
        int refusal;
        double now = sf_now_seconds();
        self->trial = (struct trial){.working = true,
                                     .looked_at = now,
                                     .sampled_at = now,
                                     .earlier_oom_kills = sf_oom_kills()};
        sf_shm_clear_progress(&self->shm);
        SF_TRY(sf_supervised_start(&self->job, self->options->command, &self->signals.original,
                                   &refusal));
        if (refusal) {
            report(self, (struct sf_run_event){SF_RUN_CANNOT_START, .error = refusal});
            *exit_status = refusal == ENOENT ? 127 : 126;
            return sf_supervised_kill(&self->job);
        }
        watch_try(self);
        SF_TRY(end_try(self));
        *exit_status = self->trial.ending.exit_status;
    } while (*exit_status != 0 && plan_restart(self));

    if (*exit_status != 0 && self->stop_signal) {
        report(self, (struct sf_run_event){SF_RUN_STOPPED, .signal = self->stop_signal,
                                           .step = self->trial.ending.step,
                                           .saved = self->trial.view.stopped_by != 0});
        if (sf_signal_preempts(self->stop_signal))
            *exit_status = 128 + self->stop_signal;
    }
    return SF_OK;
}

sf_status sf_supervise(const struct sf_run_options *options, int *exit_status)
{
    struct supervisor self = {.options = options};
    if (options->hang_seconds != SF_AUTO)
        self.watch.fixed_limit = (double)options->hang_seconds;
    sf_restart_policy_init(&self.policy, sf_now_seconds());
    sf_signals_take(&self.signals);
    SF_TRY(sf_shm_create(&self.shm, options->memory_every));
    sf_status status = sf_supervised_open(&self.job, SF_SHM_VARIABLE);
    if (status == SF_OK)
        status = run_tries(&self, exit_status);
    /*
     * It flushes after a success too, since the job may have ended without storing its last steps.
     */
    if (status == SF_OK && !sf_entries_look(&self.shm).superseded) {
        sf_shm_flush(&self.shm, SF_FLUSH_OWED, FLUSH_SECONDS, note_flush, &self);
        sf_shm_flush(&self.shm, SF_FLUSH_NEWEST, FLUSH_SECONDS, note_flush, &self);
    }
    sf_supervised_close(&self.job);
    sf_shm_close(&self.shm);
    return status;
}
