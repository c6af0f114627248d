/* Items of 1, 2, 4 or 8 bytes, to and from the planes that codec.h describes. */
#ifndef SF_BASE_PLANES_H
#define SF_BASE_PLANES_H

#include <stddef.h>
#include <stdint.h>

enum { SF_MAX_PLANES = 8 };

/* There are `width` planes of `count` bytes. Nothing overlaps, and nothing need be aligned. */
void sf_planes_split(const uint8_t *items, size_t width, size_t count, uint8_t *const *planes);
void sf_planes_join(const uint8_t *const *planes, size_t width, size_t count, uint8_t *items);

#endif
