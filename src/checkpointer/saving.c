/* Taking a snapshot: the order of calls, and what the training thread loses. */
#include "checkpointer/checkpointer.h"
#include "save/placement.h"
#include "store/tensor.h"

#include <inttypes.h>

/* Every rank opens all of each sharer's segments to restore, so with many there are fewer each. */
enum { FEW_RANKS = 32, SEGMENTS_WITH_MANY_RANKS = 6 };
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
    sf_lock(&self->writer.monitor);
    self->writer.stats.blocked_seconds = self->schedule.cost_seconds;
    self->writer.stats.stalled_seconds += stalled_seconds;
    sf_show_schedule(self);
    sf_unlock(&self->writer.monitor);
}

static struct sf_round round_for(enum sf_reason reason, int64_t step)
{
    return (struct sf_round){reason == SF_FOR_STEP ? SF_CALL_STEP : SF_CALL_SAVE, step};
}

static struct sf_round round_of(const struct sf_decision *decision)
{
    return round_for(decision->asked, decision->step);
}

static void show_progress(struct sf_rank_entry *entry, int64_t step)
{
    if (entry && step > entry->step) {
        entry->step = step;
        entry->beats++;
    }
}

/* Also returns the failure of the snapshot before. */
static sf_status await_turn(struct sf_checkpointer *self, int timeout_ms)
{
    const struct sf_decision *decision = &self->decision;
    double since = sf_now_seconds();
    sf_status status = SF_OK;
    if (decision->durable)
        status = sf_wait(self, SF_UNTIL_DURABLE, timeout_ms);
    else if (decision->in_memory && !sf_memory_writer_wait(&self->memory_writer, timeout_ms))
        status = SF_PENDING;
    else if ((status = sf_writer_wait(&self->writer, SF_UNTIL_DURABLE, 0)) == SF_PENDING)
        status = SF_OK;
    double waited = sf_now_seconds() - since;
    if (waited > NO_WAIT_SECONDS && sf_decision_takes(decision))
        charge(self, 0, waited);
    return status;
}

static sf_status begin_if_first(struct sf_checkpointer *self, int timeout_ms)
{
    struct sf_decision *decision = &self->decision;
    struct sf_rank_entry *entry = self->memory_writer.entry;
    if (self->id.attempt > 0 || !(decision->may_begin || sf_decision_takes(decision)))
        return SF_OK;
    double since = sf_now_seconds();
    sf_status status;
    if (entry)
        entry->waiting++;
    do
        status = sf_begin(self, round_of(decision));
    while (status == SF_PENDING && timeout_ms == SF_FOREVER);
    if (entry)
        entry->waiting--;
    /* Neither the wait nor the first writes say anything of what a step costs. */
    self->held_seconds += sf_now_seconds() - since;
    if (status == SF_UNREACHABLE && sf_decision_may_skip(self) &&
        sf_writer_drop_for_outage(&self->writer, decision->step, decision->durable, since)) {
        decision->durable = decision->in_memory = decision->may_begin = false;
        self->status_is_stale = sf_ranks_are_several(&self->ranks);
        return SF_OK;
    }
    if (entry)
        entry->superseded |= status == SF_SUPERSEDED;
    if (status != SF_OK)
        sf_error_prefix("cannot save step %" PRId64 " to %s", decision->step,
                        self->volume->location);
    return status;
}

static bool is_writing(struct sf_checkpointer *self)
{
    sf_lock(&self->writer.monitor);
    bool writing = self->writer.request;
    sf_unlock(&self->writer.monitor);
    return writing;
}

sf_status sf_due(sf_checkpointer *self, int64_t step, enum sf_reason reason, int timeout_ms,
                 bool *due)
{
    struct sf_decision *decision = &self->decision;
    *due = self->due = false;
    sf_capture_forget_ahead(self->capture);
    sf_regions_reclaim(0);
    sf_memory_writer_relieve(&self->memory_writer, is_writing(self));
    if (step < self->schedule.last_step)
        return sf_fail(SF_INVALID,
                       "step %" PRId64 " comes before step %" PRId64 ", which the run has reached. "
                       "Count finished optimizer steps across epochs, from what restore() returns",
                       step, self->schedule.last_step);
    SF_TRY(check_may_write(self, round_for(reason, step)));
    show_progress(self->memory_writer.entry, step);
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

/* A snapshot that stays in memory must be whole on each machine. */
static sf_status build_plan(struct sf_checkpointer *self, const struct sf_state *state,
                            bool durable, struct sf_plan *plan)
{
    const struct sf_team *team = &self->ranks.team;
    struct sf_replica_group replica_group = {0, team->ranks};
    if (!durable)
        replica_group =
            (struct sf_replica_group){team->rank - team->rank % team->node_ranks, team->node_ranks};
    replica_group.count = (uint32_t)sf_min(replica_group.count, SF_MAX_PEERS);
    struct sf_planning planning = {.unstable = &self->writer.unstable,
                                   .replicated = &self->replicas.same,
                                   .edition =
                                       self->writer.unstable.count + self->replicas.comparisons,
                                   .staging_limit = self->staging_limit,
                                   .slot_bytes = sf_memory_writer_slot_bytes(&self->memory_writer),
                                   .rank = team->rank,
                                   .replica_group = replica_group,
                                   .allow_non_finite = self->allow_non_finite};
    struct sf_save_request *spent = atomic_exchange(&self->spent, NULL);
    bool fits = spent && sf_plan_fits(&spent->plan, state, &planning);
    if (fits) {
        *plan = spent->plan;
        spent->plan = (struct sf_plan){0};
    }
    sf_save_request_free(spent);
    return fits ? sf_plan_renew(plan, state) : sf_plan_build(state, &planning, plan);
}

static sf_status plan_request(struct sf_checkpointer *self, const struct sf_state *state,
                              struct sf_plan *plan)
{
    const struct sf_decision *decision = &self->decision;
    sf_status status = build_plan(self, state, decision->durable, plan);
    if (decision->compare) {
        status = sf_replicas_compare(&self->replicas, &self->ranks, round_of(decision), status,
                                     plan, &state->streams);
        sf_plan_free(plan);
        SF_TRY(status);
        status = build_plan(self, state, decision->durable, plan);
    }
    if (status == SF_OK && sf_ranks_are_several(&self->ranks))
        self->replicas_known = self->replicas.signature == sf_replicas_signature(plan);
    return status;
}

static sf_status fill_request(struct sf_checkpointer *self, const struct sf_state *state,
                              const char *tag, struct sf_save_request *request)
{
    const struct sf_decision *decision = &self->decision;
    request->id = self->id;
    request->id.step = decision->step;
    request->called_at = self->due_at;
    request->spent = &self->spent;
    request->durable = decision->durable;
    request->reason = decision->cause;
    request->may_retake = decision->reason == SF_FOR_STEP;
    request->prunes = decision->asked != SF_FOR_LEAVING;
    request->may_skip = sf_decision_may_skip(self);
    SF_TRY(plan_request(self, state, &request->plan));
    SF_TRY(sf_check_tag(tag));
    SF_TRY(sf_copy_text(tag, &request->tag));
    return sf_copy_text(state->extra, &request->extra);
}

/* The writer is idle, since the order is a durable one. */
static sf_status choose_what_to_write(struct sf_checkpointer *self, struct sf_save_request *request)
{
    struct sf_writer *writer = &self->writer;
    struct sf_plan *plan = &request->plan;
    struct sf_reuse_terms terms = {.step = request->id.step,
                                   .tag = sf_tag_digest(request->tag),
                                   .keep = request->prunes ? writer->attempt.keep : 0,
                                   .keep_every = writer->attempt.keep_every,
                                   .most_segments = self->ranks.team.ranks <= FEW_RANKS
                                                        ? SF_MAX_REUSED_SEGMENTS
                                                        : SEGMENTS_WITH_MANY_RANKS};
    SF_TRY(sf_history_plan_reuse(&writer->history, plan, &terms, &request->reuse));
    request->compress = sf_compression_is_due(&writer->compression);
    /* A save cannot be retaken, so it must be able to write what the store turns out to lack. */
    plan->stage_all = request->kept || request->reuse.needs_read_back || !request->may_retake;
    plan->repacked =
        request->compress || plan->candidate_count > 0 || sf_plan_wants_settled_part(plan);
    return SF_OK;
}

/* Takes over the order. One for memory alone is passed over if no image is free. */
static sf_status start_request(struct sf_checkpointer *self, const struct sf_state *state,
                               const char *tag, struct sf_save_request *request)
{
    sf_status status = fill_request(self, state, tag, request);
    bool durable = request->durable;
    bool kept =
        status == SF_OK && sf_memory_writer_admit(&self->memory_writer, request, is_writing(self));
    if (status == SF_OK && durable)
        status = choose_what_to_write(self, request);
    if (status == SF_OK && (kept || durable))
        status = sf_capture_start(self->capture, &request->plan, &state->streams);
    if (status != SF_OK || !(kept || durable)) {
        sf_save_request_free(request);
        return status;
    }
    sf_schedule_note(&self->schedule, self->due_at, durable);
    self->step_is_busy |= durable;
    /* Whatever led up to a save, such as an evaluation, is no part of its cost. */
    if (self->decision.asked != SF_FOR_STEP)
        self->step_at = 0;
    sf_lock(&self->writer.monitor);
    self->writer.stats.state_bytes = request->plan.state_bytes;
    sf_unlock(&self->writer.monitor);
    if (kept)
        sf_memory_writer_submit(&self->memory_writer, request);
    if (durable)
        sf_writer_submit(&self->writer, request);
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
    self->prepared = true;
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
    self->prepared = true;
    struct sf_plan plan;
    sf_status status = build_plan(self, state, true, &plan);
    if (status == SF_OK)
        status = sf_check_room(self, plan.state_bytes);
    /* How much a rank stages is not known until the ranks have compared their tensors. */
    if (status == SF_OK && !sf_ranks_are_several(&self->ranks)) {
        sf_memory_writer_fit(&self->memory_writer, &plan, false);
        status = sf_capture_prepare(self->capture, &plan);
    }
    sf_plan_free(&plan);
    return status;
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

sf_status sf_cancel(sf_checkpointer *self)
{
    if (sf_ranks_are_several(&self->ranks))
        return sf_fail(SF_INVALID, "one rank cannot cancel a snapshot of several. Let it end");
    sf_capture_report(self->capture, sf_fail(SF_CANCELLED, "it was interrupted"));
    return SF_OK;
}
