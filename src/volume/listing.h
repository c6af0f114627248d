/* A volume's names, held in memory. Zeroed, it is empty. */
#pragma once

#include "volume/volume.h"

struct sf_listed_name {
    char *name;
    bool sealed;
};

struct sf_listing {
    struct sf_listed_name *all;
    size_t count, capacity;
    bool failed;
};

/* An sf_segment_visitor. A failure sticks. */
sf_status sf_listing_add(void *listing, const char *name, bool sealed);

/* Sorts by name, the unsealed first, and drops repeats. */
void sf_listing_tidy(struct sf_listing *listing);

/* Fills a tidy listing. Free it after a failure too. */
sf_status sf_listing_take(struct sf_volume *volume, struct sf_listing *listing);

/* Needs it tidy. NULL if the name is not there. */
const struct sf_listed_name *sf_listing_find(const struct sf_listing *listing, const char *name,
                                             bool sealed);

sf_status sf_listing_visit(const struct sf_listing *listing, sf_segment_visitor visit,
                           void *context);
void sf_listing_free(struct sf_listing *listing);
