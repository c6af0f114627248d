/*
 * Rank 0 broadcasts what it found in the store. A listing and a commit each grow with the ranks, so
 * if every rank read them, the store's work would grow with their square.
 */
#pragma once

#include "base/bytes.h"
#include "restore/selection.h"

/* Call it once the selection is made. It encodes nothing if no job has written to the location. */
sf_status sf_selection_encode(struct sf_encoder *out, const struct sf_selection *selection);

/* This takes the place of listing the catalog and selecting. It opens this rank's part. */
sf_status sf_selection_decode(struct sf_decoder in, struct sf_selection *selection,
                              const struct sf_selector *selector);
