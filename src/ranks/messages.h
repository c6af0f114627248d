/* The frames that ranks send each other in their tree. docs/reference/protocol.md has the fields.
 */
#pragma once

#include "net/wire.h"

/* A round travels in fragments, so that all levels of the tree work on a large one at once. */
enum { SF_FRAGMENT_VALUES = 1000 };

/* Up to SF_FRAGMENT_VALUES of a round's `count` values, from the index `first`. */
struct sf_fragment {
    uint64_t round;
    int64_t *values;
    size_t count, first;
};

struct sf_encoder sf_fragment_encode(const struct sf_fragment *fragment);

/* Raises the fragment's values to the frame's. It changes none unless the frame is of that
 * fragment. */
sf_status sf_fragment_merge(const struct sf_fragment *fragment, struct sf_frame *frame);

/* A loss names the rank whose end broke the tree. */
struct sf_encoder sf_loss_encode(uint32_t lost);

/* False, with `lost` unchanged, unless the frame is the loss of one of these ranks. */
bool sf_loss_decode(const struct sf_frame *frame, uint32_t ranks, uint32_t *lost);
