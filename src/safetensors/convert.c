/* Every conversion goes through float32 and rounds to the nearest even, as PyTorch's do. */
#include "safetensors/convert.h"

#include "base/util.h"

#include <math.h>
#include <strings.h>

enum { BATCH_ITEMS = 1024 };
#define SIGN 0x80000000U
#define INFINITE 0x7f800000U

sf_status sf_convert_parse(const char *typed, const struct sf_dtype **dtype)
{
    static const char *const spellings[][2] = {
        {"bf16", "BF16"}, {"bfloat16", "BF16"}, {"fp16", "F16"}, {"f16", "F16"},
        {"half", "F16"},  {"float16", "F16"},   {"fp32", "F32"}, {"f32", "F32"},
        {"float", "F32"}, {"float32", "F32"}};
    const char *word = typed + strspn(typed, " \t");
    word += strncasecmp(word, "torch.", strlen("torch.")) == 0 ? strlen("torch.") : 0;
    size_t length = strcspn(word, " \t\r\n");
    for (size_t i = 0; i < SF_COUNT(spellings); i++)
        if (length == strlen(spellings[i][0]) && strncasecmp(word, spellings[i][0], length) == 0 &&
            !word[length + strspn(word + length, " \t\r\n")]) {
            *dtype = sf_dtype_by_code(spellings[i][1]);
            return SF_OK;
        }
    return sf_fail(SF_INVALID, "cannot convert to \"%.40s\". Give --dtype bf16, fp16 or fp32",
                   typed);
}

static bool is(const struct sf_dtype *dtype, const char *code)
{
    return strcmp(dtype->code, code) == 0;
}

bool sf_is_convertible(const struct sf_dtype *dtype)
{
    return is(dtype, "F64") || is(dtype, "F32") || is(dtype, "F16") || is(dtype, "BF16");
}

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t from_half(uint32_t half)
{
    uint32_t sign = (half & 0x8000) << 16, size = half & 0x7fff;
    if (size >= 0x7c00)
        return sign | INFINITE | size << 13;
    return sign | (size < 0x400 ? bits_of((float)size * 0x1p-24F) : (size << 13) + (112U << 23));
}

static uint32_t to_half(uint32_t bits)
{
    uint32_t sign = (bits & SIGN) >> 16, size = bits & ~SIGN;
    if (size >= bits_of(0x1p16F))
        return sign | (size > INFINITE ? 0x7e00 : 0x7c00);
    /* The last bit of 0.5 is worth the smallest float16, so this addition does the rounding. */
    if (size < bits_of(0x1p-14F))
        return sign | (bits_of(float_of(size) + 0.5F) - bits_of(0.5F));
    return sign | (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

static uint32_t to_bfloat(uint32_t bits)
{
    return (bits & ~SIGN) > INFINITE ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static bool to_floats(const struct sf_dtype *from, const uint8_t *items, uint32_t *floats,
                      size_t count)
{
    bool overflows = false, is_half = is(from, "F16");
    if (from->item_bytes == sizeof(float))
        memcpy(floats, items, count * sizeof *floats);
    else if (from->item_bytes == sizeof(double))
        for (size_t i = 0; i < count; i++) {
            double item;
            memcpy(&item, items + i * sizeof item, sizeof item);
            floats[i] = bits_of((float)item);
            overflows |= isfinite(item) && (floats[i] & ~SIGN) == INFINITE;
        }
    else
        for (size_t i = 0; i < count; i++) {
            uint16_t item;
            memcpy(&item, items + i * sizeof item, sizeof item);
            floats[i] = is_half ? from_half(item) : (uint32_t)item << 16;
        }
    return !overflows;
}

static bool from_floats(const struct sf_dtype *to, const uint32_t *floats, uint8_t *items,
                        size_t count)
{
    if (to->item_bytes == sizeof(float)) {
        memcpy(items, floats, count * sizeof *floats);
        return true;
    }
    bool overflows = false, is_half = is(to, "F16");
    uint32_t infinite = is_half ? 0x7c00 : 0x7f80;
    for (size_t i = 0; i < count; i++) {
        uint16_t item = (uint16_t)(is_half ? to_half(floats[i]) : to_bfloat(floats[i]));
        overflows |= (item & 0x7fffU) == infinite && (floats[i] & ~SIGN) < INFINITE;
        memcpy(items + i * sizeof item, &item, sizeof item);
    }
    return !overflows;
}

bool sf_convert(const struct sf_dtype *from, const struct sf_dtype *to, const uint8_t *items,
                uint8_t *converted, size_t count)
{
    uint32_t floats[BATCH_ITEMS];
    for (size_t done = 0; done < count; done += BATCH_ITEMS) {
        size_t batch = sf_min(BATCH_ITEMS, count - done);
        if (!to_floats(from, items + done * from->item_bytes, floats, batch) ||
            !from_floats(to, floats, converted + done * to->item_bytes, batch))
            return false;
    }
    return true;
}
