/* Sets and releases tags by hand. It takes no attempt, so a job may be running. */
#pragma once

#include "store/catalog.h"

/*
 * These list the catalog again, and load all of it. After SF_OK the tag is durable and the snapshot
 * has all its files. After a failure or a crash, the tag is either there or where it was.
 */
sf_status sf_tag_set(struct sf_catalog *catalog, const char *tag, struct sf_id id);

/* SF_NOT_FOUND if no snapshot has the tag. Sets `holder` to the one that had. */
sf_status sf_tag_release(struct sf_catalog *catalog, const char *tag, struct sf_id *holder);

/* Gives a copy what was done by hand to the tags of the selected snapshots, which it must have. */
sf_status sf_tags_copy(const struct sf_catalog *from, struct sf_catalog *to,
                       const struct sf_selector *selector);
