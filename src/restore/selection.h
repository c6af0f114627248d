/* Selects the snapshot to read: the newest that fits and opens, and then the ones before it. */
#pragma once

#include "store/catalog.h"
#include "store/part.h"

struct sf_selection {
    struct sf_catalog catalog;
    int64_t step;             /* or -1 */
    char *tag;                /* or NULL */
    uint32_t rank;            /* whose part to open, modulo the snapshot's ranks */
    bool healthy;             /* unless one is named, pass over snapshots that have diverged */
    bool unwatched;           /* lost commits are not reported, as another rank or tier does that */
    struct sf_listed *listed; /* NULL once nothing is left */
    struct sf_part part;
    unsigned catch_ups;
    struct sf_error first_damage;
    const struct sf_commit *newest;
};

static inline bool sf_names_one(const struct sf_selector *selector)
{
    return selector && (selector->step >= 0 || selector->tag);
}

/* Close the selection after a failure too. */
sf_status sf_selection_open(struct sf_selection *selection, const char *location,
                            const struct sf_selector *selector);

/* Selects a snapshot, once the catalog is open and `rank`, `healthy` and `unwatched` are set. */
sf_status sf_selection_make(struct sf_selection *selection, const struct sf_selector *selector);

/* The same among the `end` oldest snapshots, if the later ones are known not to serve. */
sf_status sf_selection_make_below(struct sf_selection *selection,
                                  const struct sf_selector *selector, size_t end);

/* Selects the snapshot before the selected one, and warns of `damage` unless that is NULL. */
sf_status sf_selection_fall_back(struct sf_selection *selection, const struct sf_error *damage);

/* Chooses anew, after the snapshot was pruned while it was being read. */
sf_status sf_selection_catch_up(struct sf_selection *selection);

void sf_selection_close(struct sf_selection *selection);

/* Says that nothing fits `selector`, and what there is. */
sf_status sf_fail_unselected(const struct sf_catalog *catalog, const struct sf_selector *selector);
