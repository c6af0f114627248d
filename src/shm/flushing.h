/* What the files that flush one run share. */
#pragma once

#include "shm/flush.h"
#include "store/attempt.h"

/* The newest image of one machine may be a step ahead of another's. */
enum { SF_NEWEST_CANDIDATES = 2, SF_CANDIDATES = SF_NEWEST_CANDIDATES + SF_PINS };

struct sf_flushing {
    struct sf_shm *shm;
    enum sf_flush which;
    struct sf_attempt attempt; /* its catalog is the store's */
    struct sf_catalog usable[SF_RANK_ENTRIES];
    const struct sf_rank_entry *entries[SF_RANK_ENTRIES];
    size_t entry_count;
    const struct sf_flusher *flusher;
    bool made_room;
};

struct sf_candidate {
    struct sf_id id;
    uint32_t ranks, parts;    /* the second are those that are here */
    struct sf_volume *leader; /* has rank 0's part, if this machine has that; or else NULL */
};

bool sf_flush_has_image(const struct sf_flushing *self, size_t entry, struct sf_id id);

/* Finds the snapshots that may be whole across the machines, newest first. */
size_t sf_flush_find(const struct sf_flushing *self, const struct sf_commit *newest,
                     struct sf_candidate *candidates);

/* Commits what it can, and sets its step. Returns SF_PENDING if another machine is to commit. */
sf_status sf_flush_commit(struct sf_flushing *self, const struct sf_candidate *candidates,
                          size_t count, int64_t *step);

static inline sf_status sf_flush_remove(const struct sf_catalog *store, struct sf_name name,
                                        bool sealed)
{
    return sf_catalog_has(store, &name, sealed)
               ? store->volume->ops->remove(store->volume, sf_name_format(&name).text, sealed)
               : SF_OK;
}

/* Whether a restore would get that snapshot or a later one, as of the store's latest listing. */
bool sf_flush_is_overtaken(const struct sf_flushing *self, struct sf_id id);
