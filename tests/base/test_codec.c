#include "base/codec.h"
#include "support/fixture.h"

enum { PACKINGS = SF_PACK_F64 + 1 };

static const size_t widths[PACKINGS] = {1, 2, 2, 4, 8};
static struct sf_codec *codec;

/* Of exactly this size, so that the sanitizer sees any step past the end. */
static uint8_t *allocate(size_t size)
{
    uint8_t *memory = sf_allocate(size, 1);
    REQUIRE(memory);
    return memory;
}

/* Random signs and mantissas, under exponents that are half as likely with each step down. */
static void fill_weights(uint8_t *data, size_t size, size_t width, uint64_t seed)
{
    for (size_t i = 0; i < size; i++)
        data[i] = (uint8_t)next_random(&seed);
    for (size_t end = width; end <= size; end += width) {
        int exponent = 124 - __builtin_ctzll(next_random(&seed) | 1ULL << 40);
        data[end - 1] = (uint8_t)((data[end - 1] & 0x80) | exponent >> 1);
        if (width > 1)
            data[end - 2] = (uint8_t)((data[end - 2] & 0x7f) | exponent << 7);
    }
}

/* Returns the packed size. */
static size_t round_trip(enum sf_packing packing, const uint8_t *data, size_t size, size_t shift)
{
    uint8_t *packed = allocate(shift + size), *back = allocate(shift + size);
    size_t packed_bytes = sf_codec_pack(codec, packing, data, size, packed + shift);
    if (packed_bytes) {
        REQUIRE(packed_bytes < size - size / 32);
        REQUIRE(sf_codec_intact(packed + shift, packed_bytes));
        REQUIRE(sf_codec_unpack(codec, packed + shift, packed_bytes, back + shift, size));
        REQUIRE(memcmp(back + shift, data, size) == 0);
    }
    free(packed);
    free(back);
    return packed_bytes;
}

TEST(any_length_and_alignment_comes_back_under_any_hint)
{
    OK(sf_codec_open(&codec));
    uint64_t seed = 1;
    for (size_t round = 0; round < rounds(600); round++) {
        size_t size = round < 300 ? round + 1 : 1 + next_random(&seed) % (2U << round % 20);
        size_t shift = next_random(&seed) % 64, hint = next_random(&seed) % PACKINGS;
        size_t kind = round % 2 ? hint : next_random(&seed) % PACKINGS;
        uint8_t *data = allocate(shift + size);
        fill_weights(data + shift, size, widths[kind], round + 1);
        if (round % 3 == 0)
            memset(data + shift, 0, next_random(&seed) % size);
        size_t packed_bytes =
            round_trip((enum sf_packing)hint, data + shift, size, next_random(&seed) % 64);
        REQUIRE(packed_bytes || kind != hint || size < 8192);
        free(data);
    }
    sf_codec_close(codec);
}

MAIN(ENTRY(any_length_and_alignment_comes_back_under_any_hint))
