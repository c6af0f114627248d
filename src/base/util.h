/* Arithmetic, allocation and formatting that every layer needs. */
#pragma once

#include "base/error.h"

#define SF_KIB ((uint64_t)1 << 10)
#define SF_MIB ((uint64_t)1 << 20)
#define SF_GIB ((uint64_t)1 << 30)

#define SF_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define SF_COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static inline uint64_t sf_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t sf_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t sf_divide_up(uint64_t value, uint64_t unit)
{
    return value / unit + (value % unit != 0);
}

static inline uint64_t sf_align_up(uint64_t value, uint64_t unit)
{
    return sf_divide_up(value, unit) * unit;
}

/* Zeroed. NULL means failure, even for no items. */
static inline void *sf_allocate(size_t count, size_t item_size)
{
    return calloc(count ? count : 1, item_size);
}

/* A malloc'd copy of an array, which may be empty and NULL. NULL means failure. */
void *sf_duplicate(const void *items, size_t count, size_t item_size);

/* qsort() and bsearch(), made safe for an array that is empty and NULL. */
void sf_sort(void *items, size_t count, size_t size, int (*order)(const void *, const void *));
void *sf_find(const void *key, const void *items, size_t count, size_t size,
              int (*order)(const void *, const void *));

/* Makes room for one more item in the malloc'd array whose pointer is at `array`. */
sf_status sf_grow(void *array, size_t count, size_t *capacity, size_t item_size);

/* A malloc'd copy; of NULL, NULL. */
sf_status sf_copy_text(const char *text, char **copy);

/* Malloc'd, or NULL. */
char *sf_join(const char *first, const char *second, const char *third);

struct sf_short_text {
    char text[64];
};

/* Such as "9.3 GB". */
struct sf_short_text sf_format_bytes(uint64_t bytes);

#define SF_PLAIN_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

bool sf_has_suffix(const char *name, const char *suffix);

/* Those letters alone, with no dot first: safe as a file's name, and in any text. */
bool sf_is_plain_name(const char *text);

/* Digits alone, from `least` to `most`. */
bool sf_parse_number(const char *text, uint64_t least, uint64_t most, uint64_t *value);
