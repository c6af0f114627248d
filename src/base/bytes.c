/* Encodes and decodes little-endian numbers and text. */
#include "base/bytes.h"

#include "base/util.h"

#include <endian.h>
#include <stdarg.h>

void sf_put_bytes(struct sf_encoder *out, const void *data, size_t size)
{
    if (out->failed || size == 0)
        return;
    if (size > out->capacity - out->size) {
        size_t capacity = sf_max(2 * out->capacity, out->size + size);
        uint8_t *larger = realloc(out->data, capacity);
        if (!larger) {
            out->failed = true;
            return;
        }
        out->data = larger;
        out->capacity = capacity;
    }
    memcpy(out->data + out->size, data, size);
    out->size += size;
}

void sf_put_format(struct sf_encoder *out, const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    out->failed |= length < 0;
    if (length < 0)
        return;
    sf_put_bytes(out, text, (size_t)length + 1);
    out->size -= !out->failed;
    free(text);
}

void sf_put_u32(struct sf_encoder *out, uint32_t value)
{
    value = htole32(value);
    sf_put_bytes(out, &value, sizeof value);
}

void sf_put_u64(struct sf_encoder *out, uint64_t value)
{
    value = htole64(value);
    sf_put_bytes(out, &value, sizeof value);
}

void sf_put_digest(struct sf_encoder *out, struct sf_digest digest)
{
    sf_put_u64(out, digest.low);
    sf_put_u64(out, digest.high);
}

void sf_put_text(struct sf_encoder *out, const char *text)
{
    sf_put_bytes(out, text, strlen(text) + 1);
}

void sf_get_bytes(struct sf_decoder *in, void *data, size_t size)
{
    in->failed |= size > in->left;
    if (in->failed)
        return;
    memcpy(data, in->at, size);
    in->at += size;
    in->left -= size;
}

uint32_t sf_get_u32(struct sf_decoder *in)
{
    uint32_t value = 0;
    sf_get_bytes(in, &value, sizeof value);
    return le32toh(value);
}

uint64_t sf_get_u64(struct sf_decoder *in)
{
    uint64_t value = 0;
    sf_get_bytes(in, &value, sizeof value);
    return le64toh(value);
}

struct sf_digest sf_get_digest(struct sf_decoder *in)
{
    struct sf_digest digest;
    digest.low = sf_get_u64(in);
    digest.high = sf_get_u64(in);
    return digest;
}

const char *sf_get_text(struct sf_decoder *in, size_t max_length)
{
    const uint8_t *end = in->failed ? NULL : memchr(in->at, 0, sf_min(in->left, max_length + 1));
    if (!end) {
        in->failed = true;
        return "";
    }
    const char *text = (const char *)in->at;
    in->left -= (size_t)(end + 1 - in->at);
    in->at = end + 1;
    return text;
}

size_t sf_get_count(struct sf_decoder *in, size_t min_item_bytes, size_t max)
{
    uint64_t count = sf_get_u64(in);
    in->failed |= count > max || count > in->left / min_item_bytes;
    return in->failed ? 0 : count;
}

bool sf_all_zero(const uint8_t *data, size_t size)
{
    return size == 0 || (data[0] == 0 && memcmp(data, data + 1, size - 1) == 0);
}
