/* Copies images to the store and commits them, as their job would have. */
#include "shm/flush.h"

#include "base/log.h"
#include "shm/usable.h"
#include "store/group_commit.h"
#include "store/pruning.h"
#include "store/verify.h"

/* The newest image of one machine may be a step ahead of another's. */
enum { CANDIDATES = 2 };

/* For the store to show what this machine has just written. */
#define LISTING_SECONDS 15.0

struct flush {
    struct sf_shm *shm;
    enum sf_flush which;
    struct sf_attempt attempt; /* its catalog is the store's */
    struct sf_catalog usable[SF_RANK_ENTRIES];
    uint32_t ranks[SF_RANK_ENTRIES];
    size_t entry_count;
    const struct sf_flusher *flusher;
};

static const struct sf_commit *commit_of(const struct sf_catalog *usable, struct sf_id id)
{
    for (size_t i = 0; i < usable->snapshot_count; i++)
        if (sf_id_order(usable->snapshots[i].id, id) == 0)
            return usable->snapshots[i].commit;
    return NULL;
}

static sf_status list_entries(struct flush *self, const struct sf_rank_entry *first)
{
    const struct sf_rank_entry *entries = self->shm->header->entries;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        if (!sf_entries_share_run(&entries[i], first) || entries[i].slot_bytes == 0)
            continue;
        self->attempt.last.attempt =
            (uint32_t)sf_max(self->attempt.last.attempt, entries[i].attempt);
        self->ranks[self->entry_count] = entries[i].rank;
        SF_TRY(sf_list_usable(self->shm, i, 0, &self->attempt.catalog,
                              &self->usable[self->entry_count++]));
    }
    return SF_OK;
}

static const struct sf_image *image_of(const struct flush *self, struct sf_id id)
{
    return sf_view_find((struct sf_view *)self->usable[0].volume, id, self->ranks[0]);
}

/*
 * Finds, newest first, the snapshots that every entry has and that come after the store's newest.
 */
static size_t find_candidates(const struct flush *self, const struct sf_commit *newest,
                              struct sf_id *candidates)
{
    size_t count = 0;
    for (size_t i = self->usable[0].snapshot_count; i-- > 0 && count < CANDIDATES;) {
        struct sf_id id = self->usable[0].snapshots[i].id;
        struct sf_name name = {.kind = SF_KIND_COMMIT, .id = id};
        bool wanted = (!newest || sf_id_order(id, newest->id) > 0) &&
                      !sf_catalog_has(&self->attempt.catalog, &name, true) &&
                      (self->which == SF_FLUSH_NEWEST || image_of(self, id)->owed);
        for (size_t entry = 1; wanted && entry < self->entry_count; entry++)
            wanted = commit_of(&self->usable[entry], id);
        if (wanted)
            candidates[count++] = id;
    }
    return count;
}

/* The job may have been writing this very snapshot when it ended, and have packed it otherwise. */
static bool has_whole_part(const struct sf_catalog *store, struct sf_id id, uint32_t rank)
{
    struct sf_receipt receipt;
    struct sf_name manifest = {.kind = SF_KIND_MANIFEST, .rank = rank, .id = id};
    bool whole = rank > 0 && sf_catalog_has(store, &manifest, true) &&
                 sf_receipt_read(store->volume, id, rank, &receipt) == SF_OK &&
                 receipt.status == SF_OK;
    for (size_t i = 0; whole && i < receipt.segment_count; i++)
        whole = sf_catalog_has(store, &receipt.segments[i], true);
    return whole &&
           (receipt.base.attempt == 0 ||
            sf_catalog_has(store, &(struct sf_name){.kind = SF_KIND_COMMIT, .id = receipt.base},
                           true));
}

static sf_status remove_listed(const struct sf_catalog *store, struct sf_name name)
{
    for (int sealed = 0; sealed < 2; sealed++)
        if (sf_catalog_has(store, &name, sealed))
            SF_TRY(store->volume->ops->remove(store->volume, sf_name_format(&name).text, sealed));
    return SF_OK;
}

static sf_status write_part(struct sf_catalog *store, const struct sf_catalog *usable,
                            struct sf_id id, uint32_t rank)
{
    struct sf_name manifest = {.kind = SF_KIND_MANIFEST, .rank = rank, .id = id};
    struct sf_receipt receipt;
    if (has_whole_part(store, id, rank))
        return SF_OK;
    if (rank > 0)
        SF_TRY(remove_listed(store, sf_receipt_name(id, rank)));
    if (sf_catalog_has(store, &manifest, true)) {
        SF_TRY(remove_listed(store, manifest));
        SF_TRY(sf_catalog_refresh(store));
    }
    SF_TRY(sf_copy_parts(usable->volume, commit_of(usable, id), store));
    if (rank == 0)
        return SF_OK;
    SF_TRY(sf_receipt_read(usable->volume, id, rank, &receipt));
    return sf_receipt_write(store->volume, id, rank, &receipt);
}

static sf_status commit(struct flush *self, size_t leader, struct sf_id id)
{
    struct sf_volume *store = self->attempt.catalog.volume;
    uint32_t ranks = image_of(self, id)->ranks;
    struct sf_group_commit group = {.attempt = &self->attempt,
                                    .ranks = ranks,
                                    .by_supervisor = true,
                                    .timeout_seconds =
                                        ranks > self->entry_count
                                            ? self->flusher->await_others(self->flusher->context)
                                            : LISTING_SECONDS};
    struct sf_receipt receipt;
    SF_TRY(sf_receipt_read(self->usable[leader].volume, id, 0, &receipt));
    if (sf_catalog_has(&self->attempt.catalog, &(struct sf_name){.kind = SF_KIND_COMMIT, .id = id},
                       false))
        SF_TRY(store->ops->remove(store, sf_name_of(SF_KIND_COMMIT, id).text, false));
    return sf_group_commit_write(&group, *commit_of(&self->usable[leader], id), &receipt);
}

/* An image's commit has the job's retention, which holds for the flush as for the job. */
static sf_status make_arena(struct flush *self, const struct sf_commit *image)
{
    self->attempt.confirmed = sf_catalog_last(&self->attempt.catalog);
    self->attempt.keep = image->keep;
    self->attempt.keep_every = image->keep_every;
    SF_TRY(sf_origin_set(&self->attempt.origin, image));
    sf_prune_to_fit(&self->attempt);
    return sf_catalog_refresh(&self->attempt.catalog);
}

static sf_status write_newest(struct flush *self, struct sf_flushed *flushed)
{
    struct sf_id candidates[CANDIDATES];
    const struct sf_commit *newest;
    SF_TRY(sf_catalog_newest_healthy(&self->attempt.catalog, &newest));
    size_t count = find_candidates(self, newest, candidates);
    if (count == 0)
        return SF_OK;
    flushed->step = candidates[0].step;
    SF_TRY(sf_attempt_check_standing(&self->attempt));
    if (image_of(self, candidates[0])->ranks == self->entry_count)
        count = 1;
    size_t leader = 0;
    while (leader < self->entry_count && self->ranks[leader] != 0)
        leader++;
    flushed->whole = leader < self->entry_count;
    if (flushed->whole)
        SF_TRY(make_arena(self, commit_of(&self->usable[leader], candidates[0])));
    for (size_t i = 0; i < count; i++)
        for (size_t entry = 0; entry < self->entry_count; entry++)
            SF_TRY(write_part(&self->attempt.catalog, &self->usable[entry], candidates[i],
                              self->ranks[entry]));

    sf_status status = flushed->whole ? SF_RANKS : SF_OK;
    for (size_t i = 0; status == SF_RANKS && i < count; i++) {
        flushed->step = candidates[i].step;
        status = commit(self, leader, candidates[i]);
    }
    if (flushed->whole && status == SF_OK)
        sf_prune_after_commit(&self->attempt);
    return status;
}

/*
 * Whether an image was on its way to the store. It does not ask the store, which a restart should
 * not wait for in vain.
 */
static bool may_owe(const struct sf_shm *shm, const struct sf_rank_entry *first)
{
    bool owes = false;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        owes |= sf_entries_share_run(&shm->header->entries[i], first) &&
                shm->header->entries[i].writing;
    return owes;
}

static sf_status flush_run(struct flush *self, const struct sf_rank_entry *entry,
                           struct sf_flushed *flushed)
{
    if (*entry->directory && chdir(entry->directory) != 0)
        return sf_fail_errno(errno, "cannot enter %s", entry->directory);
    SF_TRY(sf_catalog_open_with(&self->attempt.catalog, entry->location,
                                &(struct sf_volume_options){.copies = entry->copies}));
    SF_TRY(list_entries(self, entry));
    return write_newest(self, flushed);
}

static bool is_first_of_run(const struct sf_rank_entry *entries, size_t number)
{
    for (size_t i = 0; i < number; i++)
        if (entries[i].slot_bytes > 0 && sf_entries_share_run(&entries[i], &entries[number]))
            return false;
    return entries[number].used && entries[number].slot_bytes > 0;
}

void sf_shm_flush(struct sf_shm *shm, enum sf_flush which, const struct sf_flusher *flusher)
{
    struct sf_rank_entry *entries = shm->header->entries;
    int here = open(".", O_PATH | O_CLOEXEC);
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        if (!is_first_of_run(entries, i) || (which == SF_FLUSH_OWED && !may_owe(shm, &entries[i])))
            continue;
        entries[i].location[PATH_MAX - 1] = entries[i].directory[PATH_MAX - 1] = '\0';
        struct flush self = {.shm = shm, .which = which, .flusher = flusher};
        struct sf_flushed flushed = {.location = entries[i].location, .step = -1};
        flushed.status = flush_run(&self, &entries[i], &flushed);
        if (flushed.status != SF_OK || flushed.step >= 0)
            flusher->report(flusher->context, &flushed);
        for (size_t entry = 0; entry < self.entry_count; entry++)
            sf_catalog_close(&self.usable[entry]);
        sf_catalog_close(&self.attempt.catalog);
        sf_attempt_free(&self.attempt);
    }
    /* The job is started again from here. */
    if (here >= 0 && fchdir(here) != 0)
        sf_warn("cannot return to the directory that the job was started in");
    if (here >= 0)
        close(here);
}
