/* Commits the snapshots whose parts the machines have flushed. */
#include "shm/flushing.h"
#include "store/group_commit.h"
#include "store/pruning.h"

/* For the store to show what this machine has just written. */
#define LISTING_SECONDS 15.0
/* For it to show a part that was written before others which it shows already. */
#define EARLIER_PART_SECONDS 1.0

bool sf_flush_is_overtaken(const struct sf_flushing *self, struct sf_id id)
{
    const struct sf_catalog *store = &self->attempt.catalog;
    const struct sf_commit *healthy = NULL;
    struct sf_error callers = {0};
    sf_error_keep(&callers, SF_IO);
    (void)sf_catalog_newest_healthy(store, &healthy);
    sf_error_raise(&callers);
    return healthy && sf_id_order(healthy->id, id) >= 0;
}

static double await_others(const struct sf_flushing *self, const struct sf_candidate *candidate)
{
    return candidate->parts < candidate->ranks ? self->flusher->await_others(self->flusher->context)
                                               : LISTING_SECONDS;
}

static sf_status read_leader(const struct sf_candidate *candidate, struct sf_commit **image,
                             struct sf_receipt *receipt)
{
    SF_TRY(sf_receipt_read(candidate->leader, candidate->id, 0, receipt));
    return sf_commit_read(candidate->leader, candidate->id, image);
}

static bool has_draft(const struct sf_flushing *self, struct sf_id id)
{
    struct sf_name draft = sf_draft_name(id);
    return sf_catalog_has(&self->attempt.catalog, &draft, true);
}

/* Once there is a draft, an unsealed commit may be one that another machine is writing. */
static sf_status clear_way(const struct sf_flushing *self, struct sf_id id)
{
    struct sf_name name = {.kind = SF_KIND_COMMIT, .id = id};
    return has_draft(self, id) ? SF_OK : sf_flush_remove(&self->attempt.catalog, name, false);
}

static sf_status commit(struct sf_flushing *self, const struct sf_candidate *candidate,
                        double timeout_seconds)
{
    struct sf_group_commit group = {.attempt = &self->attempt,
                                    .ranks = candidate->ranks,
                                    .by_supervisor = true,
                                    .timeout_seconds = timeout_seconds};
    struct sf_receipt receipt;
    struct sf_commit *image;
    SF_TRY(candidate->leader
               ? read_leader(candidate, &image, &receipt)
               : sf_draft_read(self->attempt.catalog.volume, candidate->id, &image, &receipt));
    sf_status status = sf_group_commit_write(&group, *image, &receipt);
    sf_commit_free(image);
    return status;
}

static sf_status commit_newest(struct sf_flushing *self, const struct sf_candidate *candidates,
                               size_t count, int64_t *step)
{
    sf_status status = SF_PENDING;
    for (size_t i = 0; (status == SF_PENDING || status == SF_RANKS) && i < count; i++) {
        if (!candidates[i].leader)
            continue;
        *step = candidates[i].id.step;
        SF_TRY(clear_way(self, candidates[i].id));
        status = commit(self, &candidates[i], await_others(self, &candidates[i]));
    }
    return status;
}

/* ---- With a machine lost ---- */

/* The survivors may have no link, and be stopped at any time. So whichever comes last commits. */
static sf_status leave_draft(const struct sf_flushing *self, const struct sf_candidate *candidate)
{
    const struct sf_catalog *store = &self->attempt.catalog;
    struct sf_receipt receipt;
    struct sf_commit *image;
    if (has_draft(self, candidate->id))
        return SF_OK;
    SF_TRY(clear_way(self, candidate->id));
    SF_TRY(sf_flush_remove(store, sf_draft_name(candidate->id), false));
    SF_TRY(read_leader(candidate, &image, &receipt));
    sf_status status = sf_draft_write(store->volume, image, &receipt);
    sf_commit_free(image);
    return status;
}

static bool lacks_only_commit(const struct sf_flushing *self, const struct sf_candidate *candidate)
{
    bool whole = has_draft(self, candidate->id);
    for (uint32_t rank = 1; whole && rank < candidate->ranks; rank++) {
        struct sf_name receipt = sf_receipt_name(candidate->id, rank);
        whole = sf_catalog_has(&self->attempt.catalog, &receipt, true);
    }
    return whole;
}

static sf_status commit_if_last(struct sf_flushing *self, const struct sf_candidate *candidate,
                                bool waits)
{
    if (!candidate->leader && !lacks_only_commit(self, candidate))
        return SF_PENDING;
    sf_status status =
        commit(self, candidate,
               waits && candidate->leader ? await_others(self, candidate) : EARLIER_PART_SECONDS);
    bool unheard = status == SF_RANKS && candidate->leader == self->flusher->copies;
    bool beaten = status != SF_OK && sf_flush_is_overtaken(self, candidate->id);
    return beaten ? SF_OK : unheard || status == SF_EXISTS ? SF_PENDING : status;
}

/*
 * A lost machine has often left the copy of the newer one unfinished, so the older is made safe
 * first. All machines write that last, so there is no need to wait long for the newer.
 */
static sf_status commit_each(struct sf_flushing *self, const struct sf_candidate *candidates,
                             size_t count, int64_t *step)
{
    for (size_t i = 0; i < count; i++)
        if (candidates[i].leader)
            SF_TRY(leave_draft(self, &candidates[i]));
    SF_TRY(sf_catalog_refresh(&self->attempt.catalog));
    sf_status status = SF_PENDING;
    bool waits = true;
    for (const struct sf_candidate *at = candidates + count; at-- > candidates;) {
        sf_status outcome = commit_if_last(self, at, waits);
        waits &= !at->leader;
        if (outcome == SF_PENDING || (status == SF_OK && outcome != SF_OK))
            continue;
        status = outcome;
        *step = at->id.step;
    }
    return status;
}

sf_status sf_flush_commit(struct sf_flushing *self, const struct sf_candidate *candidates,
                          size_t count, int64_t *step)
{
    SF_TRY((self->flusher->lacks_machine ? commit_each : commit_newest)(self, candidates, count,
                                                                        step));
    /* Only the machine with rank 0's part has read the job's retention. */
    if (self->made_room)
        sf_prune_after_commit(&self->attempt);
    return SF_OK;
}
