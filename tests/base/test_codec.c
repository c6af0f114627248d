#include "base/codec.h"
#include "base/planes.h"
#include "support/fixture.h"

enum { PACKINGS = SF_PACK_F64 + 1, CHUNK = 1 << 20 };

static const size_t widths[PACKINGS] = {1, 2, 2, 4, 8};
static struct sf_codec *codec;

/* Floats, with a plane for each of the four methods and a tail. These bytes must never change. */
enum { SAMPLE_ITEMS = 41, SAMPLE_BYTES = 4 * SAMPLE_ITEMS + 3 };
static const uint8_t sample[] = {
    0x6e, 0xe8, 0x17, 0x3c, 0xba, 0xd5, 0xc7, 0x58, 0x12, 0xce, 0x11, 0x6e, 0xb9, 0x4a, 0x9b, 0x8d,
    0xa7, 0x00, 0x00, 0x00, 0x04, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x29, 0x00, 0x00, 0x00,
    0x00, 0x25, 0x4a, 0x6f, 0x94, 0xb9, 0xde, 0x03, 0x28, 0x4d, 0x72, 0x97, 0xbc, 0xe1, 0x06, 0x2b,
    0x50, 0x75, 0x9a, 0xbf, 0xe4, 0x09, 0x2e, 0x53, 0x78, 0x9d, 0xc2, 0xe7, 0x0c, 0x31, 0x56, 0x7b,
    0xa0, 0xc5, 0xea, 0x0f, 0x34, 0x59, 0x7e, 0xa3, 0xc8, 0x01, 0x00, 0x00, 0x00, 0x01, 0x00, 0x00,
    0x00, 0x5a, 0x02, 0x00, 0x00, 0x00, 0x16, 0x00, 0x00, 0x00, 0x28, 0xb5, 0x2f, 0xfd, 0x20, 0x29,
    0x6d, 0x00, 0x00, 0x28, 0x00, 0x01, 0x02, 0x03, 0x04, 0x02, 0x00, 0xc0, 0xc3, 0x79, 0x0e, 0x0b,
    0x03, 0x00, 0x00, 0x00, 0x21, 0x00, 0x00, 0x00, 0x6e, 0x00, 0x00, 0x00, 0x02, 0x00, 0x00, 0x00,
    0x00, 0xff, 0x28, 0xb5, 0x2f, 0xfd, 0x20, 0x15, 0x75, 0x00, 0x00, 0x40, 0xba, 0xac, 0xcb, 0xfa,
    0xac, 0xcb, 0xba, 0x0f, 0x01, 0x00, 0x1e, 0xce, 0x08, 0x65, 0x6e, 0x64};

static int open_codec(void **state)
{
    (void)state;
    return sf_codec_open(&codec) != SF_OK;
}

static int close_codec(void **state)
{
    (void)state;
    sf_codec_close(codec);
    return 0;
}

#define CODED(name) cmocka_unit_test_setup_teardown(name, open_codec, close_codec)

/* Of exactly this size, so that the sanitizer sees any step past the end. */
static uint8_t *allocate(size_t size)
{
    uint8_t *memory = sf_allocate(size, 1);
    REQUIRE(memory);
    return memory;
}

static void fill_noise(uint8_t *data, size_t size, uint64_t *seed)
{
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = next_random(seed);
        memcpy(data + at, &word, sf_min(8, size - at));
    }
}

/* Random signs and mantissas, under exponents that are half as likely with each step down. */
static void fill_weights(uint8_t *data, size_t size, size_t width, uint64_t seed)
{
    fill_noise(data, size, &seed);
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
}

TEST(nan_payloads_infinities_and_denormals_come_back_exactly)
{
    enum { COUNT = 50001 };
    static const uint64_t exponents[PACKINGS] = {0x78, 0x7c00, 0x7f80, 0x7f800000,
                                                 0x7ff0000000000000};
    uint64_t seed = 2;
    for (enum sf_packing packing = 0; packing <= SF_PACK_F64; packing++)
        for (size_t gap = 1; gap < 3000; gap *= 7) {
            size_t width = widths[packing];
            uint8_t *data = allocate(COUNT * width);
            fill_weights(data, COUNT * width, width, gap);
            for (size_t i = 0; i < COUNT; i += gap) {
                uint64_t bits = next_random(&seed), sign = 1ULL << (8 * width - 1);
                bits &= i % 5 ? UINT64_MAX : sign;
                bits = i % 2 ? bits | exponents[packing] : bits & ~exponents[packing];
                memcpy(data + i * width, &bits, width);
            }
            REQUIRE(round_trip(packing, data, COUNT * width, 0));
            free(data);
        }
}

TEST(exponents_that_the_sample_missed_come_back)
{
    enum { SIZE = 1 << 16, STRETCH = SIZE / 64 };
    uint8_t *data = allocate(SIZE);
    for (size_t odd = 2; odd < STRETCH; odd *= 2) {
        fill_weights(data, SIZE, 2, odd);
        for (size_t end = STRETCH; end <= SIZE; end += STRETCH)
            memset(data + end - odd, 0, odd);
        REQUIRE(round_trip(SF_PACK_BF16, data, SIZE, 0));
    }
    free(data);
}

static double ratio(const char *dtype, const uint8_t *data)
{
    size_t packed_bytes = round_trip(sf_packing_for(dtype), data, CHUNK, 0);
    return packed_bytes ? (double)packed_bytes / CHUNK : 1;
}

/* These exponents hold two bits each. */
TEST(weights_shrink_to_their_entropy_and_zeros_to_next_to_nothing)
{
    uint8_t *data = allocate(CHUNK);
    REQUIRE(ratio("float32", data) < 0.0001 && ratio("int64", data) < 0.0001);
    fill_weights(data, CHUNK, 2, 3);
    REQUIRE(ratio("bfloat16", data) < 10.05 / 16 && ratio("float16", data) < 10.05 / 16);
    fill_weights(data, CHUNK, 8, 3);
    REQUIRE(ratio("float64", data) < 58.05 / 64);
    fill_weights(data, CHUNK, 4, 3);
    REQUIRE(ratio("float32", data) < 26.05 / 32);

    /* Without signs. The last bit of the exponent is then stored whole. */
    for (size_t at = 3; at < CHUNK; at += 4)
        data[at] &= 0x7f;
    REQUIRE(ratio("float32", data) < 25.6 / 32);

    fill_weights(data, CHUNK, 4, 3);
    for (size_t at = 0; at < CHUNK; at += 4)
        data[at] = data[at + 1] = 0;
    REQUIRE(ratio("float32", data) < 10.05 / 32);

    /* As in the optimizer's state for an embedding, of which one row in ten was ever used. */
    fill_weights(data, CHUNK, 4, 3);
    for (size_t row = 0; row < CHUNK / 4096; row++)
        if (row % 10)
            memset(data + row * 4096, 0, 4096);
    REQUIRE(ratio("float32", data) < 0.11);
    free(data);
}

TEST(what_shrinks_too_little_or_is_too_large_is_declined)
{
    uint8_t *data = allocate(CHUNK + 1);
    REQUIRE(!round_trip(SF_PACK_F32, data, CHUNK + 1, 0));
    uint64_t seed = 4;
    fill_noise(data, CHUNK, &seed);
    for (enum sf_packing packing = 0; packing <= SF_PACK_F64; packing++)
        REQUIRE(!round_trip(packing, data, CHUNK, 0));
    for (size_t at = 0; at < CHUNK; at += 8)
        data[at] &= 0x7f;
    REQUIRE(!round_trip(SF_PACK_F64, data, CHUNK, 0));
    free(data);
}

static void compare_planes(const uint8_t *items, size_t width, size_t count, bool rotated)
{
    const struct sf_planes_ops *fast = sf_planes_fastest();
    uint8_t *got[SF_MAX_PLANES] = {0}, *wanted[SF_MAX_PLANES] = {0};
    for (size_t n = 0; n < width; n++) {
        got[n] = allocate(count);
        wanted[n] = allocate(count);
    }
    fast->split(items, width, count, rotated, got);
    sf_planes_portable.split(items, width, count, rotated, wanted);
    uint8_t *back = allocate(count * width), *portably = allocate(count * width);
    fast->join((const uint8_t *const *)got, width, count, rotated, back);
    sf_planes_portable.join((const uint8_t *const *)got, width, count, rotated, portably);
    REQUIRE(memcmp(back, items, count * width) == 0 && memcmp(portably, back, count * width) == 0);
    for (size_t n = 0; n < width; n++) {
        REQUIRE(memcmp(got[n], wanted[n], count) == 0);
        free(got[n]);
        free(wanted[n]);
    }
    free(back);
    free(portably);
}

static void compare_nibbles(size_t count, uint64_t *seed)
{
    const struct sf_planes_ops *both[] = {sf_planes_fastest(), &sf_planes_portable};
    uint8_t base = (uint8_t)next_random(seed), *plane = allocate(count), *nibbles[2], *back[2];
    for (size_t i = 0; i < count; i++)
        plane[i] =
            (uint8_t)(base + next_random(seed) % (next_random(seed) % 100 ? SF_WINDOW : 256));
    for (size_t at = 0; at <= count; at++)
        REQUIRE(both[0]->skip_window(plane + at, count - at, base) ==
                both[1]->skip_window(plane + at, count - at, base));
    for (size_t n = 0; n < 2; n++) {
        nibbles[n] = allocate((count + 1) / 2);
        back[n] = allocate(count);
        both[n]->to_nibbles(plane, count, base, nibbles[n]);
        both[n]->from_nibbles(nibbles[n], count, base, back[n]);
    }
    REQUIRE(memcmp(nibbles[0], nibbles[1], (count + 1) / 2) == 0);
    REQUIRE(memcmp(back[0], back[1], count) == 0);
    for (size_t n = 0; n < 2; n++) {
        free(nibbles[n]);
        free(back[n]);
    }
    free(plane);
}

TEST(vector_code_gives_what_portable_code_does)
{
    uint64_t seed = 5;
    for (size_t count = 0; count < 300; count++) {
        for (size_t width = 1; width <= SF_MAX_PLANES; width *= 2) {
            size_t shift = next_random(&seed) % 32;
            uint8_t *items = allocate(shift + count * width);
            fill_noise(items + shift, count * width, &seed);
            compare_planes(items + shift, width, count, true);
            compare_planes(items + shift, width, count, false);
            free(items);
        }
        compare_nibbles(count, &seed);
    }
}

TEST(the_fixed_sample_decodes)
{
    uint8_t back[SAMPLE_BYTES];
    REQUIRE(sf_codec_intact(sample, sizeof sample));
    REQUIRE(sf_codec_unpack(codec, sample, sizeof sample, back, sizeof back));
    for (size_t i = 0; i < SAMPLE_ITEMS; i++) {
        size_t exponent = i == 7 ? 0 : i == 40 ? 255 : 120 + i % 3;
        uint32_t item;
        memcpy(&item, back + 4 * i, 4);
        REQUIRE(item == (i % 2 << 31 | exponent << 23 | i / 20 << 16 | 0x5a00 | i * 37 % 256));
    }
    REQUIRE(memcmp(back + sizeof back - 3, "end", 3) == 0);
}

TEST(plain_items_are_not_rotated)
{
    /* No digest; four bytes in plain items of two; and two raw planes. */
    static const char packed[] = "0123456789abcdef"
                                 "\4\0\0\0\2\0\1\0"
                                 "\0\0\0\0\2\0\0\0wy"
                                 "\0\0\0\0\2\0\0\0xz";
    uint8_t back[4];
    REQUIRE(sf_codec_unpack(codec, (const uint8_t *)packed, sizeof packed - 1, back, sizeof back));
    REQUIRE(memcmp(back, "wxyz", sizeof back) == 0);
}

TEST(each_flipped_bit_is_noticed)
{
    uint8_t data[2051], packed[sizeof data];
    fill_weights(data, sizeof data, 2, 6);
    size_t packed_bytes = sf_codec_pack(codec, SF_PACK_BF16, data, sizeof data, packed);
    REQUIRE(sf_codec_intact(packed, packed_bytes));
    for (size_t bit = 0; bit < 8 * packed_bytes; bit++) {
        packed[bit / 8] ^= (uint8_t)(1 << bit % 8);
        REQUIRE(!sf_codec_intact(packed, packed_bytes));
        packed[bit / 8] ^= (uint8_t)(1 << bit % 8);
    }
}

/* The sample, cut or padded to `packed_bytes`. */
static uint8_t *copy_sample(size_t packed_bytes)
{
    return memcpy(allocate(packed_bytes), sample, sf_min(packed_bytes, sizeof sample));
}

TEST(a_wrong_length_on_either_side_is_refused)
{
    uint8_t back[SAMPLE_BYTES + 8];
    for (size_t size = 0; size <= sizeof back; size++)
        REQUIRE(sf_codec_unpack(codec, sample, sizeof sample, back, size) ==
                (size == SAMPLE_BYTES));
    for (size_t length = 0; length < sizeof sample + 8; length++) {
        uint8_t *packed = copy_sample(length);
        bool whole = length == sizeof sample;
        REQUIRE(sf_codec_intact(packed, length) == whole);
        REQUIRE(sf_codec_unpack(codec, packed, length, back, SAMPLE_BYTES) == whole);
        free(packed);
    }
}

TEST(a_size_beyond_the_scratch_memory_is_refused)
{
    static const uint32_t packed[] = {0, 0, 0, 0, 4 * CHUNK, 1, 1, 1, 0};
    uint8_t *back = allocate(packed[4]);
    REQUIRE(!sf_codec_unpack(codec, (const uint8_t *)packed, sizeof packed - 3, back, packed[4]));
    free(back);
}

TEST(mutated_input_never_overruns)
{
    uint64_t seed = 7;
    size_t accepted = 0, tries = rounds(30000);
    for (size_t round = 0; round < tries; round++) {
        uint8_t *packed = copy_sample(sizeof sample);
        for (size_t changes = 1 + round % 3; changes > 0; changes--) {
            uint64_t random = next_random(&seed);
            uint8_t *byte = packed + next_random(&seed) % sizeof sample;
            *byte = (uint8_t)(round % 2 ? random : *byte + random % 9 - 4);
        }
        /* Ask for the size that it now states, or few would get past that check. */
        size_t size = packed[16] | (size_t)packed[17] << 8;
        uint8_t *back = allocate(size);
        accepted += sf_codec_unpack(codec, packed, sizeof sample, back, size);
        free(back);
        free(packed);
    }
    REQUIRE(accepted > tries / 20 && accepted < tries / 2);
}

MAIN(CODED(any_length_and_alignment_comes_back_under_any_hint),
     CODED(nan_payloads_infinities_and_denormals_come_back_exactly),
     CODED(exponents_that_the_sample_missed_come_back),
     CODED(weights_shrink_to_their_entropy_and_zeros_to_next_to_nothing),
     CODED(what_shrinks_too_little_or_is_too_large_is_declined),
     CODED(vector_code_gives_what_portable_code_does), CODED(the_fixed_sample_decodes),
     CODED(plain_items_are_not_rotated), CODED(each_flipped_bit_is_noticed),
     CODED(a_wrong_length_on_either_side_is_refused),
     CODED(a_size_beyond_the_scratch_memory_is_refused), CODED(mutated_input_never_overruns))
