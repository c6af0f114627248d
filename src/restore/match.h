/* Pairs a C caller's tensors with a snapshot's, by name. */
#pragma once

#include "base/error.h"

/* Fills one target for each of the state's tensors, or lists the differences as SF_MISMATCH. */
sf_status sf_match(const struct sf_state *state, const struct sf_contents *contents,
                   struct sf_target *targets);
