/* Counts non-finite values on the host. */
#include "base/finite.h"

#include "base/util.h"

uint64_t sf_non_finite_mask(const char *dtype)
{
    static const struct {
        const char *dtype;
        uint64_t mask;
    } formats[] = {
        {"float32", 0x7f8000007f800000},     {"bfloat16", 0x7f807f807f807f80},
        {"float16", 0x7c007c007c007c00},     {"float64", 0x7ff0000000000000},
        {"complex64", 0x7f8000007f800000},   {"complex128", 0x7ff0000000000000},
        {"complex32", 0x7c007c007c007c00},   {"float8_e4m3fn", 0x7f7f7f7f7f7f7f7f},
        {"float8_e5m2", 0x7c7c7c7c7c7c7c7c},
    };
    for (size_t i = 0; i < SF_COUNT(formats); i++)
        if (strcmp(dtype, formats[i].dtype) == 0)
            return formats[i].mask;
    return 0;
}

typedef uint64_t words __attribute__((vector_size(32)));

static bool any_in(const uint8_t *data, size_t count, uint64_t mask)
{
    words carries = {0}, next;
    for (size_t i = 0; i < count; i++) {
        memcpy(&next, data + i * sizeof next, sizeof next);
        carries |= SF_CARRIES(next, mask);
    }
    return (carries[0] | carries[1] | carries[2] | carries[3]) & SF_SIGN_BITS(mask);
}

uint32_t sf_count_non_finite(const uint8_t *data, size_t size, uint64_t mask)
{
    if (mask == 0)
        return 0;
    size_t whole = size / sizeof(words);
    uint32_t count = 0;
    for (size_t at = any_in(data, whole, mask) ? 0 : whole * sizeof(words); at < size;
         at += sizeof mask) {
        uint64_t word = 0;
        memcpy(&word, data + at, sf_min(sizeof word, size - at));
        count += (uint32_t)__builtin_popcountll(SF_CARRIES(word, mask) & SF_SIGN_BITS(mask));
    }
    return count;
}
