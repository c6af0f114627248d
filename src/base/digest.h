/* XXH3-128 with the default secret: the one checksum of the stored format. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct sf_digest {
    uint64_t low, high;
};

struct sf_digest sf_digest_of(const void *data, size_t size);
struct sf_digest sf_digest_avx2(const void *data, size_t size);

static inline bool sf_digest_equal(struct sf_digest a, struct sf_digest b)
{
    return a.low == b.low && a.high == b.high;
}
