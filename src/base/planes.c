#include "base/planes.h"

#include <string.h>

/* With a constant width, compilers unroll the inner loop and vectorise the outer. */
static inline void split(const uint8_t *restrict items, size_t width, size_t count,
                         uint8_t *const *planes)
{
    uint8_t *to[SF_MAX_PLANES];
    memcpy(to, planes, width * sizeof *to);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *item = items + i * width;
        uint8_t low = item[width - 2], high = item[width - 1];
        for (size_t n = 0; n < width - 2; n++)
            to[n][i] = item[n];
        to[width - 2][i] = (uint8_t)(low << 1 | high >> 7);
        to[width - 1][i] = (uint8_t)(high << 1 | low >> 7);
    }
}

static inline void join(const uint8_t *const *planes, size_t width, size_t count,
                        uint8_t *restrict items)
{
    const uint8_t *from[SF_MAX_PLANES];
    memcpy(from, planes, width * sizeof *from);
    for (size_t i = 0; i < count; i++) {
        uint8_t *item = items + i * width;
        uint8_t low = from[width - 2][i], high = from[width - 1][i];
        for (size_t n = 0; n < width - 2; n++)
            item[n] = from[n][i];
        item[width - 2] = (uint8_t)(low >> 1 | high << 7);
        item[width - 1] = (uint8_t)(high >> 1 | low << 7);
    }
}

void sf_planes_split(const uint8_t *items, size_t width, size_t count, uint8_t *const *planes)
{
    if (width == 1)
        memcpy(planes[0], items, count);
    else if (width == 2)
        split(items, 2, count, planes);
    else if (width == 4)
        split(items, 4, count, planes);
    else
        split(items, 8, count, planes);
}

void sf_planes_join(const uint8_t *const *planes, size_t width, size_t count, uint8_t *items)
{
    if (width == 1)
        memcpy(items, planes[0], count);
    else if (width == 2)
        join(planes, 2, count, items);
    else if (width == 4)
        join(planes, 4, count, items);
    else
        join(planes, 8, count, items);
}
