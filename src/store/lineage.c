/*
 * A copy keeps the run's id, and a job that resumes from it takes the same attempt number as one
 * that resumes from the original. So parting shows only in nonces, in what each attempt resumed
 * from, and in the markers of attempts, which are never copied.
 */
#include "store/lineage.h"

#include "store/tags.h"

#define EACH_COMMIT(each, catalog)                                                                 \
    for (const struct sf_listed *at_ = (catalog)->snapshots;                                       \
         at_ < (catalog)->snapshots + (catalog)->snapshot_count; at_++)                            \
        for (const struct sf_commit *(each) = at_->commit; (each); (each) = NULL)

uint32_t sf_own_attempt(const struct sf_catalog *catalog)
{
    for (size_t i = catalog->entry_count; i-- > 0;)
        if (catalog->entries[i].name.kind == SF_KIND_ATTEMPT)
            return catalog->entries[i].name.id.attempt;
    return 0;
}

static bool holds(const struct sf_catalog *catalog, struct sf_id id)
{
    return sf_catalog_has(catalog, &(struct sf_name){.kind = SF_KIND_COMMIT, .id = id}, true);
}

/* Zeroed if the attempt started over. */
static struct sf_id origin_of(const struct sf_commit *commit)
{
    struct sf_name name;
    return commit->resumed_from && sf_name_parse(commit->resumed_from, &name) ? name.id
                                                                              : (struct sf_id){0};
}

/* What a location shows of one attempt, in its files and in what its jobs resumed from. */
struct trace {
    bool found, of_another_job;
    uint32_t last_sequence;
};

static void note(struct trace *trace, struct sf_id wanted, struct sf_id seen)
{
    if (seen.attempt != wanted.attempt)
        return;
    trace->of_another_job |= seen.nonce != wanted.nonce;
    trace->found |= seen.nonce == wanted.nonce;
    if (seen.nonce == wanted.nonce && seen.sequence > trace->last_sequence)
        trace->last_sequence = seen.sequence;
}

static struct trace trace_of(const struct sf_catalog *catalog, struct sf_id id)
{
    struct trace trace = {0};
    EACH_COMMIT (commit, catalog) {
        note(&trace, id, commit->id);
        note(&trace, id, origin_of(commit));
    }
    for (size_t i = 0; i < catalog->entry_count; i++)
        if (catalog->entries[i].name.kind == SF_KIND_COMMIT)
            note(&trace, id, catalog->entries[i].name.id);
    return trace;
}

static bool has_reached(const struct sf_catalog *catalog, struct sf_id id)
{
    return trace_of(catalog, id).last_sequence >= id.sequence;
}

struct merger {
    const struct sf_catalog *from, *to;
    const struct sf_selector *selector;
    const struct sf_commit *head; /* the destination's newest, once the copy is done */
};

static bool is_brought(const struct merger *self, const struct sf_listed *listed)
{
    return listed->commit && sf_is_selected(self->from, listed, self->selector) &&
           !holds(self->to, listed->id);
}

static sf_status fail_as_parted(const struct merger *self, struct sf_id id, bool at_source)
{
    return sf_fail(SF_EXISTS,
                   "its history has parted from that of %s. Step %" PRId64 " of attempt %" PRIu32
                   " in %s is not known to be on the other's. Copy to a new location",
                   self->from->volume->location, id.step, id.attempt,
                   (at_source ? self->from : self->to)->volume->location);
}

/* Whether a later snapshot on the head's history shows that it did not come by way of `id`. */
static bool is_bypassed_in(const struct merger *self, const struct sf_catalog *catalog,
                           struct sf_id id)
{
    EACH_COMMIT (later, catalog)
        if (later->id.attempt > id.attempt && sf_id_order(later->id, self->head->id) <= 0 &&
            !sf_commit_abandons(self->head, later->id) &&
            (sf_id_order(id, origin_of(later)) > 0 || id.step > later->id.step))
            return true;
    return false;
}

/* Restores fall back on every snapshot that the head does not abandon, and retention counts it. */
static bool would_pass_for_ancestor(const struct merger *self, struct sf_id id)
{
    return !sf_commit_abandons(self->head, id) &&
           (is_bypassed_in(self, self->from, id) || is_bypassed_in(self, self->to, id));
}

/* Work that was done at the destination is overtaken only by a history that has seen all of it. */
static sf_status check_overtaking(const struct merger *self, const struct sf_commit *newest)
{
    struct sf_id id = newest->id;
    bool own = id.attempt <= sf_own_attempt(self->to);
    if (own && !has_reached(self->from, id))
        return fail_as_parted(self, id, false);
    EACH_COMMIT (theirs, self->to) {
        if (holds(self->from, theirs->id) || !would_pass_for_ancestor(self, theirs->id))
            continue;
        sf_status status = fail_as_parted(self, theirs->id, false);
        if (sf_commit_abandons(newest, theirs->id))
            sf_error_append(", or run `stillframe prune --abandoned` there");
        return status;
    }
    return SF_OK;
}

/* Where jobs have run on both sides, pruning may have removed the sign of their parting. */
static sf_status check_inserting(const struct merger *self, struct sf_id id)
{
    bool both_trained = sf_own_attempt(self->from) > 0 && sf_own_attempt(self->to) > id.attempt;
    return would_pass_for_ancestor(self, id) || (both_trained && !has_reached(self->to, id))
               ? fail_as_parted(self, id, true)
               : SF_OK;
}

static sf_status check_not_shadowed(const struct merger *self, struct sf_id asked)
{
    const struct sf_selector *selector = self->selector;
    /* A tag that was set by hand is set again in the copy, and overrules what it did here. */
    const struct sf_tag_record *record =
        selector->tag ? sf_tags_claim(self->from, selector->tag).record : NULL;
    EACH_COMMIT (theirs, self->to) {
        bool takes_tag = selector->tag && sf_tags_held_by(self->to, selector->tag, theirs->id) &&
                         (!record || sf_id_age(theirs->id) > record->after);
        bool takes_step = !selector->tag && theirs->id.step == selector->step;
        if ((takes_tag || takes_step) && sf_id_order(theirs->id, asked) > 0)
            return sf_fail(SF_EXISTS,
                           "a later snapshot there, step %" PRId64 " of attempt %" PRIu32
                           ", has that %s and would load instead. Copy to a new location",
                           theirs->id.step, theirs->id.attempt, takes_tag ? "tag" : "step");
    }
    return SF_OK;
}

static sf_status check_same_jobs(const struct merger *self)
{
    EACH_COMMIT (ours, self->from) {
        struct sf_id origin = origin_of(ours);
        if (trace_of(self->to, ours->id).of_another_job ||
            trace_of(self->to, origin).of_another_job)
            return fail_as_parted(self, ours->id, true);
    }
    return SF_OK;
}

static sf_status check(struct merger *self)
{
    const struct sf_commit *ours = NULL, *theirs;
    SF_TRY(sf_catalog_load_all(self->from));
    SF_TRY(sf_catalog_load_all(self->to));
    SF_TRY(sf_catalog_newest(self->to, &theirs));
    const struct sf_listed *first = self->from->snapshots;
    const struct sf_listed *end = first + self->from->snapshot_count;
    for (const struct sf_listed *at = first; at < end; at++)
        if (at->commit && sf_is_selected(self->from, at, self->selector))
            ours = at->commit;
    if (ours && theirs && ours->run != theirs->run)
        return sf_fail(SF_EXISTS, "it holds snapshots of another job. Copy to a new location");
    SF_TRY(check_same_jobs(self));
    if (!ours || !theirs)
        return SF_OK;
    SF_TRY(check_not_shadowed(self, ours->id));
    self->head = sf_id_order(ours->id, theirs->id) > 0 ? ours : theirs;
    if (self->head == ours)
        return check_overtaking(self, theirs);
    for (const struct sf_listed *at = first; at < end && !holds(self->from, theirs->id); at++)
        if (is_brought(self, at))
            SF_TRY(check_inserting(self, at->id));
    return SF_OK;
}

sf_status sf_check_destination(const struct sf_catalog *from, const struct sf_catalog *to,
                               const struct sf_selector *selector)
{
    sf_status status = check(&(struct merger){.from = from, .to = to, .selector = selector});
    return sf_in_context(status, "cannot copy to %s", to->volume->location);
}
