/*
 * What rank 0 found in the store, for the other ranks. A listing and a commit each grow with the
 * ranks, so if every rank read them, the store's work would grow with their square.
 */
#pragma once

#include "base/bytes.h"
#include "restore/selection.h"

/* Once the choice is made. It puts nothing if no job has written there. */
sf_status sf_selection_encode(struct sf_encoder *out, const struct sf_selection *selection);

/* In place of listing the catalog and making the choice. Opens this rank's part. */
sf_status sf_selection_decode(struct sf_decoder in, struct sf_selection *selection,
                              const struct sf_selector *selector);
