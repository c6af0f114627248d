/* Whether two locations hold one history, so that snapshots may be copied from one to the other. */
#pragma once

#include "store/catalog.h"

/*
 * SF_EXISTS if the destination holds another run, or a history that has parted from the source's,
 * or if what is selected would not load from there as it does from the source.
 */
sf_status sf_check_destination(const struct sf_catalog *from, const struct sf_catalog *to,
                               const struct sf_selector *selector);

/* The last attempt that a job began at this very location, or 0. A copy begins none. */
uint32_t sf_own_attempt(const struct sf_catalog *catalog);
