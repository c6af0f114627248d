/*
 * Lossless compression of one chunk, made for floats: exponents repeat, and the rest is noise.
 *
 *   digest      of all that follows
 *   u32 size    of the chunk: at most 1 MiB
 *   u16 width   of an item: 1, 2, 4 or 8. There are count = size / width items
 *   u16 plain   1 if the items are not rotated, else 0
 *   planes      `width` times: u32 method, u32 length, and `length` bytes
 *   tail        the chunk's last size % width bytes
 *
 * Plane n holds byte n of every item. Unless plain or width is 1, an item's last two bytes, as a
 * u16, are first rotated left by one bit, which puts the exponent in the last plane. All is
 * little-endian.
 *
 *   method 0    the plane as it is
 *          1    one byte, which fills the plane
 *          2    a zstd frame of the plane
 *          3    u32 base (under 256), u32 strays, that many bytes, and a zstd frame of
 *               (count + 1) / 2 bytes. These hold a nibble for each byte of the plane, the low one
 *               first: 15 stands for the next stray, and any other for (base + nibble) % 256
 */
#pragma once

#include "base/error.h"

/* A hint: any bytes come back exactly under any of them. */
enum sf_packing { SF_PACK_BYTES, SF_PACK_F16, SF_PACK_BF16, SF_PACK_F32, SF_PACK_F64 };

enum sf_packing sf_packing_for(const char *dtype);

/* One thread's scratch memory and zstd contexts: under 3 MiB. */
struct sf_codec;

sf_status sf_codec_open(struct sf_codec **codec);
void sf_codec_close(struct sf_codec *codec); /* NULL is fine */

/*
 * Returns the packed size, or 0 if that would not be under size - size / 32, or the chunk is over
 * 1 MiB. `out` has room for `size` bytes, and does not overlap `data`.
 */
size_t sf_codec_pack(struct sf_codec *codec, enum sf_packing packing, const uint8_t *data,
                     size_t size, uint8_t *out);

/* Whether packed bytes are as they were written, without unpacking or allocating. */
bool sf_codec_intact(const uint8_t *packed, size_t packed_bytes);

/* The size that intact packed bytes claim to unpack to. */
size_t sf_codec_size(const uint8_t *packed, size_t packed_bytes);

/*
 * False unless it gives exactly `size` bytes. The input is untrusted even when intact, and nothing
 * past out + size is written. It does not check the digest again. `out` does not overlap `packed`.
 */
bool sf_codec_unpack(struct sf_codec *codec, const uint8_t *packed, size_t packed_bytes,
                     uint8_t *out, size_t size);
