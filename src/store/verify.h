/* Reading a snapshot to its last byte, and copying it while doing so. */
#pragma once

#include "store/catalog.h"
#include "store/fetch.h"

/* What is wrong goes into `listed`, and is no failure. */
sf_status sf_verify(struct sf_catalog *catalog, struct sf_listed *listed,
                    struct sf_progress progress);

/* Checks and copies what a commit names, and not the commit. */
sf_status sf_copy_parts(struct sf_volume *from, const struct sf_commit *commit,
                        struct sf_catalog *to);

enum sf_copy_outcome { SF_COPY_MADE, SF_COPY_PRESENT, SF_COPY_REPLACED };

/*
 * Like sf_verify(). The copy has the same names, and is committed only if all of it is intact. What
 * the destination already has of the snapshot is checked, and replaced if it is damaged.
 */
sf_status sf_copy(struct sf_catalog *from, struct sf_listed *listed, struct sf_catalog *to,
                  struct sf_progress progress, enum sf_copy_outcome *outcome);
