/* Chooses the fastest XXH3 that the processor has. */
#include "base/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

struct sf_digest sf_digest_of(const void *data, size_t size)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return sf_digest_avx2(data, size);
#endif
    XXH128_hash_t hash = XXH3_128bits(data, size);
    return (struct sf_digest){hash.low64, hash.high64};
}
