/* Built with -mavx2. Each loop takes whole vectors, and leaves the rest to the portable code. */
#include "base/planes.h"

#ifdef __x86_64__

#include <immintrin.h>

/* Items come straight from DRAM, and the CPU's own prefetching stops at each page. */
enum { VECTOR = 32, LINE = 64, AHEAD_BYTES = 2048 };

#define INLINE static inline __attribute__((always_inline))

INLINE __m256i load(const uint8_t *from)
{
    return _mm256_loadu_si256((const __m256i_u *)from);
}

INLINE void store(uint8_t *to, __m256i bytes)
{
    _mm256_storeu_si256((__m256i_u *)to, bytes);
}

INLINE __m256i all(int byte)
{
    return _mm256_set1_epi8((char)byte);
}

/* By way of an integer, since the address may be past the end. */
INLINE void prefetch(const uint8_t *at, size_t ahead)
{
    __builtin_prefetch(
        (const void *)((uintptr_t)at + ahead)); /* NOLINT(performance-no-int-to-ptr) */
}

/* The low bytes of the 16-bit words of both, whose high bytes are 0. */
INLINE __m256i narrow(__m256i first, __m256i second)
{
    return _mm256_permute4x64_epi64(_mm256_packus_epi16(first, second), 0xd8);
}

/* Moves the even bytes of `width` vectors to the first half of them, and the odd to the second. */
INLINE void unzip(__m256i *vectors, size_t width)
{
    __m256i result[SF_MAX_PLANES], low = _mm256_set1_epi16(0xff);
    for (size_t n = 0; n < width / 2; n++) {
        __m256i first = vectors[2 * n], second = vectors[2 * n + 1];
        result[n] = narrow(first & low, second & low);
        result[width / 2 + n] = narrow(_mm256_srli_epi16(first, 8), _mm256_srli_epi16(second, 8));
    }
    for (size_t n = 0; n < width; n++)
        vectors[n] = result[n];
}

INLINE void zip(__m256i *vectors, size_t width)
{
    __m256i result[SF_MAX_PLANES];
    for (size_t n = 0; n < width / 2; n++) {
        __m256i even = _mm256_permute4x64_epi64(vectors[n], 0xd8);
        __m256i odd = _mm256_permute4x64_epi64(vectors[width / 2 + n], 0xd8);
        result[2 * n] = _mm256_unpacklo_epi8(even, odd);
        result[2 * n + 1] = _mm256_unpackhi_epi8(even, odd);
    }
    for (size_t n = 0; n < width; n++)
        vectors[n] = result[n];
}

/* In each byte: bytes << 1 | other >> 7. */
INLINE __m256i shift_left(__m256i bytes, __m256i other)
{
    return _mm256_sub_epi8(_mm256_add_epi8(bytes, bytes), _mm256_cmpgt_epi8(all(0), other));
}

/* In each byte: bytes >> 1 | other << 7. */
INLINE __m256i shift_right(__m256i bytes, __m256i other)
{
    return (_mm256_srli_epi16(bytes, 1) & all(0x7f)) | (_mm256_slli_epi16(other, 7) & all(0x80));
}

INLINE void split_as(const uint8_t *items, size_t width, size_t count, bool rotated,
                     uint8_t *const *planes)
{
    uint8_t *to[SF_MAX_PLANES];
    for (size_t n = 0; n < width; n++)
        to[n] = planes[n];
    for (; count >= VECTOR; count -= VECTOR, items += VECTOR * width) {
        __m256i vectors[SF_MAX_PLANES];
        for (size_t at = 0; at < VECTOR * width; at += LINE)
            prefetch(items + at, AHEAD_BYTES);
        for (size_t n = 0; n < width; n++)
            vectors[n] = load(items + n * VECTOR);
        for (size_t done = 1; done < width; done *= 2)
            unzip(vectors, width);
        if (rotated) {
            __m256i low = vectors[width - 2], high = vectors[width - 1];
            vectors[width - 2] = shift_left(low, high);
            vectors[width - 1] = shift_left(high, low);
        }
        for (size_t n = 0; n < width; n++) {
            prefetch(to[n], AHEAD_BYTES / width);
            store(to[n], vectors[n]);
            to[n] += VECTOR;
        }
    }
    sf_planes_portable.split(items, width, count, rotated, to);
}

INLINE void join_as(const uint8_t *const *planes, size_t width, size_t count, bool rotated,
                    uint8_t *items)
{
    const uint8_t *from[SF_MAX_PLANES];
    for (size_t n = 0; n < width; n++)
        from[n] = planes[n];
    for (; count >= VECTOR; count -= VECTOR, items += VECTOR * width) {
        __m256i vectors[SF_MAX_PLANES];
        for (size_t n = 0; n < width; n++) {
            prefetch(from[n], AHEAD_BYTES / width);
            vectors[n] = load(from[n]);
            from[n] += VECTOR;
        }
        if (rotated) {
            __m256i low = vectors[width - 2], high = vectors[width - 1];
            vectors[width - 2] = shift_right(low, high);
            vectors[width - 1] = shift_right(high, low);
        }
        for (size_t done = 1; done < width; done *= 2)
            zip(vectors, width);
        for (size_t at = 0; at < VECTOR * width; at += LINE)
            prefetch(items + at, AHEAD_BYTES);
        for (size_t n = 0; n < width; n++)
            store(items + n * VECTOR, vectors[n]);
    }
    sf_planes_portable.join(from, width, count, rotated, items);
}

static void split(const uint8_t *items, size_t width, size_t count, bool rotated,
                  uint8_t *const *planes)
{
    switch (width) {
    case 2:
        split_as(items, 2, count, rotated, planes);
        break;
    case 4:
        split_as(items, 4, count, rotated, planes);
        break;
    case 8:
        split_as(items, 8, count, rotated, planes);
        break;
    default:
        sf_planes_portable.split(items, width, count, rotated, planes);
    }
}

static void join(const uint8_t *const *planes, size_t width, size_t count, bool rotated,
                 uint8_t *items)
{
    switch (width) {
    case 2:
        join_as(planes, 2, count, rotated, items);
        break;
    case 4:
        join_as(planes, 4, count, rotated, items);
        break;
    case 8:
        join_as(planes, 8, count, rotated, items);
        break;
    default:
        sf_planes_portable.join(planes, width, count, rotated, items);
    }
}

INLINE __m256i nibbles_of(const uint8_t *plane, uint8_t base)
{
    return _mm256_min_epu8(_mm256_sub_epi8(load(plane), all(base)), all(SF_WINDOW));
}

/* A bit for each of VECTOR bytes. */
INLINE uint64_t strays_in(const uint8_t *plane, uint8_t base)
{
    return (uint32_t)_mm256_movemask_epi8(
        _mm256_cmpeq_epi8(nibbles_of(plane, base), all(SF_WINDOW)));
}

static size_t skip_window(const uint8_t *plane, size_t count, uint8_t base)
{
    size_t at = 0;
    for (; at + LINE <= count; at += LINE) {
        uint64_t strays = strays_in(plane + at, base) | strays_in(plane + at + VECTOR, base)
                                                            << VECTOR;
        if (strays)
            return at + (size_t)__builtin_ctzll(strays);
    }
    return at + sf_planes_portable.skip_window(plane + at, count - at, base);
}

static void to_nibbles(const uint8_t *plane, size_t count, uint8_t base, uint8_t *nibbles)
{
    __m256i weights = _mm256_set1_epi16(16 << 8 | 1);
    for (; count >= LINE; count -= LINE, plane += LINE, nibbles += VECTOR)
        store(nibbles, narrow(_mm256_maddubs_epi16(nibbles_of(plane, base), weights),
                              _mm256_maddubs_epi16(nibbles_of(plane + VECTOR, base), weights)));
    sf_planes_portable.to_nibbles(plane, count, base, nibbles);
}

static void from_nibbles(const uint8_t *nibbles, size_t count, uint8_t base, uint8_t *plane)
{
    for (; count >= LINE; count -= LINE, plane += LINE, nibbles += VECTOR) {
        __m256i both = load(nibbles);
        __m256i vectors[] = {both & all(15), _mm256_srli_epi16(both, 4) & all(15)};
        zip(vectors, 2);
        store(plane, _mm256_add_epi8(vectors[0], all(base)));
        store(plane + VECTOR, _mm256_add_epi8(vectors[1], all(base)));
    }
    sf_planes_portable.from_nibbles(nibbles, count, base, plane);
}

const struct sf_planes_ops sf_planes_avx2 = {split, join, skip_window, to_nibbles, from_nibbles};

#endif
