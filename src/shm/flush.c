/* Copies images to the store, as their job would have. */
#include "base/log.h"
#include "shm/flushing.h"
#include "shm/usable.h"
#include "store/pruning.h"
#include "store/verify.h"

static sf_status list_entries(struct sf_flushing *self, const struct sf_rank_entry *first)
{
    const struct sf_rank_entry *entries = self->shm->header->entries;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        if (!sf_entries_share_run(&entries[i], first))
            continue;
        self->attempt.last.attempt =
            (uint32_t)sf_max(self->attempt.last.attempt, entries[i].claimed);
        if (entries[i].slot_bytes == 0)
            continue;
        self->entries[self->entry_count] = &entries[i];
        SF_TRY(sf_list_usable(self->shm, i, 0, &self->attempt.catalog,
                              &self->usable[self->entry_count++]));
    }
    return SF_OK;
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
    SF_TRY(sf_flush_remove(store, name, false));
    return sf_flush_remove(store, name, true);
}

static sf_status write_part(struct sf_catalog *store, struct sf_volume *from, struct sf_id id,
                            uint32_t rank)
{
    struct sf_name manifest = {.kind = SF_KIND_MANIFEST, .rank = rank, .id = id};
    struct sf_receipt receipt;
    struct sf_commit part = {.id = id};
    struct sf_manifest_link link;
    if (has_whole_part(store, id, rank))
        return SF_OK;
    SF_TRY(sf_receipt_read(from, id, rank, &receipt));
    sf_commit_one_part(&part, rank, &receipt, &link);
    if (rank > 0)
        SF_TRY(remove_listed(store, sf_receipt_name(id, rank)));
    if (sf_catalog_has(store, &manifest, true)) {
        SF_TRY(remove_listed(store, manifest));
        SF_TRY(sf_catalog_refresh(store));
    }
    SF_TRY(sf_copy_parts(from, &part, store));
    return rank == 0 ? SF_OK : sf_receipt_write(store->volume, id, rank, &receipt);
}

/* An image's commit has the job's retention, which holds for the flush as for the job. */
static sf_status make_room(struct sf_flushing *self, struct sf_volume *leader, struct sf_id id)
{
    struct sf_commit *image;
    if (self->made_room)
        return SF_OK;
    SF_TRY(sf_commit_read(leader, id, &image));
    self->made_room = true;
    self->attempt.confirmed = sf_catalog_last(&self->attempt.catalog);
    self->attempt.keep = image->keep;
    self->attempt.keep_every = image->keep_every;
    sf_status status = sf_origin_set(&self->attempt.origin, image);
    sf_commit_free(image);
    SF_TRY(status);
    sf_prune_to_fit(&self->attempt);
    return sf_catalog_refresh(&self->attempt.catalog);
}

static sf_status add_part(struct sf_flushing *self, struct sf_candidate *candidate,
                          struct sf_volume *from, uint32_t rank)
{
    candidate->parts++;
    if (rank == 0) {
        candidate->leader = from;
        SF_TRY(make_room(self, from, candidate->id));
    }
    return write_part(&self->attempt.catalog, from, candidate->id, rank);
}

/* The store is listed after the question, since the maker may have written them and left. */
static sf_status write_orphans(struct sf_flushing *self, struct sf_candidate *candidate)
{
    struct sf_catalog held = {.volume = self->flusher->copies}, *store = &self->attempt.catalog;
    struct sf_name commit = {.kind = SF_KIND_COMMIT, .id = candidate->id};
    sf_status status = held.volume ? sf_catalog_refresh(&held) : SF_OK;
    for (size_t i = 0, found = 0; status == SF_OK && i < held.entry_count; i++) {
        const struct sf_name *name = &held.entries[i].name;
        if (name->kind != SF_KIND_RECEIPT || !held.entries[i].sealed ||
            sf_id_order(name->id, candidate->id) != 0)
            continue;
        if (found++ == 0 &&
            (self->flusher->is_at_its_maker(self->shm, name) ||
             (status = sf_catalog_refresh(store)) != SF_OK || sf_catalog_has(store, &commit, true)))
            break;
        status = add_part(self, candidate, held.volume, name->rank);
    }
    sf_catalog_free(&held);
    return status;
}

static sf_status write_parts(struct sf_flushing *self, struct sf_candidate *candidate)
{
    /* Rank 0's part goes first, since room is made for it. */
    for (int others = 0; others < 2; others++)
        for (size_t entry = 0; entry < self->entry_count; entry++)
            if ((self->entries[entry]->rank > 0) == others &&
                sf_flush_has_image(self, entry, candidate->id))
                SF_TRY(add_part(self, candidate, self->usable[entry].volume,
                                self->entries[entry]->rank));
    return write_orphans(self, candidate);
}

static sf_status write_newest(struct sf_flushing *self, struct sf_flushed *flushed)
{
    struct sf_candidate candidates[SF_CANDIDATES];
    const struct sf_commit *newest;
    SF_TRY(sf_catalog_newest_healthy(&self->attempt.catalog, &newest));
    size_t count = sf_flush_find(self, newest, candidates), written = 0;
    if (count == 0)
        return SF_OK;
    flushed->step = candidates[0].id.step;
    SF_TRY(sf_attempt_check_standing(&self->attempt));
    sf_status status = SF_OK;
    for (struct sf_candidate *at = candidates; at < candidates + count; at++) {
        status = write_parts(self, at);
        /* A machine that has committed a newer one clears away what is written of this. */
        if (status != SF_OK && written > 0 && sf_catalog_refresh(&self->attempt.catalog) == SF_OK &&
            sf_flush_is_overtaken(self, at->id))
            break;
        /* An older snapshot may stand in for one whose copy is damaged or unfinished. */
        if (status == SF_DAMAGED || status == SF_NOT_FOUND)
            continue;
        SF_TRY(status);
        candidates[written++] = *at;
        if (at->parts == at->ranks)
            break;
    }
    if (written == 0)
        return status;
    flushed->step = candidates[0].id.step;
    status = sf_flush_commit(self, candidates, written, &flushed->step);
    flushed->whole = status != SF_PENDING;
    return status == SF_PENDING ? SF_OK : status;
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

static sf_status flush_run(struct sf_flushing *self, const struct sf_rank_entry *entry,
                           struct sf_flushed *flushed)
{
    if (*entry->directory && chdir(entry->directory) != 0)
        return sf_fail_errno(errno, "cannot enter %s", entry->directory);
    SF_TRY(sf_catalog_open_with(&self->attempt.catalog, entry->location,
                                &(struct sf_volume_options){.copies = entry->copies}));
    if (self->which == SF_FLUSH_NOTHING)
        return SF_OK;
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
        struct sf_flushing self = {.shm = shm, .which = which, .flusher = flusher};
        struct sf_flushed flushed = {.location = entries[i].location,
                                     .step = -1,
                                     .outage_seconds = entries[i].outage_seconds};
        sf_store_variables_borrow(entries[i].variables);
        flushed.status = flush_run(&self, &entries[i], &flushed);
        sf_store_variables_borrow(NULL);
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
