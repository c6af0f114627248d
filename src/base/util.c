#include "base/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

void sf_sort(void *items, size_t count, size_t size, int (*order)(const void *, const void *))
{
    if (count > 0)
        qsort(items, count, size, order);
}

void *sf_find(const void *key, const void *items, size_t count, size_t size,
              int (*order)(const void *, const void *))
{
    return count > 0 ? bsearch(key, items, count, size, order) : NULL;
}

sf_status sf_grow(void *array, size_t count, size_t *capacity, size_t item_size)
{
    if (count < *capacity)
        return SF_OK;
    void *items;
    memcpy(&items, array, sizeof items);
    size_t larger = sf_max(16, 2 * count);
    items = reallocarray(items, larger, item_size);
    if (!items)
        return sf_fail_memory();
    memcpy(array, &items, sizeof items);
    *capacity = larger;
    return SF_OK;
}

struct sf_short_text sf_format_bytes(uint64_t bytes)
{
    static const char *const units[] = {"kB", "MB", "GB", "TB", "PB", "EB"};
    struct sf_short_text out;
    double value = (double)bytes / 1000;
    size_t unit = 0;
    for (; value >= 999.95; unit++)
        value /= 1000;
    if (bytes < 1000)
        snprintf(out.text, sizeof out.text, "%" PRIu64 " B", bytes);
    else
        snprintf(out.text, sizeof out.text, "%.1f %s", value, units[unit]);
    return out;
}
