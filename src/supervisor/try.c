/* One try: start the job, watch it and the other machines, and end it. */
#include "base/memory.h"
#include "base/system.h"
#include "supervisor/state.h"

#include <sys/wait.h>

/* Reading all of /proc is costly, so it is done this seldom, and only while no step comes. */
#define WORK_SAMPLE_SECONDS 2.0

/*
 * A launcher gets this long to notice a dead rank, and to say what it knows. It gets less if it
 * must first wait for other ranks, which may be stuck in a collective.
 */
#define LAUNCHER_SECONDS 3.0
#define WAITING_LAUNCHER_SECONDS 1.0

/* What the command left behind, such as a pipe into a log, gets this long to finish by itself. */
#define SETTLE_SECONDS 0.25

static void pass_on(struct sf_supervisor *self, struct sf_signal signal)
{
    pid_t command = self->job.command;
    bool delivered = signal.whole_group && command && getpgid(command) == getpgrp();
    if (sf_signal_preempts(signal.number))
        delivered = sf_entries_signal(&self->shm, signal.number, self->try.told);
    if (!delivered && command)
        kill(command, signal.number);
}

static void look_at_machines(struct sf_supervisor *self)
{
    struct sf_invitation invitation;
    struct sf_run_event event;
    if (sf_shm_take_invitation(&self->shm, &invitation)) {
        sf_ring_join(&self->ring, &self->shm, &invitation, self->options->peer_copies);
        sf_machines_meet(&self->machines, &self->shm, &invitation);
    }
    sf_machines_look(&self->machines, &self->shm);
    if (sf_ring_look(&self->ring, &self->shm, &self->machines, &event))
        sf_report(self, event);
}

bool sf_look_around(struct sf_supervisor *self, double seconds)
{
    struct sf_signal signal = sf_signals_wait(&self->signals, seconds);
    look_at_machines(self);
    if (!signal.number)
        return false;
    if (signal.number != SIGUSR2 && !self->stop_signal) {
        self->stop_signal = signal.number;
        sf_report(self, (struct sf_run_event){SF_RUN_STOPPING, .signal = signal.number});
        /* The time that it has been quiet so far was under other limits. */
        if (!self->try.view.training)
            sf_hang_restart(&self->watch, false);
    }
    pass_on(self, signal);
    return true;
}

/* Returns whether the job has stepped since the last look. */
static bool read_entries(struct sf_supervisor *self, double now)
{
    struct sf_try *try = &self->try;
    const struct sf_rank_entry *entries = self->shm.header->entries;
    struct sf_entries_view view = sf_entries_look(&self->shm);
    bool stepped = view.beats != try->view.beats;
    if (stepped)
        sf_restart_policy_note_step(&self->policy, entries, now);
    /* A job may also go on with fewer machines, where its launcher allows that. */
    if (stepped && !self->machines.lost)
        self->machines.lost_at = 0;
    try->short_of_machine &= self->machines.lost_at > 0;

    /* The first to die is the cause: the launcher kills the others. */
    if (view.dead.pid && !try->view.dead.pid) {
        try->ending.rank = view.dead;
        try->dead_since = now;
    }
    if (!view.dead.pid)
        try->ending.rank = view.dead;
    try->view = view;

    struct sf_run_event event = {.kind = SF_RUN_RESUMED};
    if (!try->resumption_told &&
        sf_restart_policy_find_resumption(&self->policy, entries, now, &event.resumption) &&
        (self->restarts > 0 || event.resumption.source == SF_FROM_PEER)) {
        try->resumption_told = true;
        if (self->restarts == 0)
            event.resumption.lost_steps = -1;
        sf_report(self, event);
    }
    return stepped;
}

static bool hangs(struct sf_supervisor *self, bool stepped, double now)
{
    struct sf_try *try = &self->try;
    if (stepped) {
        try->working = true;
        try->frozen = false;
        try->sampled_at = now;
    } else if (now - try->sampled_at >= WORK_SAMPLE_SECONDS) {
        try->working = sf_supervised_worked(&self->job, now - try->sampled_at);
        /* A restarted rank that stops before it has a checkpointer is in no entry. */
        try->frozen = try->view.beats == 0 && sf_restart_policy_best(&self->policy) >= 0 &&
                      sf_supervised_was_frozen(&self->job);
        try->sampled_at = now;
    }
    struct sf_rank frozen = sf_entries_find_in_state(&self->shm, 'T');
    struct sf_observation seen = {.seconds = now - try->looked_at,
                                  .stepped = stepped,
                                  .training = try->view.training,
                                  .stopping = self->stop_signal != 0,
                                  .working =
                                      try->working || try->view.waiting || try->short_of_machine,
                                  .frozen = frozen.pid != 0 || try->frozen,
                                  .debugged = sf_entries_find_in_state(&self->shm, 't').pid != 0};
    try->looked_at = now;
    try->ending.hang = sf_hang_judge(&self->watch, &seen);
    try->ending.hung_seconds = self->watch.quiet;
    if (try->ending.hang == SF_HUNG_FROZEN) {
        try->ending.rank = frozen;
        try->ending.hung_seconds = self->watch.frozen;
    }
    return try->ending.hang != SF_NOT_HUNG;
}

bool sf_replacement_is_overdue(const struct sf_supervisor *self)
{
    double since = self->machines.lost_at;
    return since > 0 && sf_now_seconds() - since >= (double)self->options->replacement_seconds;
}

static void tell_failure(struct sf_supervisor *self)
{
    sf_machines_tell(&self->machines, SF_FAILED, ~self->machines.rank);
}

static bool has_told_failure(const struct sf_machines *machines)
{
    return machines->peers && machines->own.of[SF_FAILED] >> 32 == machines->try;
}

/* A failure that this machine has told of already stays the cause. */
static bool has_failed_elsewhere(struct sf_supervisor *self)
{
    const struct sf_machines *machines = &self->machines;
    struct sf_ending *ending = &self->try.ending;
    int64_t failed = sf_machines_heard(machines, SF_FAILED);
    if (has_told_failure(machines))
        return false;
    if (machines->lost || sf_replacement_is_overdue(self)) {
        ending->where = SF_MACHINE_LOST;
        ending->machine = machines->lost_rank;
    } else if (failed >= 0) {
        ending->where = SF_FAILED_ELSEWHERE;
        ending->machine = ~(uint32_t)failed;
    }
    return ending->where != SF_FAILED_HERE;
}

/* Ranks that have saved for the signal end by themselves. Others would wait for the absent ones. */
static bool is_left_behind(struct sf_supervisor *self, double now)
{
    struct sf_try *try = &self->try;
    if (!self->machines.heard.of[SF_STOP_SIGNAL] || try->view.stopped_by || try->view.waiting)
        return false;
    if (try->stopped_elsewhere_at == 0)
        try->stopped_elsewhere_at = now;
    return try->view.beats == 0 ||
           now - try->stopped_elsewhere_at > (double)self->options->grace_seconds;
}

static void tend_standby(struct sf_supervisor *self)
{
    const struct sf_entries_view *view = &self->try.view;
    for (const char *note; (note = sf_standby_next_note(&self->standby));)
        sf_report(self, (struct sf_run_event){SF_RUN_COLD_START, .why_cold = note});
    bool may_restart =
        !self->stop_signal && self->restarts - self->excused_restarts < self->options->max_restarts;
    sf_standby_tend(&self->standby, &self->job, &self->shm,
                    may_restart && view->training && !view->starting);
}

/* Returns when the job has ended, or must be ended. */
static void watch_try(struct sf_supervisor *self)
{
    for (;;) {
        sf_look_around(self, SF_LOOK_SECONDS);
        sf_supervised_reap(&self->job);
        /* A signal to the whole group is here by the time that it has killed the command. */
        while (!self->job.command && sf_look_around(self, 0))
            continue;
        double now = sf_now_seconds();
        tend_standby(self);
        bool stepped = read_entries(self, now);
        /* A rank may leave by _exit(0), so its death is no failure until something else says so. */
        if (self->try.view.dead.pid && sf_machines_heard(&self->machines, SF_FAILED) >= 0)
            tell_failure(self);
        if (has_failed_elsewhere(self) || is_left_behind(self, now))
            return;
        /* There is nothing to save, and torchrun ignores signals while it waits for a machine. */
        if (self->stop_signal && self->try.short_of_machine && self->try.view.beats == 0)
            return;
        /* Reaches ranks that have only now stepped. They may outlive a shell that started them. */
        bool saving = sf_signal_preempts(self->stop_signal) &&
                      sf_entries_signal(&self->shm, self->stop_signal, self->try.told);
        if (!self->job.command && !saving)
            return;
        double patience = self->try.view.training ? WAITING_LAUNCHER_SECONDS : LAUNCHER_SECONDS;
        if (self->try.view.dead.pid && now - self->try.dead_since > patience)
            return;
        if (self->options->hang_seconds != 0 && hangs(self, stepped, now))
            return;
    }
}

/* Leaves no process of the job, and completes the try's ending. */
static sf_status end_try(struct sf_supervisor *self)
{
    struct sf_supervised *job = &self->job;
    struct sf_ending *ending = &self->try.ending;
    ending->ended_here = job->command != 0;
    bool stopping =
        self->stop_signal || self->try.view.stopped_by || self->machines.heard.of[SF_STOP_SIGNAL];
    bool failed = job->command ? ending->hang || ending->rank.pid
                               : job->wait_status != 0 && (ending->rank.pid || !stopping);
    if (ending->where == SF_FAILED_HERE && failed)
        tell_failure(self);
    if (!job->command && !ending->hang && !sf_supervised_ask_to_end(job, 0, SETTLE_SECONDS)) {
        /* After a failure, ranks would take SIGTERM for preemption, and may be stuck besides. */
        if (job->wait_status == 0 || self->stop_signal || self->try.view.stopped_by)
            sf_supervised_ask_to_end(job, SIGTERM, (double)self->options->grace_seconds);
    }
    SF_TRY(sf_supervised_kill(job));
    struct sf_entries_view last = sf_entries_look(&self->shm);
    if (last.beats != self->try.view.beats)
        sf_restart_policy_note_step(&self->policy, self->shm.header->entries, sf_now_seconds());
    ending->out_of_memory = sf_oom_kills() > self->try.earlier_oom_kills;
    ending->step = self->policy.latest.step;
    ending->signal = WIFSIGNALED(job->wait_status) ? WTERMSIG(job->wait_status) : 0;
    ending->exit_status = ending->signal ? 128 + ending->signal : WEXITSTATUS(job->wait_status);
    /* The others have been told, and will not finish this try. */
    if (ending->exit_status == 0 && has_told_failure(&self->machines))
        ending->exit_status = EXIT_FAILURE;
    if (ending->where == SF_FAILED_HERE)
        sf_machines_tell(&self->machines, SF_EXIT_STATUS, (uint64_t)ending->exit_status);
    return SF_OK;
}

/* Another machine may yet fail, and could not start again without this one. */
static void await_all_finished(struct sf_supervisor *self)
{
    struct sf_machines *machines = &self->machines;
    sf_machines_tell(machines, SF_FINISHED, machines->try);
    while (!self->stop_signal && !machines->heard.of[SF_STOP_SIGNAL]) {
        if (has_failed_elsewhere(self))
            self->try.ending.exit_status = EXIT_FAILURE;
        if (self->try.ending.exit_status != 0 || sf_machines_all(machines, SF_FINISHED))
            return;
        sf_look_around(self, SF_LOOK_SECONDS);
    }
}

sf_status sf_make_try(struct sf_supervisor *self, int *refusal)
{
    double now = sf_now_seconds();
    self->try = (struct sf_try){.working = true,
                                .short_of_machine = self->machines.lost_at > 0,
                                .looked_at = now,
                                .sampled_at = now,
                                .earlier_oom_kills = sf_oom_kills()};
    sf_shm_clear_progress(&self->shm);
    sf_machines_begin_try(&self->machines);
    SF_TRY(sf_standby_start_job(&self->standby, &self->job, refusal));
    if (*refusal)
        return sf_supervised_kill(&self->job);
    watch_try(self);
    SF_TRY(end_try(self));
    if (self->try.ending.exit_status == 0)
        await_all_finished(self);
    return SF_OK;
}
