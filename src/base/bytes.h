/* Little-endian encoding. A failure sticks, so a caller checks once, at the end. */
#pragma once

#include "base/digest.h"
#include "base/error.h"

struct sf_encoder {
    uint8_t *data; /* malloc'd; the caller frees it */
    size_t size, capacity;
    bool failed;
};

void sf_put_bytes(struct sf_encoder *out, const void *data, size_t size);
void sf_put_u32(struct sf_encoder *out, uint32_t value);
void sf_put_u64(struct sf_encoder *out, uint64_t value);
void sf_put_digest(struct sf_encoder *out, struct sf_digest digest);
void sf_put_text(struct sf_encoder *out, const char *text);

/* Appends as printf() does. A zero byte follows, which `size` does not count. */
void sf_put_format(struct sf_encoder *out, const char *format, ...) SF_PRINTF(2);

struct sf_decoder {
    const uint8_t *at;
    size_t left;
    bool failed;
};

void sf_get_bytes(struct sf_decoder *in, void *data, size_t size);
uint32_t sf_get_u32(struct sf_decoder *in);
uint64_t sf_get_u64(struct sf_decoder *in);
struct sf_digest sf_get_digest(struct sf_decoder *in);

/* Points into the input; "" on failure. */
const char *sf_get_text(struct sf_decoder *in, size_t max_length);

/* A count of items; fails past `max`, or if the rest of the input is too short to hold them. */
size_t sf_get_count(struct sf_decoder *in, size_t min_item_bytes, size_t max);

bool sf_all_zero(const uint8_t *data, size_t size);
