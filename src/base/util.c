/* Small helpers for arrays, text and numbers. */
#include "base/util.h"

void *sf_duplicate(const void *items, size_t count, size_t item_size)
{
    void *copy = sf_allocate(count, item_size);
    return copy && count > 0 ? memcpy(copy, items, count * item_size) : copy;
}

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
    SF_CHECK_MEMORY(items);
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

static const char *parse_digits(const char *text, uint64_t *value)
{
    char *end;
    errno = 0;
    *value = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && errno == 0 ? end : NULL;
}

sf_status sf_copy_text(const char *text, char **copy)
{
    *copy = text ? strdup(text) : NULL;
    return !text || *copy ? SF_OK : sf_fail_memory();
}

char *sf_join(const char *first, const char *second, const char *third)
{
    char *text;
    return asprintf(&text, "%s%s%s", first, second, third) < 0 ? NULL : text;
}

bool sf_is_plain_name(const char *text)
{
    return *text && *text != '.' && !text[strspn(text, SF_PLAIN_LETTERS)];
}

bool sf_parse_number(const char *text, uint64_t least, uint64_t most, uint64_t *value)
{
    const char *rest = parse_digits(text, value);
    return rest && !*rest && *value >= least && *value <= most;
}

bool sf_has_suffix(const char *name, const char *suffix)
{
    size_t length = strlen(name), wanted = strlen(suffix);
    return length >= wanted && strcmp(name + length - wanted, suffix) == 0;
}
