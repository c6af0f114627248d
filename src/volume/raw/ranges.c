/* Adds ranges to a set, and takes them from it. */
#include "volume/raw/ranges.h"

/* The first range that ends at `number` or later. */
static size_t reaching(const struct sf_ranges *set, uint64_t number)
{
    size_t low = 0;
    for (size_t high = set->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (set->all[middle].end < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Puts `count` ranges in place of those from `first` to `end`. The set grows by at most one. */
static sf_status replace_ranges(struct sf_ranges *set, size_t first, size_t end,
                                const struct sf_range *ranges, size_t count)
{
    if (count > end - first)
        SF_TRY(sf_grow(&set->all, set->count, &set->capacity, sizeof *ranges));
    memmove(set->all + first + count, set->all + end, (set->count - end) * sizeof *ranges);
    memcpy(set->all + first, ranges, count * sizeof *ranges);
    set->count = set->count + count - (end - first);
    return SF_OK;
}

sf_status sf_ranges_add(struct sf_ranges *set, struct sf_range range)
{
    size_t first = reaching(set, range.start), end = first;
    for (; end < set->count && set->all[end].start <= range.end; end++)
        range = (struct sf_range){sf_min(range.start, set->all[end].start),
                                  sf_max(range.end, set->all[end].end)};
    return replace_ranges(set, first, end, &range, 1);
}

bool sf_ranges_hold(const struct sf_ranges *set, struct sf_range range)
{
    size_t at = reaching(set, range.end);
    return range.start == range.end || (at < set->count && set->all[at].start <= range.start);
}

sf_status sf_ranges_take(struct sf_ranges *set, struct sf_range range)
{
    size_t at = reaching(set, range.end), count = 0;
    struct sf_range rest[2];
    if (set->all[at].start < range.start)
        rest[count++] = (struct sf_range){set->all[at].start, range.start};
    if (range.end < set->all[at].end)
        rest[count++] = (struct sf_range){range.end, set->all[at].end};
    return replace_ranges(set, at, at + 1, rest, count);
}
