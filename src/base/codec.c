#include "base/codec.h"

#include "base/bytes.h"
#include "base/planes.h"
#include "base/util.h"

#include <endian.h>
#include <string.h>

/* For the name of one parameter. Every function used is in zstd's stable interface. */
#define ZSTD_STATIC_LINKING_ONLY
#include <zstd.h>

enum {
    MAX_CHUNK_BYTES = 1 << 20,
    DIGEST_BYTES = 16,
    SAMPLE_RUNS = 64,
    RUN_ITEMS = 16,
    SAMPLE_ITEMS = SAMPLE_RUNS * RUN_ITEMS,
};

/* What a plane seems to hold. */
enum texture { NOISE, SKEWED, RUNS };

struct sf_codec {
    ZSTD_CCtx *huffman, *matcher;
    ZSTD_DCtx *decoder;
    uint8_t planes[MAX_CHUNK_BYTES];
};

enum sf_packing sf_packing_for(const char *dtype)
{
    static const struct {
        const char *dtype;
        enum sf_packing packing;
    } formats[] = {
        {"float32", SF_PACK_F32},    {"bfloat16", SF_PACK_BF16}, {"float16", SF_PACK_F16},
        {"float64", SF_PACK_F64},    {"complex32", SF_PACK_F16}, {"complex64", SF_PACK_F32},
        {"complex128", SF_PACK_F64},
    };
    for (size_t i = 0; i < SF_COUNT(formats); i++)
        if (strcmp(dtype, formats[i].dtype) == 0)
            return formats[i].packing;
    return SF_PACK_BYTES;
}

static size_t width_of(enum sf_packing packing)
{
    static const uint8_t widths[] = {[SF_PACK_BYTES] = 1,
                                     [SF_PACK_F16] = 2,
                                     [SF_PACK_BF16] = 2,
                                     [SF_PACK_F32] = 4,
                                     [SF_PACK_F64] = 8};
    return widths[packing];
}

static bool set(ZSTD_CCtx *context, ZSTD_cParameter parameter, int value)
{
    return !ZSTD_isError(ZSTD_CCtx_setParameter(context, parameter, value));
}

/* The lowest level all but skips the search for matches, and would skip Huffman coding too. */
static bool configure(struct sf_codec *codec)
{
    return set(codec->matcher, ZSTD_c_compressionLevel, 1) &&
           set(codec->huffman, ZSTD_c_compressionLevel, ZSTD_minCLevel()) &&
           set(codec->huffman, ZSTD_c_hashLog, ZSTD_HASHLOG_MIN) &&
           set(codec->huffman, ZSTD_c_literalCompressionMode, 1);
}

sf_status sf_codec_open(struct sf_codec **codec)
{
    struct sf_codec *made = sf_allocate(1, sizeof *made);
    if (!made)
        return sf_fail_memory();
    made->huffman = ZSTD_createCCtx();
    made->matcher = ZSTD_createCCtx();
    made->decoder = ZSTD_createDCtx();
    sf_status status = SF_OK;
    if (!made->huffman || !made->matcher || !made->decoder)
        status = sf_fail_memory();
    else if (!configure(made))
        status = sf_fail(SF_UNSUPPORTED,
                         "libzstd %s refuses the settings for compression. Install version 1.4 "
                         "or 1.5",
                         ZSTD_versionString());
    if (status == SF_OK)
        *codec = made;
    else
        sf_codec_close(made);
    return status;
}

void sf_codec_close(struct sf_codec *codec)
{
    if (!codec)
        return;
    ZSTD_freeCCtx(codec->huffman);
    ZSTD_freeCCtx(codec->matcher);
    ZSTD_freeDCtx(codec->decoder);
    free(codec);
}

static bool all_same(const uint8_t *data, size_t size)
{
    return memcmp(data, data + 1, size - 1) == 0;
}

static enum texture texture_of(const uint8_t *plane, size_t count)
{
    if (count < SAMPLE_ITEMS)
        return SKEWED;
    uint16_t seen[256] = {0};
    size_t equal_pairs = 0, flat_runs = 0;
    for (size_t run = 0; run < SAMPLE_RUNS; run++) {
        const uint8_t *at = plane + run * (count - RUN_ITEMS) / (SAMPLE_RUNS - 1);
        flat_runs += all_same(at, RUN_ITEMS);
        for (size_t i = 0; i < RUN_ITEMS; i++)
            equal_pairs += seen[at[i]]++;
    }
    if (flat_runs >= SAMPLE_RUNS / 16)
        return RUNS;
    /* In noise one pair in 256 is equal. */
    return equal_pairs > SAMPLE_ITEMS * SAMPLE_ITEMS / 2 / 170 ? SKEWED : NOISE;
}

/* Returns the stored length, or 0 if that is more than `room`. */
static size_t store_plane(struct sf_codec *codec, const uint8_t *plane, size_t count, uint8_t *out,
                          size_t room)
{
    size_t length = all_same(plane, count) ? 1 : count;
    enum texture texture = length == 1 ? NOISE : texture_of(plane, count);
    if (texture != NOISE) {
        size_t framed = ZSTD_compress2(texture == RUNS ? codec->matcher : codec->huffman, out, room,
                                       plane, count);
        if (!ZSTD_isError(framed) && framed < count)
            return framed;
    }
    if (length > room)
        return 0;
    memcpy(out, plane, length);
    return length;
}

static void put_u32(uint8_t *at, size_t value)
{
    uint32_t little = htole32((uint32_t)value);
    memcpy(at, &little, sizeof little);
}

size_t sf_codec_pack(struct sf_codec *codec, enum sf_packing packing, const uint8_t *data,
                     size_t size, uint8_t *out)
{
    size_t width = width_of(packing), count = size / width, tail = size % width;
    size_t used = DIGEST_BYTES + 8 + 4 * width;
    if (size > MAX_CHUNK_BYTES || size <= used + tail)
        return 0;
    uint8_t *planes[SF_MAX_PLANES] = {0};
    for (size_t n = 0; n < width; n++)
        planes[n] = codec->planes + n * count;
    sf_planes_split(data, width, count, planes);

    put_u32(out + DIGEST_BYTES, size);
    put_u32(out + DIGEST_BYTES + 4, width);
    for (size_t n = 0; n < width; n++) {
        size_t length = store_plane(codec, planes[n], count, out + used, size - tail - used);
        if (length == 0)
            return 0;
        put_u32(out + DIGEST_BYTES + 8 + 4 * n, length);
        used += length;
    }
    memcpy(out + used, data + size - tail, tail);
    used += tail;
    if (used >= size - size / 32)
        return 0;
    struct sf_digest digest = sf_digest_of(out + DIGEST_BYTES, used - DIGEST_BYTES);
    memcpy(out, (uint64_t[]){htole64(digest.low), htole64(digest.high)}, DIGEST_BYTES);
    return used;
}

bool sf_codec_intact(const uint8_t *packed, size_t packed_bytes)
{
    struct sf_decoder in = {packed, packed_bytes, false};
    struct sf_digest digest = sf_get_digest(&in);
    return !in.failed && sf_digest_equal(digest, sf_digest_of(in.at, in.left));
}

/* Returns where the plane is, which is `stored` or `scratch`; or NULL. */
static const uint8_t *load_plane(struct sf_codec *codec, const uint8_t *stored, size_t length,
                                 uint8_t *scratch, size_t count)
{
    if (length == count)
        return stored;
    if (length == 1)
        return memset(scratch, *stored, count);
    return ZSTD_decompressDCtx(codec->decoder, scratch, count, stored, length) == count ? scratch
                                                                                        : NULL;
}

bool sf_codec_unpack(struct sf_codec *codec, const uint8_t *packed, size_t packed_bytes,
                     uint8_t *out, size_t size)
{
    struct sf_decoder in = {packed, packed_bytes, false};
    sf_get_digest(&in);
    size_t stated_size = sf_get_u32(&in), width = sf_get_u32(&in);
    if (stated_size != size || size > MAX_CHUNK_BYTES ||
        (width != 1 && width != 2 && width != 4 && width != 8))
        return false;
    size_t count = size / width, tail = size % width, lengths[SF_MAX_PLANES];
    uint64_t total = tail;
    for (size_t n = 0; n < width; n++)
        total += lengths[n] = sf_get_u32(&in);
    if (in.failed || total != in.left)
        return false;

    const uint8_t *planes[SF_MAX_PLANES], *at = in.at;
    for (size_t n = 0; n < width; at += lengths[n++]) {
        planes[n] = load_plane(codec, at, lengths[n], codec->planes + n * count, count);
        if (!planes[n])
            return false;
    }
    sf_planes_join(planes, width, count, out);
    memcpy(out + size - tail, at, tail);
    return true;
}
