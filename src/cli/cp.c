/* `stillframe cp`: copies snapshots to another location. */
#include "cli/cli.h"
#include "store/lease.h"
#include "store/lineage.h"
#include "store/tagging.h"
#include "store/verify.h"

/* A job may prune each snapshot sooner than it can be copied. */
enum { MAX_ROUNDS = 8 };

struct copying {
    const struct sf_selector *selector;
    struct sf_catalog *from, to;
    uint32_t own_attempt;  /* the destination's, at the start */
    struct sf_lease lease; /* only watched, and never held */
    struct sf_id *copied;
    size_t copied_count, copied_capacity;
    json_t *report;
    bool damaged;
};

static bool was_copied(const struct copying *self, struct sf_id id)
{
    for (size_t i = 0; i < self->copied_count; i++)
        if (sf_id_order(self->copied[i], id) == 0)
            return true;
    return false;
}

static sf_status check_undisturbed(const struct copying *self)
{
    if (sf_own_attempt(&self->to) <= self->own_attempt)
        return SF_OK;
    return sf_fail(SF_EXISTS,
                   "cannot copy to %s: a job has begun to write there. Stop it, or copy to a new "
                   "location",
                   self->to.volume->location);
}

static bool brings_any(const struct copying *self)
{
    const struct sf_catalog *from = self->from;
    bool brings = false;
    for (const struct sf_listed *at = from->snapshots; at < from->snapshots + from->snapshot_count;
         at++)
        brings |= sf_is_selected(from, at, self->selector) &&
                  !sf_catalog_has(&self->to,
                                  &(struct sf_name){.kind = SF_KIND_COMMIT, .id = at->id}, true);
    return brings;
}

/* A job there would prune what arrives, or take a later attempt among it for its successor. */
static sf_status check_no_job(struct copying *self)
{
    sf_status status = sf_lease_check_free(&self->lease, &self->to);
    /* A job that was only paused would not see what arrives, unless it finds this file gone. */
    const struct sf_name *holder = sf_lease_holder(&self->to);
    if (status == SF_OK && holder && self->from->highest_attempt > holder->id.attempt)
        return self->to.volume->ops->remove(self->to.volume, sf_name_format(holder).text, true);
    if (status != SF_SUPERSEDED)
        return status;
    return sf_fail(SF_EXISTS,
                   "cannot copy to %s: a job is writing there. Stop it, or copy to a new location",
                   self->to.volume->location);
}

static sf_status copy_one(struct copying *self, struct sf_listed *listed, struct progress_bar *bar,
                          struct sf_progress progress)
{
    static const char *const words[] = {
        [SF_COPY_MADE] = "copied", [SF_COPY_PRESENT] = "present", [SF_COPY_REPLACED] = "replaced"};
    enum sf_copy_outcome outcome;
    /* An upload that is left costs money, so a signal waits until that is aborted. */
    if (self->to.volume->in_bucket)
        defer_signals();
    sf_status status = sf_copy(self->from, listed, &self->to, progress, &outcome);
    progress_clear(bar);
    deliver_signals();
    SF_TRY(status);
    self->damaged |=
        report_outcome(self->report, self->from, listed, words[outcome], (struct sf_verdict){0});
    if (listed->status != SF_OK)
        return SF_OK;
    SF_TRY(sf_grow(&self->copied, self->copied_count, &self->copied_capacity, sizeof listed->id));
    self->copied[self->copied_count++] = listed->id;
    return check_undisturbed(self);
}

/* Sets `pruned` to the step of the newest selected snapshot if that went meanwhile; else to -1. */
static sf_status copy_selected(struct copying *self, int64_t *pruned)
{
    struct sf_catalog *from = self->from;
    uint64_t bytes;
    SF_TRY(measure_selection(from, self->selector, &bytes));
    SF_TRY(sf_catalog_check_for_losses(from));
    if (brings_any(self))
        SF_TRY(check_no_job(self));
    SF_TRY(sf_check_destination(from, &self->to, self->selector));
    struct progress_bar bar;
    struct sf_progress progress = progress_start(&bar, "copying", bytes);
    for (struct sf_listed *at = from->snapshots; at < from->snapshots + from->snapshot_count;
         at++) {
        if (!sf_is_selected(from, at, self->selector))
            continue;
        if (!was_copied(self, at->id))
            SF_TRY(copy_one(self, at, &bar, progress));
        *pruned = at->status == SF_NOT_FOUND ? at->id.step : -1;
    }
    return SF_OK;
}

static sf_status follow_source(struct copying *self)
{
    for (int round = 1;; round++) {
        int64_t pruned = -1;
        SF_TRY(copy_selected(self, &pruned));
        if (pruned < 0)
            return SF_OK;
        if (self->selector->step >= 0 || round == MAX_ROUNDS)
            return sf_fail(SF_NOT_FOUND,
                           "step %" PRId64 " was pruned from %s before it could be copied. Give "
                           "the job a higher keep, or stop it first",
                           pruned, self->from->volume->location);
        SF_TRY(sf_catalog_refresh(self->from));
        SF_TRY(sf_catalog_refresh(&self->to));
    }
}

/* Another process may have pruned the destination meanwhile. */
static sf_status check_arrived(struct copying *self)
{
    struct sf_catalog *to = &self->to;
    SF_TRY(sf_catalog_refresh(to));
    SF_TRY(check_undisturbed(self));
    SF_TRY(sf_catalog_load_all(to));
    size_t whole = 0;
    for (size_t i = 0; i < to->snapshot_count; i++)
        whole += to->snapshots[i].status == SF_OK && was_copied(self, to->snapshots[i].id);
    if (whole == self->copied_count)
        return SF_OK;
    return sf_fail(SF_LOST,
                   "%zu of the snapshots that were copied have gone from %s already. Stop what "
                   "prunes it, and copy again",
                   self->copied_count - whole, to->volume->location);
}

/* A job's first write clears away the files that are being copied, which is then what fails. */
static sf_status blame_new_job(struct copying *self, sf_status status)
{
    struct sf_error error = {0};
    sf_error_keep(&error, status);
    if ((status == SF_IO || status == SF_LOST) && sf_catalog_refresh(&self->to) == SF_OK)
        SF_TRY(check_undisturbed(self));
    return sf_error_raise(&error);
}

static sf_status run(const struct arguments *arguments, struct sf_catalog *catalog, bool *damaged)
{
    /* The selection is checked first, so that a mistyped step creates no directory. */
    uint64_t bytes;
    SF_TRY(measure_selection(catalog, &arguments->selector, &bytes));
    struct copying self = {.selector = &arguments->selector,
                           .from = catalog,
                           .report = arguments->given & OPTION_JSON ? json_array() : NULL};
    struct sf_volume_options options = {.mode = SF_VOLUME_CREATE,
                                        .copies = arguments->mirror.copies};
    sf_status status = sf_catalog_open_with(&self.to, arguments->operands[1], &options);
    self.own_attempt = sf_own_attempt(&self.to);
    if (status == SF_OK)
        status = blame_new_job(&self, follow_source(&self));
    if (status == SF_OK)
        status = check_arrived(&self);
    if (status == SF_OK)
        status = sf_tags_copy(catalog, &self.to, self.selector);
    self.damaged |=
        status == SF_OK && !sf_names_one(self.selector) && warn_of_damaged_tags(catalog);
    sf_catalog_close(&self.to);
    free(self.copied);
    *damaged |= self.damaged;
    return finish_report(self.report, status);
}

const struct command cp_command = {
    .name = "cp",
    .operands = "FROM_LOCATION TO_LOCATION",
    .summary = "Copy snapshots, checking every byte",
    .details = "Those already there are checked, so run it again to resume, catch up or repair.",
    .least_operands = 2,
    .most_operands = 2,
    .options = OPTION_STEP | OPTION_TAG | OPTION_COPIES,
    .run = run,
};
