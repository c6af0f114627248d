/* Which of a rank's images can continue the run that a store holds. */
#pragma once

#include "shm/view.h"
#include "store/catalog.h"

/*
 * The store may have been emptied, or taken over by a job elsewhere, since the image was made.
 * `newest` is its newest healthy commit, or NULL.
 */
bool sf_image_continues(const struct sf_commit *image, const struct sf_catalog *store,
                        const struct sf_commit *newest);

/*
 * Lists them, loaded, in a catalog whose volume is a view. `ranks` is the size that their job must
 * have had, or 0 for any. Close the catalog after a failure too.
 */
sf_status sf_list_usable(const struct sf_shm *shm, size_t entry, uint32_t ranks,
                         const struct sf_catalog *store, struct sf_catalog *usable);
