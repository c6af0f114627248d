/* A set of numbers, as the fewest ranges that hold them. Zeroed, it is empty. */
#pragma once

#include "base/util.h"

struct sf_range {
    uint64_t start, end;
};

struct sf_ranges {
    struct sf_range *all; /* rising; the caller frees this */
    size_t count, capacity;
};

sf_status sf_ranges_add(struct sf_ranges *set, struct sf_range range);

bool sf_ranges_hold(const struct sf_ranges *set, struct sf_range range);

/* The set must hold the range. Taking either end of one of its ranges never fails. */
sf_status sf_ranges_take(struct sf_ranges *set, struct sf_range range);
