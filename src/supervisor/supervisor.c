/* The supervisor's loop: make a try, flush, and agree with the other machines whether to try again.
 */
#include "base/system.h"
#include "shm/peer_memory.h"
#include "supervisor/python.h"
#include "supervisor/state.h"

/* Other machines get this long to write their parts, once this machine's are written. */
#define FLUSH_SECONDS 60.0
#define FLUSH_BEFORE_RESTART_SECONDS 15.0
/* For the store to show a part that is known to be written, and for one that may never come. */
#define WRITTEN_PART_SECONDS 0.5
#define LOST_PART_SECONDS 3.0
/* A launcher that cannot reach a lost machine may fail at once, again and again. */
#define SHORT_OF_MACHINE_DELAY_SECONDS 4.0
#define OUTAGE_PROBE_SECONDS 2.0
enum { MAX_FAILED_FLUSHES = 3 };

struct flushing {
    struct sf_supervisor *self;
    bool last; /* the others leave once they have flushed */
    bool probes;
};

/* Returns whether the store is to be waited for. */
static bool note_outage(struct sf_supervisor *self, const struct sf_flushed *flushed)
{
    if (flushed->status != SF_UNREACHABLE || self->stop_signal)
        return false;
    if (self->away_since == 0) {
        self->away_since = sf_now_seconds();
        sf_report(self, (struct sf_run_event){SF_RUN_AWAITING_STORE, .flushed = flushed});
    }
    bool waits = sf_now_seconds() - self->away_since < (double)flushed->outage_seconds;
    self->awaits_store |= waits;
    return waits;
}

static void note_flush(void *context, const struct sf_flushed *flushed)
{
    const struct flushing *flushing = context;
    struct sf_supervisor *self = flushing->self;
    bool awaited = (flushing->last || flushing->probes) && note_outage(self, flushed);
    if (awaited || flushing->probes)
        return;
    /* A part that another machine had yet to capture says nothing against the store. */
    self->flush_failed |= flushed->status != SF_OK && flushed->status != SF_RANKS;
    self->flush_partial |= !flushed->whole || flushed->status == SF_RANKS;
    sf_report(self, (struct sf_run_event){SF_RUN_FLUSHED, .flushed = flushed});
}

static double await_parts(void *context)
{
    const struct flushing *flushing = context;
    struct sf_supervisor *self = flushing->self;
    const struct sf_machines *machines = &self->machines;
    if (!machines->peers)
        return flushing->last ? FLUSH_SECONDS : FLUSH_BEFORE_RESTART_SECONDS;
    uint64_t ended = flushing->last ? UINT64_MAX : machines->try;
    for (double since = sf_now_seconds();
         machines->heard.of[SF_ENDED] < ended && sf_now_seconds() - since < FLUSH_SECONDS;)
        sf_look_around(self, SF_LOOK_SECONDS);
    return machines->lost_at > 0 ? LOST_PART_SECONDS : WRITTEN_PART_SECONDS;
}

static void flush(struct sf_supervisor *self, enum sf_flush which, bool last)
{
    self->flush_failed = self->flush_partial = self->awaits_store = false;
    struct sf_flusher flusher = {.context =
                                     &(struct flushing){self, last, which == SF_FLUSH_NOTHING},
                                 .report = note_flush,
                                 .await_others = await_parts,
                                 .copies = (struct sf_volume *)self->ring.served,
                                 .is_at_its_maker = sf_ring_previous_has,
                                 .lacks_machine = self->machines.lost_at > 0};
    sf_shm_flush(&self->shm, which, &flusher);
}

/*
 * The next try may resume past a snapshot that was owed to the store, and would never write it.
 * Returns false if the store keeps refusing: a job that lives on in memory alone is at risk.
 */
static bool finish_writing(struct sf_supervisor *self)
{
    flush(self, SF_FLUSH_OWED, false);
    self->failed_flushes = self->flush_failed ? self->failed_flushes + 1 : 0;
    return self->failed_flushes < MAX_FAILED_FLUSHES;
}

/* Images that the store does not get stay, and the next try frees them once it has resumed. */
static void give_up_images(struct sf_supervisor *self)
{
    sf_report(self, (struct sf_run_event){SF_RUN_SHORT_OF_MEMORY,
                                          .starved = self->shm.header->oom_kills >=
                                                     SF_OOM_KILLS_TO_STARVE});
    flush(self, SF_FLUSH_NEWEST, false);
    for (size_t entry = 0; entry < SF_RANK_ENTRIES && !self->flush_failed && !self->flush_partial;
         entry++)
        sf_shm_free_arena(&self->shm, entry);
}

/* Takes in a stop on another machine too. */
static bool is_stopping(struct sf_supervisor *self)
{
    if (!self->stop_signal)
        self->stop_signal = (int)self->machines.heard.of[SF_STOP_SIGNAL];
    return self->stop_signal != 0;
}

static void pause_unless_stopping(struct sf_supervisor *self, double seconds)
{
    for (double until = sf_now_seconds() + seconds; !is_stopping(self) && sf_now_seconds() < until;)
        sf_look_around(self, SF_LOOK_SECONDS);
}

/* No try can resume while the store is away. Returns whether it was, and so was waited for. */
static bool outwait_outage(struct sf_supervisor *self)
{
    bool waited = false;
    for (flush(self, SF_FLUSH_NOTHING, false); self->awaits_store;
         flush(self, SF_FLUSH_NOTHING, false)) {
        waited = true;
        pause_unless_stopping(self, OUTAGE_PROBE_SECONDS);
        if (is_stopping(self))
            break;
    }
    return waited;
}

/* The images end with this process, so it stays for as long as the job would have trained on. */
static void flush_at_end(struct sf_supervisor *self)
{
    do {
        flush(self, SF_FLUSH_OWED, true);
        if (!self->awaits_store)
            flush(self, SF_FLUSH_NEWEST, true);
        if (self->awaits_store)
            pause_unless_stopping(self, OUTAGE_PROBE_SECONDS);
    } while (self->awaits_store);
}

/* Tells why the try ended, unless it is no failure, and finds out whether the job is to stop. */
static void explain_ending(struct sf_supervisor *self)
{
    const struct sf_ending *ending = &self->try.ending;
    bool broke = ending->hang || ending->rank.pid || ending->where != SF_FAILED_HERE;
    /* A launcher sends SIGTERM to the ranks that outlive a dead one. That is no preemption. */
    if (!self->stop_signal && !ending->rank.pid)
        self->stop_signal = self->try.view.stopped_by;
    /* This is Ctrl-C, when the command has taken the terminal for a process group of its own. */
    if (!self->stop_signal && ending->signal == SIGINT)
        self->stop_signal = SIGINT;
    if (!is_stopping(self) || (broke && ending->signal != self->stop_signal))
        sf_report(self, (struct sf_run_event){SF_RUN_FAILED, .ending = *ending});
}

static bool give_up(const struct sf_supervisor *self, struct sf_run_event why)
{
    sf_report(self, why);
    return false;
}

/* Returns whether this machine is for another try. If so, it has written what it owed the store. */
static bool is_worth_a_restart(struct sf_supervisor *self, double *delay)
{
    const struct sf_try *try = &self->try;
    /* A restart would take the run back from the job that has it now. */
    if (sf_entries_look(&self->shm).superseded)
        return give_up(self, (struct sf_run_event){.kind = SF_RUN_SUPERSEDED});
    /* A restart would find its program read already, and end with success. */
    if (sf_reads_program_from_input(self->options->command) && !isatty(STDIN_FILENO))
        return give_up(self, (struct sf_run_event){.kind = SF_RUN_PROGRAM_CONSUMED});
    unsigned vain_tries = self->policy.vain_tries;
    sf_restart_policy_note_failure(&self->policy, self->shm.header->entries);
    bool vain = self->policy.vain_tries > vain_tries;
    self->away_since = vain ? self->away_since : 0;
    bool lacked_store = vain && outwait_outage(self);
    if (vain && (self->machines.lost_at > 0 || lacked_store))
        self->policy.vain_tries = vain_tries;
    self->excused_restarts += try->short_of_machine || lacked_store;
    if (self->stop_signal)
        return false;
    if (self->restarts >= self->options->max_restarts + self->excused_restarts &&
        self->options->max_restarts != UINT64_MAX)
        return give_up(self, (struct sf_run_event){.kind = SF_RUN_OUT_OF_RESTARTS});
    /* A try that lacked the memory which stillframe held says nothing about the next. */
    bool relieved = try->ending.out_of_memory && sf_restart_policy_best(&self->policy) >= 0 &&
                    sf_shm_ask_for_less_memory(&self->shm);
    if (relieved)
        self->policy.vain_tries = 0;
    if (!sf_restart_policy_plan_restart(&self->policy, delay))
        return give_up(self, (struct sf_run_event){SF_RUN_NO_PROGRESS,
                                                   .step = sf_restart_policy_best(&self->policy),
                                                   .vain_tries = self->policy.vain_tries});
    if (try->short_of_machine && !self->machines.lost)
        *delay = SHORT_OF_MACHINE_DELAY_SECONDS;
    if (!finish_writing(self))
        return give_up(self, (struct sf_run_event){.kind = SF_RUN_NOTHING_DURABLE});
    if (relieved)
        give_up_images(self);
    return true;
}

static bool no_machine_comes(const struct sf_supervisor *self)
{
    return sf_replacement_is_overdue(self) ||
           self->machines.heard.of[SF_GAVE_UP] == SF_EXIT_MACHINE_LOST;
}

/* A new launcher would join the rendezvous of an old one that is still there, so all must end
 * first. */
static bool agree_on_restart(struct sf_supervisor *self, double *delay)
{
    struct sf_machines *machines = &self->machines;
    bool willing = !no_machine_comes(self) && is_worth_a_restart(self, delay);
    if (!willing && !self->stop_signal)
        sf_machines_tell(machines, SF_GAVE_UP, no_machine_comes(self) ? SF_EXIT_MACHINE_LOST : 1);
    sf_machines_tell(machines, SF_DELAY_MS, (uint64_t)(*delay * 1e3));
    sf_machines_tell(machines, SF_ENDED, machines->try);
    while (!is_stopping(self) && !sf_machines_all(machines, SF_ENDED))
        sf_look_around(self, SF_LOOK_SECONDS);
    *delay = sf_later(*delay, (double)sf_machines_heard(machines, SF_DELAY_MS) / 1e3);
    if (is_stopping(self))
        return false;
    if (no_machine_comes(self))
        return give_up(self,
                       (struct sf_run_event){SF_RUN_NO_MACHINE, .machine = machines->lost_rank});
    if (willing && machines->heard.of[SF_GAVE_UP])
        return give_up(self, (struct sf_run_event){.kind = SF_RUN_GAVE_UP_ELSEWHERE});
    return willing;
}

static bool plan_restart(struct sf_supervisor *self)
{
    double delay = 0;
    explain_ending(self);
    if (self->stop_signal || !agree_on_restart(self, &delay))
        return false;
    if (self->machines.lost)
        sf_report(self, (struct sf_run_event){SF_RUN_AWAITING_MACHINE,
                                              .machine = self->machines.lost_rank});
    self->restarts++;
    sf_hang_restart(&self->watch, self->try.ending.hang && self->policy.vain_tries > 0);
    const char *why_cold =
        sf_standby_why_cold(&self->standby, &self->job, self->try.ending.step >= 0);
    sf_report(self, (struct sf_run_event){SF_RUN_RESTARTING, .delay_seconds = delay,
                                          .warm = self->job.standby != 0, .why_cold = why_cold});
    pause_unless_stopping(self, delay);
    while (sf_look_around(self, 0))
        continue;
    return !is_stopping(self);
}

/* A machine that was ended for another's sake exits as that one does. */
static int status_after_failure(struct sf_supervisor *self)
{
    const struct sf_ending *ending = &self->try.ending;
    int64_t elsewhere = sf_machines_heard(&self->machines, SF_EXIT_STATUS);
    if (self->stop_signal) {
        sf_report(self, (struct sf_run_event){SF_RUN_STOPPED, .signal = self->stop_signal,
                                              .step = ending->step,
                                              .saved = self->try.view.stopped_by &&
                                                       !sf_entries_look(&self->shm).stop_failed});
        bool by_signal = sf_signal_preempts(self->stop_signal) ||
                         (ending->ended_here &&
                          (self->machines.heard.of[SF_STOP_SIGNAL] || self->try.short_of_machine));
        return by_signal ? 128 + self->stop_signal : ending->exit_status;
    }
    if (self->machines.lost_at > 0 || no_machine_comes(self))
        return SF_EXIT_MACHINE_LOST;
    return ending->where == SF_FAILED_ELSEWHERE && elsewhere > 0 && elsewhere <= UINT8_MAX
               ? (int)elsewhere
               : ending->exit_status;
}

static sf_status run_tries(struct sf_supervisor *self, int *exit_status)
{
    struct sf_machines *machines = &self->machines;
    int refusal = 0;
    do
        SF_TRY(sf_make_try(self, &refusal));
    while (!refusal && self->try.ending.exit_status != 0 && plan_restart(self));

    *exit_status = self->try.ending.exit_status == 0 ? 0 : status_after_failure(self);
    if (refusal) {
        sf_report(self, (struct sf_run_event){SF_RUN_CANNOT_START, .error = refusal});
        *exit_status = refusal == ENOENT ? 127 : 126;
        sf_machines_tell(machines, SF_EXIT_STATUS, (uint64_t)*exit_status);
    }
    if (*exit_status != 0 && self->stop_signal) {
        sf_machines_tell(machines, SF_STOP_SIGNAL, (uint64_t)self->stop_signal);
    } else if (*exit_status != 0) {
        sf_machines_tell(machines, SF_GAVE_UP,
                         *exit_status == SF_EXIT_MACHINE_LOST ? SF_EXIT_MACHINE_LOST : 1);
        sf_machines_tell(machines, SF_FAILED, ~machines->rank);
    }
    return SF_OK;
}

static void sum_up(struct sf_supervisor *self)
{
    struct sf_ledger *ledger = &self->shm.header->ledger;
    bool stepped = sf_ledger_read(ledger).whole_seconds > 0;
    sf_ledger_count(ledger, stepped ? SF_ENDING : SF_STARTUP, sf_now_seconds());
    sf_report(self, (struct sf_run_event){SF_RUN_SUMMARY, .goodput = sf_ledger_read(ledger)});
}

sf_status sf_supervise(const struct sf_run_options *options, int *exit_status)
{
    struct sf_supervisor self = {.options = options};
    if (options->hang_seconds != SF_AUTO)
        self.watch.fixed_limit = (double)options->hang_seconds;
    sf_restart_policy_init(&self.policy, sf_now_seconds());
    sf_signals_take(&self.signals);
    SF_TRY(sf_peer_traffic_class(&(uint64_t){0}));
    SF_TRY(sf_shm_create(&self.shm, options->memory_every));
    sf_standby_open(&self.standby, options->command, &self.signals.original, options->standby);
    sf_status status = sf_supervised_open(&self.job, SF_SHM_VARIABLE);
    if (status == SF_OK)
        status = run_tries(&self, exit_status);
    sf_standby_close(&self.standby, &self.job);
    /*
     * It flushes after a success too, since the job may have ended without storing its last steps.
     */
    if (status == SF_OK && !sf_entries_look(&self.shm).superseded)
        flush_at_end(&self);
    sf_ring_close(&self.ring);
    /* A machine on which the supervisor itself has failed needs replacing. */
    sf_peers_leave(self.machines.peers, status == SF_OK);
    if (status == SF_OK)
        status = sf_supervised_kill(&self.job);
    if (status == SF_OK)
        sum_up(&self);
    sf_supervised_close(&self.job);
    sf_shm_close(&self.shm);
    return status;
}
