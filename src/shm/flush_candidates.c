/* Chooses which of the snapshots in memory to flush. */
#include "shm/flushing.h"
#include "shm/usable.h"

bool sf_flush_has_image(const struct sf_flushing *self, size_t entry, struct sf_id id)
{
    const struct sf_catalog *usable = &self->usable[entry];
    for (size_t i = 0; i < usable->snapshot_count; i++)
        if (sf_id_order(usable->snapshots[i].id, id) == 0)
            return usable->snapshots[i].commit != NULL;
    return false;
}

static const struct sf_image *image_of(const struct sf_flushing *self, size_t entry,
                                       struct sf_id id)
{
    return sf_view_find((struct sf_view *)self->usable[entry].volume, id,
                        self->entries[entry]->rank);
}

/* A rank that the job had left behind by then has no part in it. */
static bool is_whole_here(const struct sf_flushing *self, struct sf_id id)
{
    bool whole = true;
    for (size_t entry = 0; entry < self->entry_count; entry++)
        whole &= self->entries[entry]->attempt < id.attempt || sf_flush_has_image(self, entry, id);
    return whole;
}

/* The newest snapshot of any entry that comes before `id` and after the store's newest. */
static bool find_before(const struct sf_flushing *self, const struct sf_commit *newest,
                        struct sf_id *id, size_t *entry)
{
    struct sf_id limit = *id;
    *id = newest ? newest->id : (struct sf_id){0};
    bool found = false;
    for (size_t at = 0; at < self->entry_count; at++) {
        for (size_t i = 0; i < self->usable[at].snapshot_count; i++) {
            struct sf_id other = self->usable[at].snapshots[i].id;
            if (sf_id_order(other, *id) <= 0 || sf_id_order(other, limit) >= 0)
                continue;
            *id = other;
            *entry = at;
            found = true;
        }
    }
    return found;
}

/*
 * Where a machine is lost only the pinned ones can be whole, and where one
 * has been replaced the newest may not be.
 */
size_t sf_flush_find(const struct sf_flushing *self, const struct sf_commit *newest,
                     struct sf_candidate *candidates)
{
    struct sf_candidate pinned[SF_CANDIDATES];
    size_t count = 0, pinned_count = 0, whole_count = 0, entry = 0;
    for (struct sf_id id = {.attempt = UINT32_MAX, .sequence = UINT32_MAX};
         count < SF_CANDIDATES && find_before(self, newest, &id, &entry);) {
        const struct sf_ring_entry *protection = &self->entries[entry]->protection;
        struct sf_candidate found = {id, .ranks = image_of(self, entry, id)->ranks};
        if (sf_catalog_has(&self->attempt.catalog,
                           &(struct sf_name){.kind = SF_KIND_COMMIT, .id = id}, true) ||
            (self->which == SF_FLUSH_OWED && !image_of(self, entry, id)->owed))
            continue;
        bool in_doubt = self->flusher->copies && protection->step < 0 &&
                        sf_is_pinned(protection, sf_serial_of(id));
        if (in_doubt)
            pinned[pinned_count++] = found;
        if ((is_whole_here(self, id) && whole_count++ < SF_NEWEST_CANDIDATES) || in_doubt)
            candidates[count++] = found;
    }
    if (!self->flusher->lacks_machine || pinned_count == 0)
        return count;
    memcpy(candidates, pinned, pinned_count * sizeof *pinned);
    return pinned_count;
}
