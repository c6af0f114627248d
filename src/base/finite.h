/*
 * Finding infinities and NaNs in any float format, on the host and in the GPU kernel alike. A
 * *mask* has, for each item in a 64-bit word, the bits that are all set in such a value.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* 0 for a dtype that has no such values. */
uint64_t sf_non_finite_mask(const char *dtype);

uint32_t sf_count_non_finite(const uint8_t *data, size_t size, uint64_t mask);

/* Added to the masked bits, this carries into the sign bit only if all of them are set. */
#define SF_LOWEST_BITS(mask) ((mask) & ~((mask) << 1))
#define SF_SIGN_BITS(mask) ((mask) + SF_LOWEST_BITS(mask))
#define SF_CARRIES(word, mask) (((word) & (mask)) + SF_LOWEST_BITS(mask))
