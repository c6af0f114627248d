/*
 * Decides what a step does. Each rank gives its status, and the largest of each field holds for
 * all. A round takes time, so the ranks act on the one that they started at the step before.
 */
#include "checkpointer/checkpointer.h"

enum { BUSY, EARLY, RETAKE, MEMORY_EARLY, NO_MEMORY, COMPARE, STOP, UNPREPARED };

/* This value of RETAKE asks for a durable snapshot to take the place of the images. */
enum { FOR_WANT_OF_MEMORY = 2 };

/* The server is probed this long before a snapshot is due, so that its answer is fresh. */
#define PROBE_AHEAD_SECONDS 0.5

/* After this much work, the wait for staging memory is a small price for having it safe. */
#define PREPARING_SECONDS 60.0

/* Steps beside a durable snapshot say nothing about the copies to the next machine. */
static void time_copies(struct sf_checkpointer *self, double step_seconds)
{
    struct sf_ring_entry *protection = sf_shm_protection(&self->shm);
    uint32_t copies = protection->copies;
    if (step_seconds > 0 && !self->step_is_busy && protection->role == SF_IN_RING) {
        sf_slowdown_note_step(&self->schedule.copy_slowdown, step_seconds,
                              copies % 2 || copies != self->copies_seen);
        protection->rest_seconds = sf_schedule_rest_between_copies(&self->schedule, step_seconds);
    }
    self->copies_seen = copies;
}

static void time_step(struct sf_checkpointer *self, int64_t step)
{
    struct sf_writer_status writer = sf_writer_status(self->writer);
    struct sf_schedule *schedule = &self->schedule;
    double now = sf_now_seconds();
    double step_seconds = self->step_at > 0 ? now - self->step_at - self->held_seconds : 0;
    if (self->step_at > 0)
        sf_slowdown_note_step(&schedule->slowdown, step_seconds, self->step_is_busy);
    time_copies(self, step_seconds);
    self->trainer = pthread_self();
    sf_shm_count_step(&self->shm, step,
                      self->held_seconds + atomic_exchange(&self->waited_seconds, 0));
    self->step_at = now;
    self->held_seconds = 0;
    self->step_is_busy = writer.writing || writer.pruning;
    self->figures.latest_step = step;
    sf_publish_figures(self);
    double probe_at = schedule->taken_at + self->figures.interval.seconds - PROBE_AHEAD_SECONDS;
    if (schedule->spreads && !self->step_is_busy && now + schedule->slowdown.mean >= probe_at)
        sf_writer_probe_load_at(
            self->writer, sf_later(probe_at, now + schedule->slowdown.mean - PROBE_AHEAD_SECONDS));
}

/*
 * Pinned memory is slow to make, and training would wait for it in the first snapshot. So that
 * leaves the first step to sf_prepare(), and comes once the memory is there.
 */
static bool awaits_staging(struct sf_checkpointer *self, double now)
{
    if (self->any_taken || !sf_capture_has_gpu(self->capture) ||
        now - self->started_at > PREPARING_SECONDS)
        return false;
    bool is_first_step = self->schedule.last_step == self->first_step;
    return self->prepared ? sf_capture_is_preparing(self->capture) : is_first_step;
}

static void read_rank_status(struct sf_checkpointer *self, uint64_t *rank_status)
{
    struct sf_writer_status writer = sf_writer_status(self->writer);
    double now = sf_now_seconds();
    rank_status[BUSY] = writer.writing || writer.offline;
    rank_status[RETAKE] = writer.dropped_step >= 0;
    self->schedule.store = writer.load;
    rank_status[COMPARE] =
        !self->replicas_known || (rank_status[RETAKE] && writer.dropped_for == SF_MISMATCH);
    rank_status[RETAKE] |=
        self->memory_writer.pressure == SF_WANTS_DURABLE ? FOR_WANT_OF_MEMORY : 0;
    bool awaits = awaits_staging(self, now);
    rank_status[UNPREPARED] = !self->prepared && sf_capture_has_gpu(self->capture);
    rank_status[EARLY] = awaits || sf_schedule_is_early(&self->schedule, now);
    rank_status[MEMORY_EARLY] = awaits || sf_schedule_is_early_for_memory(&self->schedule, now) ||
                                !sf_memory_writer_wait(&self->memory_writer, 0);
    rank_status[NO_MEMORY] = !sf_memory_writer_is_on(&self->memory_writer) ||
                             self->memory_writer.pressure == SF_AWAITS_DURABLE;
    rank_status[STOP] = self->stop_signal ? 0 : (uint64_t)self->stop_asked;
}

static void act_on(struct sf_checkpointer *self, const uint64_t *rank_status)
{
    struct sf_decision *decision = &self->decision;
    const struct sf_schedule *schedule = &self->schedule;
    bool busy = rank_status[BUSY] || self->status_is_stale;
    decision->may_begin = !busy;
    decision->stop_signal = (int)rank_status[STOP];
    decision->reason = rank_status[STOP] ? SF_FOR_SAVE : SF_FOR_STEP;
    decision->durable = rank_status[STOP] || (rank_status[RETAKE] && !busy) ||
                        sf_schedule_due(schedule, decision->step, busy || rank_status[EARLY]);
    decision->in_memory =
        !rank_status[NO_MEMORY] && !(busy && self->id.attempt == 0) &&
        sf_schedule_due_in_memory(schedule, decision->step, rank_status[MEMORY_EARLY]);
    decision->compare = rank_status[STOP] || rank_status[COMPARE];
    decision->prepares = rank_status[UNPREPARED];
    decision->cause = rank_status[STOP]                             ? "preemption"
                      : !decision->durable                          ? "memory"
                      : sf_schedule_keeps(schedule, decision->step) ? "keep_every"
                      : rank_status[RETAKE] == FOR_WANT_OF_MEMORY   ? "memory"
                      : rank_status[RETAKE]                         ? "retake"
                                                                    : "schedule";
}

static sf_status decide_together(struct sf_checkpointer *self)
{
    const struct sf_decision *decision = &self->decision;
    struct sf_round round = {SF_CALL_STEP, decision->step};
    uint64_t rank_status[SF_ROUND_VALUES];
    bool found;
    SF_TRY(sf_ranks_collect(&self->ranks, rank_status, &found));
    if (!found) {
        read_rank_status(self, rank_status);
        SF_TRY(sf_ranks_max(&self->ranks, round, rank_status));
    }
    act_on(self, rank_status);
    self->status_is_stale = false;

    /* The next round gets the status as it will be once this step's snapshot is taken. */
    bool taking = sf_decision_takes(decision);
    read_rank_status(self, rank_status);
    rank_status[BUSY] |= decision->durable;
    rank_status[MEMORY_EARLY] |= taking;
    rank_status[COMPARE] &= !(taking && decision->compare);
    rank_status[STOP] = decision->stop_signal ? 0 : rank_status[STOP];
    return sf_ranks_start(&self->ranks, round, rank_status);
}

bool sf_decision_may_skip(const struct sf_checkpointer *self)
{
    const struct sf_decision *decision = &self->decision;
    return !decision->durable ||
           (decision->reason == SF_FOR_STEP && self->schedule.every == SF_AUTO &&
            !sf_schedule_keeps(&self->schedule, decision->step));
}

/* A save cannot be retaken, so the ranks compare their tensors afresh. */
static void decide_on_save(struct sf_checkpointer *self)
{
    bool several = sf_ranks_are_several(&self->ranks);
    self->decision.reason = SF_FOR_SAVE;
    self->decision.durable = true;
    self->decision.compare = self->status_is_stale = several;
}

void sf_decide_on_rollback(struct sf_checkpointer *self)
{
    if (!self->decision.durable)
        self->decision.cause = "rollback";
    self->decision.rolls_back = true;
    decide_on_save(self);
}

sf_status sf_decide(struct sf_checkpointer *self, int64_t step, enum sf_reason reason)
{
    struct sf_decision *decision = &self->decision;
    bool several = sf_ranks_are_several(&self->ranks);
    *decision = (struct sf_decision){.step = step,
                                     .asked = reason,
                                     .reason = reason,
                                     .cause = reason >= SF_FOR_END ? "end" : "save"};
    bool is_new = step != self->schedule.last_step;
    if (is_new)
        time_step(self, step);
    if (reason != SF_FOR_STEP) {
        decide_on_save(self);
    } else if (is_new && several) {
        SF_TRY(decide_together(self));
    } else if (is_new) {
        uint64_t rank_status[SF_ROUND_VALUES];
        read_rank_status(self, rank_status);
        act_on(self, rank_status);
    }
    decision->compare &= several;
    decision->made = true;
    /* Whatever fails on one rank from here on, they all go on counting alike. */
    if (several)
        self->schedule.last_step = step;
    self->id.sequence += sf_decision_takes(decision);
    return SF_OK;
}
