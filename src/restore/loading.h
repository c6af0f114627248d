/* Loads one rank's part of a snapshot into the caller's memory. */
#pragma once

#include "store/part.h"

/* Fills the targets from an open part. `what` names the snapshot in warnings. */
sf_status sf_load_part(const struct sf_part *part, const struct sf_target *targets, size_t count,
                       uint64_t spare_limit, struct sf_read_ahead *ahead, const char *what);
