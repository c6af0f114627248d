/* The portable versions of the codec's inner loops. */
#include "base/planes.h"

#include <string.h>

/* With a constant width, compilers unroll the inner loop and vectorise the outer. */
static inline void split_as(const uint8_t *restrict items, size_t width, size_t count, bool rotated,
                            uint8_t *const *planes)
{
    uint8_t *to[SF_MAX_PLANES];
    memcpy(to, planes, width * sizeof *to);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *item = items + i * width;
        uint8_t low = item[width - 2], high = item[width - 1];
        for (size_t n = 0; n < width - 2; n++)
            to[n][i] = item[n];
        to[width - 2][i] = (uint8_t)(rotated ? low << 1 | high >> 7 : low);
        to[width - 1][i] = (uint8_t)(rotated ? high << 1 | low >> 7 : high);
    }
}

static inline void join_as(const uint8_t *const *planes, size_t width, size_t count, bool rotated,
                           uint8_t *restrict items)
{
    const uint8_t *from[SF_MAX_PLANES];
    memcpy(from, planes, width * sizeof *from);
    for (size_t i = 0; i < count; i++) {
        uint8_t *item = items + i * width;
        uint8_t low = from[width - 2][i], high = from[width - 1][i];
        for (size_t n = 0; n < width - 2; n++)
            item[n] = from[n][i];
        item[width - 2] = (uint8_t)(rotated ? low >> 1 | high << 7 : low);
        item[width - 1] = (uint8_t)(rotated ? high >> 1 | low << 7 : high);
    }
}

static void split(const uint8_t *items, size_t width, size_t count, bool rotated,
                  uint8_t *const *planes)
{
    if (width == 1)
        memcpy(planes[0], items, count);
    else if (width == 2)
        split_as(items, 2, count, rotated, planes);
    else if (width == 4)
        split_as(items, 4, count, rotated, planes);
    else
        split_as(items, 8, count, rotated, planes);
}

static void join(const uint8_t *const *planes, size_t width, size_t count, bool rotated,
                 uint8_t *items)
{
    if (width == 1)
        memcpy(items, planes[0], count);
    else if (width == 2)
        join_as(planes, 2, count, rotated, items);
    else if (width == 4)
        join_as(planes, 4, count, rotated, items);
    else
        join_as(planes, 8, count, rotated, items);
}

static uint8_t nibble_of(uint8_t byte, uint8_t base)
{
    uint8_t above = (uint8_t)(byte - base);
    return above < SF_WINDOW ? above : SF_WINDOW;
}

static size_t skip_window(const uint8_t *plane, size_t count, uint8_t base)
{
    enum { BLOCK = 64 };
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK) {
        uint8_t highest = 0;
        for (size_t i = 0; i < BLOCK; i++) {
            uint8_t above = (uint8_t)(plane[at + i] - base);
            highest = above > highest ? above : highest;
        }
        if (highest >= SF_WINDOW)
            break;
    }
    while (at < count && nibble_of(plane[at], base) < SF_WINDOW)
        at++;
    return at;
}

static void to_nibbles(const uint8_t *plane, size_t count, uint8_t base, uint8_t *restrict nibbles)
{
    for (size_t i = 0; i < count / 2; i++)
        nibbles[i] =
            (uint8_t)(nibble_of(plane[2 * i], base) | nibble_of(plane[2 * i + 1], base) << 4);
    if (count % 2)
        nibbles[count / 2] = nibble_of(plane[count - 1], base);
}

static void from_nibbles(const uint8_t *nibbles, size_t count, uint8_t base,
                         uint8_t *restrict plane)
{
    for (size_t i = 0; i < count / 2; i++) {
        plane[2 * i] = (uint8_t)(base + (nibbles[i] & 15));
        plane[2 * i + 1] = (uint8_t)(base + (nibbles[i] >> 4));
    }
    if (count % 2)
        plane[count - 1] = (uint8_t)(base + (nibbles[count / 2] & 15));
}

const struct sf_planes_ops sf_planes_portable = {split, join, skip_window, to_nibbles,
                                                 from_nibbles};

const struct sf_planes_ops *sf_planes_fastest(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return &sf_planes_avx2;
#endif
    return &sf_planes_portable;
}
