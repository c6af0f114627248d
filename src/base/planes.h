/* The codec's inner loops: items to planes and planes to nibbles, as codec.h draws them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A window is that many values from `base` up, modulo 256. A byte outside it is a stray. */
enum { SF_MAX_PLANES = 8, SF_WINDOW = 15 };

/* A plane has `count` bytes. Nothing overlaps, and nothing need be aligned. */
struct sf_planes_ops {
    /* `width` is 1, 2, 4 or 8. Single bytes are never rotated. */
    void (*split)(const uint8_t *items, size_t width, size_t count, bool rotated,
                  uint8_t *const *planes);
    void (*join)(const uint8_t *const *planes, size_t width, size_t count, bool rotated,
                 uint8_t *items);
    /* Returns the index of the first stray, or `count`. */
    size_t (*skip_window)(const uint8_t *plane, size_t count, uint8_t base);
    /* There are (count + 1) / 2 bytes of nibbles. A stray comes back as base + SF_WINDOW. */
    void (*to_nibbles)(const uint8_t *plane, size_t count, uint8_t base, uint8_t *nibbles);
    void (*from_nibbles)(const uint8_t *nibbles, size_t count, uint8_t base, uint8_t *plane);
};

extern const struct sf_planes_ops sf_planes_portable, sf_planes_avx2;

const struct sf_planes_ops *sf_planes_fastest(void);
