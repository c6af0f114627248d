/* The calls that take a snapshot, and the time that training loses in them. */
#include "checkpointer/checkpointer.h"
#include "store/tensor.h"

#define NO_WAIT_SECONDS 0.0001

static sf_status check_never_committed(struct sf_volume *volume)
{
    struct sf_catalog catalog = {.volume = volume};
    SF_TRY(sf_catalog_refresh(&catalog));
    bool committed = sf_catalog_ever_committed(&catalog);
    sf_catalog_free(&catalog);
    return committed ? sf_fail(SF_INVALID,
                               "%s already has snapshots. Call restore() to continue from them, or "
                               "pass fresh=True to start over",
                               volume->location)
                     : SF_OK;
}

static sf_status check_may_write(struct sf_checkpointer *self, struct sf_round round)
{
    if (self->partly_restored)
        return sf_fail(SF_INVALID,
                       "a restore failed and left the state partly filled, so it is not "
                       "saved. Restore another step first");
    if (self->may_write)
        return SF_OK;
    SF_TRY(sf_ranks_vote(&self->ranks, round,
                         self->ranks.team.rank == 0 ? check_never_committed(self->volume) : SF_OK));
    self->may_write = true;
    return SF_OK;
}

static void charge(struct sf_checkpointer *self, double blocked_seconds, double stalled_seconds)
{
    self->schedule.cost_seconds += blocked_seconds;
    self->held_seconds += blocked_seconds + stalled_seconds;
    self->figures.blocked_seconds = self->schedule.cost_seconds;
    self->figures.stalled_seconds += stalled_seconds;
    sf_publish_figures(self);
}

static struct sf_round round_for(enum sf_reason reason, int64_t step)
{
    return (struct sf_round){reason == SF_FOR_STEP ? SF_CALL_STEP : SF_CALL_SAVE, step};
}

static struct sf_round round_of(const struct sf_decision *decision)
{
    return round_for(decision->asked, decision->step);
}

/* Waits until the snapshot before is out of the way, and returns its failure. */
static sf_status await_turn(struct sf_checkpointer *self, int timeout_ms)
{
    const struct sf_decision *decision = &self->decision;
    double since = sf_now_seconds();
    sf_status status = SF_OK;
    if (decision->durable)
        status = sf_await_snapshot(self, SF_UNTIL_DURABLE, timeout_ms);
    else if (decision->in_memory && !sf_memory_writer_wait(&self->memory_writer, timeout_ms))
        status = SF_PENDING;
    else if ((status = sf_writer_wait(self->writer, SF_UNTIL_DURABLE, 0)) == SF_PENDING)
        status = SF_OK;
    double waited = sf_now_seconds() - since;
    if (waited > NO_WAIT_SECONDS && sf_decision_takes(decision))
        charge(self, 0, waited);
    return status;
}

static sf_status begin_if_first(struct sf_checkpointer *self, int timeout_ms)
{
    struct sf_decision *decision = &self->decision;
    if (self->id.attempt > 0 || !(decision->may_begin || sf_decision_takes(decision)))
        return SF_OK;
    double since = sf_now_seconds();
    sf_status status;
    sf_shm_note_waiting(&self->shm, true);
    do
        status = sf_begin(self, round_of(decision));
    while (status == SF_PENDING && timeout_ms == SF_FOREVER);
    sf_shm_note_waiting(&self->shm, false);
    /* Neither the wait nor the first writes say anything of what a step costs. */
    self->held_seconds += sf_now_seconds() - since;
    if (status == SF_UNREACHABLE && sf_decision_may_skip(self) &&
        sf_writer_drop_for_outage(self->writer, decision->step, decision->durable, since)) {
        decision->durable = decision->in_memory = decision->may_begin = false;
        self->status_is_stale = sf_ranks_are_several(&self->ranks);
        return SF_OK;
    }
    if (status == SF_SUPERSEDED)
        sf_shm_note_superseded(&self->shm);
    return sf_in_context(status, "cannot save step %" PRId64 " to %s", decision->step,
                         self->volume->location);
}

sf_status sf_due(sf_checkpointer *self, int64_t step, enum sf_reason reason, int timeout_ms,
                 bool *due)
{
    struct sf_decision *decision = &self->decision;
    *due = self->due = false;
    sf_capture_forget_ahead(self->capture);
    sf_regions_reclaim(0);
    sf_arena_relieve(&self->memory_writer, sf_writer_status(self->writer).writing);
    if (step < self->schedule.last_step)
        return sf_fail(SF_INVALID,
                       "step %" PRId64 " comes before step %" PRId64 ", which the run has reached. "
                       "Count finished optimizer steps across epochs, from what restore() returns",
                       step, self->schedule.last_step);
    SF_TRY(check_may_write(self, round_for(reason, step)));
    sf_shm_note_step(&self->shm, step);
    if (!decision->made || decision->step != step || decision->asked != reason)
        SF_TRY(sf_decide(self, step, reason));
    sf_status status = await_turn(self, timeout_ms);
    /* Ranks learn of a failure at different steps, and must all take what they have agreed on. */
    if (status == SF_PENDING || status == SF_SUPERSEDED ||
        (status != SF_OK && !sf_ranks_are_several(&self->ranks)))
        return status;
    if (status == SF_OK)
        SF_TRY(begin_if_first(self, timeout_ms));
    *due = self->due = sf_decision_takes(decision) && (status == SF_OK || self->id.attempt > 0);
    self->due_at = sf_now_seconds();
    if (!self->due)
        self->schedule.last_step = step;
    return status;
}

bool sf_due_is_durable(const sf_checkpointer *self)
{
    return self->due && self->decision.durable;
}

bool sf_due_is_rollback(const sf_checkpointer *self)
{
    return self->due && self->decision.rolls_back;
}

static sf_status check_due(const struct sf_checkpointer *self)
{
    return self->due ? SF_OK : sf_fail(SF_INVALID, "no snapshot is due. Call sf_due() first");
}

sf_status sf_digest_ahead(sf_checkpointer *self, const struct sf_streams *streams)
{
    SF_TRY(check_due(self));
    return sf_capture_digest_ahead(self->capture, streams);
}

/* Makes self->plan fit the state. The GPU idles while a plan is built, so one that fits is kept. */
static sf_status update_plan(struct sf_checkpointer *self, const struct sf_state *state,
                             bool durable)
{
    const struct sf_team *team = &self->ranks.team;
    const struct sf_tensor_set *unstable = sf_capture_unstable(self->capture);
    /* A snapshot that stays in memory must be whole on each machine. */
    bool by_machine = !durable && team->node_ranks < team->ranks && self->replicas.group_count > 0;
    struct sf_planning planning = {.unstable = unstable,
                                   .groups = self->replicas.groups,
                                   .group_count = self->replicas.group_count,
                                   .edition = unstable->count + self->replicas.comparisons,
                                   .staging_limit = self->staging_limit,
                                   .slot_bytes = sf_arena_slot_bytes(&self->memory_writer),
                                   .rank = team->rank,
                                   .by_machine = by_machine,
                                   .allow_non_finite = self->allow_non_finite};
    if (self->plan && sf_plan_fits(self->plan, state, &planning))
        return sf_check_state(&(struct sf_state){.values = state->values, .extra = state->extra});
    sf_plan_release(self->plan);
    self->plan = NULL;
    return sf_plan_build(state, &planning, &self->plan);
}

static sf_status plan_snapshot(struct sf_checkpointer *self, const struct sf_state *state,
                               bool durable, bool compare)
{
    sf_status status = update_plan(self, state, durable);
    if (compare) {
        SF_TRY(sf_replicas_compare(&self->replicas, &self->ranks, round_of(&self->decision), status,
                                   self->plan, &state->streams));
        status = update_plan(self, state, durable);
    }
    if (status == SF_OK && sf_ranks_are_several(&self->ranks))
        self->replicas_known = self->replicas.signature == sf_replicas_signature(self->plan);
    return status;
}

static sf_status fill_request(struct sf_checkpointer *self, const struct sf_state *state,
                              const char *tag, struct sf_save_request *request)
{
    const struct sf_decision *decision = &self->decision;
    *request = (struct sf_save_request){.source = sf_capture_blocks(self->capture),
                                        .id = self->id,
                                        .meta = self->meta,
                                        .reason = decision->cause,
                                        .durable = decision->durable,
                                        .prunes = decision->asked != SF_FOR_LEAVING,
                                        .may_skip = sf_decision_may_skip(self),
                                        .called_at = self->due_at};
    request->id.step = decision->step;
    SF_TRY(plan_snapshot(self, state, decision->durable, decision->compare));
    SF_TRY(sf_snapshot_open(&request->snapshot, self->plan));
    request->snapshot.check_collectives = self->check_collectives;
    request->snapshot.may_retake = decision->reason == SF_FOR_STEP;
    SF_TRY(sf_check_tag(tag));
    SF_TRY(sf_copy_text(tag, &request->tag));
    SF_TRY(sf_copy_text(state->values ? state->values : "", &request->values));
    return sf_copy_text(state->extra, &request->extra);
}

/* Takes over the request. One that is only for memory is passed over if no image is free. */
static sf_status start_request(struct sf_checkpointer *self, const struct sf_state *state,
                               const char *tag, struct sf_save_request *request)
{
    sf_status status = fill_request(self, state, tag, request);
    bool durable = request->durable;
    bool kept = status == SF_OK && sf_arena_admit(&self->memory_writer, request,
                                                  sf_writer_status(self->writer).writing);
    /* An image holds every byte, whatever the store has already. */
    request->snapshot.stage_all = kept;
    if (status == SF_OK && durable)
        status = sf_writer_prepare(self->writer, request);
    if (status == SF_OK && (kept || durable))
        status = sf_capture_start(self->capture, &request->snapshot, &state->streams);
    if (status != SF_OK || !(kept || durable)) {
        sf_save_request_free(request);
        return status;
    }
    sf_schedule_note(&self->schedule, self->due_at, durable);
    self->step_is_busy |= durable;
    /* Whatever led up to a save, such as an evaluation, is no part of its cost. */
    if (self->decision.asked != SF_FOR_STEP)
        self->step_at = 0;
    self->figures.state_bytes = self->plan->state_bytes;
    /* It was asked for, and a job that resumed past it from its peers would never store it. */
    if (durable && (self->decision.reason != SF_FOR_STEP ||
                    sf_schedule_keeps(&self->schedule, self->decision.step)))
        sf_shm_protection(&self->shm)->milestone = request->id.sequence;
    if (kept)
        sf_memory_writer_submit(&self->memory_writer, request);
    if (durable)
        sf_writer_submit(self->writer, request);
    sf_capture_protect(self->capture,
                       self->decision.reason == SF_FOR_SAVE ? SF_PROTECT_ALL : SF_PROTECT_UNSTABLE,
                       &state->streams);
    charge(self, sf_now_seconds() - self->due_at, 0);
    return SF_OK;
}

sf_status sf_take(sf_checkpointer *self, const struct sf_state *state, const char *tag)
{
    SF_TRY(check_due(self));
    struct sf_decision *decision = &self->decision;
    self->due = decision->made = false;
    self->prepared = self->any_taken = true;
    struct sf_save_request *request = sf_allocate(1, sizeof *request);
    sf_status status = request ? start_request(self, state, tag, request) : sf_fail_memory();
    if (status != SF_OK) {
        sf_error_prefix("cannot save step %" PRId64 " to %s", decision->step,
                        self->volume->location);
        return status;
    }
    self->schedule.last_step = decision->step;
    if (self->start == SF_START_FRESH)
        self->start = SF_START_RESUME;
    if (decision->stop_signal)
        self->stop_signal = decision->stop_signal;
    return SF_OK;
}

sf_status sf_prepare(sf_checkpointer *self, const struct sf_state *state)
{
    SF_TRY(sf_wait(self, SF_UNTIL_DURABLE, SF_FOREVER));
    const struct sf_decision *decision = &self->decision;
    bool compare = !self->prepared && decision->made && decision->prepares && decision->compare;
    self->prepared = true;
    SF_TRY(compare ? plan_snapshot(self, state, true, true) : update_plan(self, state, true));
    SF_TRY(sf_check_room(self, self->plan->state_bytes));
    /* How much a rank stages is not known until the ranks have compared their tensors. */
    if (sf_ranks_are_several(&self->ranks) && !compare)
        return SF_OK;
    sf_arena_fit(&self->memory_writer, self->plan, false);
    return sf_capture_prepare(self->capture, self->plan);
}

static sf_status take_if_due(sf_checkpointer *self, int64_t step, enum sf_reason reason,
                             const struct sf_state *state, const char *tag, bool *due)
{
    struct sf_error earlier = {0};
    sf_error_keep(&earlier, sf_due(self, step, reason, SF_FOREVER, due));
    bool rolls_back = sf_due_is_rollback(self);
    if (*due)
        sf_error_keep(&earlier, sf_take(self, state, tag));
    if (rolls_back && earlier.status == SF_OK)
        return sf_wait(self, SF_UNTIL_DURABLE, SF_FOREVER);
    return sf_error_raise(&earlier);
}

sf_status sf_step(sf_checkpointer *self, int64_t step, const struct sf_state *state, bool *taken)
{
    bool due;
    sf_status status = take_if_due(self, step, SF_FOR_STEP, state, NULL, &due);
    if (taken)
        *taken = status == SF_OK && due;
    return status == SF_OK && !due && !self->prepared ? sf_prepare(self, state) : status;
}

sf_status sf_save(sf_checkpointer *self, int64_t step, const struct sf_state *state,
                  const char *tag)
{
    bool due;
    return take_if_due(self, step, SF_FOR_SAVE, state, tag, &due);
}

sf_status sf_finish(sf_checkpointer *self, const struct sf_state *state)
{
    struct sf_error error = {0};
    bool due;
    sf_error_keep(&error, sf_wait(self, SF_UNTIL_DURABLE, SF_FOREVER));
    int64_t step = sf_unstored_step(self);
    if (error.status == SF_OK && step >= 0)
        sf_error_keep(&error, take_if_due(self, step, SF_FOR_END, state, NULL, &due));
    sf_explain_end(self, NULL);
    sf_error_keep(&error, sf_close(self));
    return sf_error_raise(&error);
}

sf_status sf_fence(sf_checkpointer *self, const struct sf_streams *streams)
{
    charge(self, sf_capture_protect(self->capture, SF_PROTECT_STABLE, streams), 0);
    return SF_OK;
}

sf_status sf_fence_without_spare(sf_checkpointer *self)
{
    charge(self, sf_capture_protect(self->capture, SF_PROTECT_BY_WAITING, NULL), 0);
    return SF_OK;
}

void sf_request_stop(sf_checkpointer *self, int signal_number)
{
    self->stop_asked = signal_number > 0 ? signal_number : 0;
    if (signal_number <= 0)
        self->stop_signal = 0;
}

int sf_stop_signal(const sf_checkpointer *self)
{
    return self->stop_signal;
}

void sf_give_up_on_ranks(sf_checkpointer *self)
{
    sf_writer_give_up_on_ranks(self->writer);
    if (sf_ranks_are_several(&self->ranks))
        sf_shm_note_failure(&self->shm);
}

sf_status sf_cancel(sf_checkpointer *self)
{
    if (sf_ranks_are_several(&self->ranks))
        return sf_fail(SF_INVALID, "one rank cannot cancel a snapshot of several. Let it end");
    sf_capture_report(self->capture, sf_fail(SF_CANCELLED, "it was interrupted"));
    return SF_OK;
}
