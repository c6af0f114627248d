/* Which snapshot holds each tag, by the commits and by the records of `stillframe tag`. */
#pragma once

#include "store/catalog.h"

/* The last word on a tag. Zeroed, there has been none. */
struct sf_claim {
    bool held; /* and not released */
    struct sf_id holder;
    const struct sf_tag_record *record; /* NULL if a commit has the last word */
};

/* Only the commits that are loaded count. */
struct sf_claim sf_tags_claim(const struct sf_catalog *catalog, const char *tag);
bool sf_tags_held_by(const struct sf_catalog *catalog, const char *tag, struct sf_id id);

/* A snapshot's tags in turn, its commit's first, and then NULL. `cursor` starts at 0. */
const char *sf_tags_next(const struct sf_catalog *catalog, const struct sf_listed *listed,
                         size_t *cursor);

/* The last record of that tag, or with NULL of any, if it cannot be read; or SF_DAMAGED for it. */
const struct sf_tag_record *sf_tags_unreadable(const struct sf_catalog *catalog, const char *tag);
sf_status sf_tags_check(const struct sf_catalog *catalog, const char *tag);

/* Whether `stillframe tag` is at work on the snapshot, or was when it was killed. */
bool sf_tags_pinned(const struct sf_catalog *catalog, struct sf_id id);

/* Whether it has a tag, may have one, or is about to get one. */
bool sf_tags_shield(const struct sf_catalog *catalog, const struct sf_listed *listed);

/* Whether a record or a pin has served its purpose, given whether its snapshot stays. */
bool sf_tags_is_spent(const struct sf_catalog *catalog, const struct sf_entry *entry, bool stays);

/* The records, for a rank that has not listed the store. */
void sf_tags_encode(struct sf_encoder *out, const struct sf_catalog *catalog);
sf_status sf_tags_decode(struct sf_decoder *in, struct sf_catalog *catalog);
