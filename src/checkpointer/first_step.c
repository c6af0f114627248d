/* A job's first step: it takes the run, and learns at once whether the location can be written. */
#include "checkpointer/checkpointer.h"
#include "store/pruning.h"

#define PATIENCE_SECONDS 60.0
enum { MAX_RACES = 100 };

sf_status sf_look_at_run(struct sf_checkpointer *self)
{
    struct sf_attempt *attempt = &self->attempt;
    if (attempt->rank > 0)
        return SF_OK;
    SF_TRY(sf_attempt_look(attempt));
    sf_lease_watch(&self->lease, &attempt->catalog);
    return SF_OK;
}

/* If another job has saved and ended since this one restored, going on would abandon its work. */
static sf_status check_not_overtaken(const struct sf_attempt *attempt)
{
    const struct sf_catalog *catalog = &attempt->catalog;
    if (!attempt->watchful || sf_lease_holder(catalog))
        return SF_OK;
    struct sf_id newest = sf_catalog_last(catalog);
    if (sf_id_order(newest, attempt->newest_seen) <= 0 ||
        sf_id_order(newest, attempt->origin.id) <= 0)
        return SF_OK;
    return sf_fail(SF_EXISTS,
                   "another job has stored step %" PRId64 " there, and ended, since this one read "
                   "the run. Start this job again, or call restore(), to go on from that",
                   newest.step);
}

static sf_status check_not_rewinding(const struct sf_catalog *catalog, int64_t step)
{
    struct sf_id newest = sf_catalog_last(catalog);
    if (newest.step <= step)
        return SF_OK;
    return sf_fail(SF_INVALID,
                   "that run has reached step %" PRId64 ", and would resume from this in its "
                   "place. Name another location, or give the step that this belongs to",
                   newest.step);
}

/* `claimed` is the latest attempt of an earlier start of this job, or 0. */
static sf_status choose_number(struct sf_checkpointer *self, uint32_t claimed, uint32_t *number)
{
    struct sf_attempt *attempt = &self->attempt;
    struct sf_catalog *catalog = &attempt->catalog;
    /* One quick try comes first, since any other call would hold training up while it retries. */
    if (sf_decision_may_skip(self) && self->volume->ops->answers &&
        !self->volume->ops->answers(self->volume))
        return SF_UNREACHABLE;
    SF_TRY(sf_catalog_refresh(catalog));
    if (self->start == SF_START_EXTEND)
        SF_TRY(check_not_rewinding(catalog, self->decision.step));
    /*
     * A job that another replaced while it was down is superseded, just as if it had kept running.
     */
    if (claimed > 0)
        attempt->seen = (uint32_t)sf_min(attempt->seen, claimed);
    SF_TRY(sf_attempt_choose(attempt, number));
    SF_TRY(sf_lease_await(&self->lease, catalog));
    return check_not_overtaken(attempt);
}

/*
 * Every machine's supervisor learns the number before the marker is written. Otherwise a crash, or
 * the loss of rank 0's machine, would leave a marker that looks like another job's takeover.
 */
static sf_status claim_number(struct sf_checkpointer *self, struct sf_round round, uint32_t *number)
{
    uint64_t claimed[SF_ROUND_VALUES] = {self->shm.restarted ? self->shm.entry->claimed : 0};
    SF_TRY(sf_ranks_max(&self->ranks, round, claimed));
    *number = 0;
    SF_TRY(sf_ranks_vote(&self->ranks, round,
                         self->attempt.rank == 0 ? choose_number(self, (uint32_t)claimed[0], number)
                                                 : SF_OK));
    uint64_t chosen[SF_ROUND_VALUES] = {*number};
    SF_TRY(sf_ranks_max(&self->ranks, round, chosen));
    *number = (uint32_t)chosen[0];
    sf_shm_note_claim(&self->shm, *number);
    if (self->appends_to)
        sf_shm_note_single_save(self->appends_to, *number);
    /* Rank 0 may leave a round before the others do, so it waits for them once more. */
    return sf_ranks_vote(&self->ranks, round, SF_OK);
}

static sf_status take_number(struct sf_checkpointer *self, uint32_t number)
{
    SF_TRY(sf_attempt_begin(&self->attempt, number, self->decision.step));
    SF_TRY(sf_lease_take(&self->lease, self->volume, self->attempt.last));
    self->attempt.leased = true;
    sf_prune_leftovers(&self->attempt);
    return SF_OK;
}

static sf_status take_run(struct sf_checkpointer *self, struct sf_round round)
{
    sf_status status = SF_EXISTS;
    for (int race = 0; status == SF_EXISTS && race < MAX_RACES; race++) {
        uint32_t number;
        SF_TRY(claim_number(self, round, &number));
        status = sf_ranks_vote(&self->ranks, round,
                               self->attempt.rank == 0 ? take_number(self, number) : SF_OK);
    }
    return status;
}

/* Another machine may have the location mounted read-only, or use another key. */
static sf_status join_run(struct sf_checkpointer *self, struct sf_id id)
{
    struct sf_segment *trial = NULL;
    SF_TRY(sf_await_sight(self, sf_name_of(SF_KIND_ATTEMPT, id).text, PATIENCE_SECONDS));
    sf_status status = self->decision.durable
                           ? SF_OK
                           : self->volume->ops->create(
                                 self->volume, sf_name_for_trial(sf_random()).text, 0, &trial);
    sf_segment_close(trial);
    return status;
}

/* Whether a restart now would resume from a snapshot that this job has chosen to leave behind. */
static bool leaves_work_behind(const struct sf_checkpointer *self)
{
    const struct sf_attempt *attempt = &self->attempt;
    bool stored = attempt->rank == 0 &&
                  sf_id_order(sf_catalog_last(&attempt->catalog), attempt->origin.id) > 0;
    const struct sf_shm_rank *own = &self->shm;
    bool in_memory = own->entry->slot_bytes > 0 ||
                     (own->shm.header && sf_shm_inherited_bytes(&own->shm, own->number) > 0);
    return self->chose_origin && (stored || in_memory);
}

sf_status sf_begin(struct sf_checkpointer *self, struct sf_round round)
{
    struct sf_attempt *attempt = &self->attempt;
    bool leader = attempt->rank == 0;
    SF_TRY(take_run(self, round));

    uint64_t facts[SF_ROUND_VALUES] = {leader ? attempt->last.attempt : 0,
                                       leader ? attempt->last.nonce : 0, leader ? attempt->run : 0,
                                       leaves_work_behind(self)};
    SF_TRY(sf_ranks_max(&self->ranks, round, facts));
    attempt->last = (struct sf_id){.attempt = (uint32_t)facts[0], .nonce = (uint32_t)facts[1]};
    attempt->run = facts[2];
    SF_TRY(sf_ranks_vote(&self->ranks, round, leader ? SF_OK : join_run(self, attempt->last)));

    if (facts[3] && self->decision.asked == SF_FOR_STEP)
        sf_decide_on_rollback(self);
    self->id = attempt->last;
    self->id.sequence = sf_decision_takes(&self->decision);
    sf_shm_note_attempt(&self->shm, self->id);
    if (self->start == SF_START_FRESH)
        sf_shm_note_fresh_attempt(&self->shm, self->id.attempt);
    return SF_OK;
}

sf_status sf_check_room(struct sf_checkpointer *self, uint64_t state_bytes)
{
    /* A later snapshot may share most of its data, or have older ones give way. */
    uint64_t room = self->attempt.origin.resumed ? UINT64_MAX : sf_volume_room_bytes(self->volume);
    if (room >= state_bytes)
        return SF_OK;
    return sf_fail(SF_NO_SPACE,
                   "cannot save to %s: no space left (a snapshot needs %s, %s free). Free some "
                   "space, or name another location",
                   self->volume->location, sf_format_bytes(state_bytes).text,
                   sf_format_bytes(room).text);
}
