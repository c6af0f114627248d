/* Built with -mavx2, which makes xxHash choose its 256-bit code. */
#include "base/digest.h"

/* Most of what is digested comes straight from DRAM, for which the default looks too near. */
#define XXH_PREFETCH_DIST 2048
#define XXH_INLINE_ALL
#include <xxhash.h>

struct sf_digest sf_digest_avx2(const void *data, size_t size)
{
    XXH128_hash_t hash = XXH3_128bits(data, size);
    return (struct sf_digest){hash.low64, hash.high64};
}
