/* Packs and unpacks a chunk, as codec.h draws it. */
#include "base/codec.h"

#include "base/bytes.h"
#include "base/planes.h"
#include "base/util.h"

#include <endian.h>

/* For the name of one parameter. Every function used is in zstd's stable interface. */
#define ZSTD_STATIC_LINKING_ONLY
#include <zstd.h>

enum {
    MAX_CHUNK_BYTES = 1 << 20,
    DIGEST_BYTES = 16,
    FIELDS_BYTES = 8, /* what starts a chunk (after the digest), a plane, or nibbles */
    SAMPLE_RUNS = 64,
    RUN_ITEMS = 16,
    SAMPLE_ITEMS = SAMPLE_RUNS * RUN_ITEMS,
};

/* These numbers are stored. */
enum method { RAW = 0, FILL = 1, FRAME = 2, NIBBLES = 3 };

/* What a sample of a plane suggests. */
struct guess {
    enum { NOISE, SKEWED, NARROW, RUNS } texture;
    uint8_t base; /* of the window that holds nearly all of a NARROW plane */
};

struct plan {
    bool rotated;
    struct guess guesses[SF_MAX_PLANES];
};

struct sf_codec {
    const struct sf_planes_ops *ops;
    ZSTD_CCtx *huffman, *matcher;
    ZSTD_DCtx *decoder;
    uint8_t planes[MAX_CHUNK_BYTES];
    uint8_t nibbles[MAX_CHUNK_BYTES / 2];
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
           set(codec->matcher, ZSTD_c_minMatch, 7) &&
           set(codec->matcher, ZSTD_c_hashLog, ZSTD_HASHLOG_MIN) &&
           set(codec->huffman, ZSTD_c_compressionLevel, ZSTD_minCLevel()) &&
           set(codec->huffman, ZSTD_c_hashLog, ZSTD_HASHLOG_MIN) &&
           set(codec->huffman, ZSTD_c_literalCompressionMode, 1);
}

sf_status sf_codec_open(struct sf_codec **codec)
{
    struct sf_codec *made = sf_allocate(1, sizeof *made);
    SF_CHECK_MEMORY(made);
    made->ops = sf_planes_fastest();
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

/* Returns how many of the bytes seen lie in the best window. */
static size_t find_window(const uint16_t seen[256], uint8_t *base)
{
    size_t inside = 0, best = 0, best_top = 0;
    for (size_t top = 0; top < 256; top++) {
        inside += seen[top];
        inside -= top < SF_WINDOW ? 0 : seen[top - SF_WINDOW];
        /* Exponents thin out slowly downwards and fast upwards: one spare value above is enough. */
        if (inside > best || (inside == best && top > 0 && seen[top - 1] && top == best_top + 1)) {
            best = inside;
            best_top = top;
        }
    }
    *base = (uint8_t)(best_top + 1 - SF_WINDOW);
    return best;
}

static struct guess guess_from(const uint8_t *sample, size_t runs)
{
    uint16_t seen[256] = {0};
    size_t count = runs * RUN_ITEMS, equal_pairs = 0, flat_runs = 0;
    for (size_t i = 0; i < count; i++)
        equal_pairs += seen[sample[i]]++;
    for (size_t run = 0; run < runs; run++)
        flat_runs += all_same(sample + run * RUN_ITEMS, RUN_ITEMS);
    if (flat_runs > runs / 32)
        return (struct guess){RUNS, 0};
    /* In noise, one pair in 256 is equal. Up to one in 170, next to nothing can be saved. */
    if (equal_pairs <= count * count / 2 / 170)
        return (struct guess){NOISE, 0};
    uint8_t base;
    size_t strays = count - find_window(seen, &base);
    return (struct guess){runs == SAMPLE_RUNS && strays <= count / 64 ? NARROW : SKEWED, base};
}

static bool signs_differ(const uint8_t *items, size_t width, size_t count)
{
    size_t negative = 0;
    for (size_t i = 1; i <= count; i++)
        negative += items[i * width - 1] >> 7;
    return negative > 0 && negative < count;
}

/* Looks at short runs of items from all over the chunk. False if there is nothing but noise. */
static bool make_plan(const struct sf_codec *codec, const uint8_t *data, size_t width, size_t count,
                      struct plan *plan)
{
    uint8_t items[SAMPLE_ITEMS * SF_MAX_PLANES], samples[SF_MAX_PLANES][SAMPLE_ITEMS];
    uint8_t *planes[SF_MAX_PLANES];
    size_t runs = sf_min(SAMPLE_RUNS, count / RUN_ITEMS), run_bytes = RUN_ITEMS * width;
    if (runs == 0)
        return false;
    for (size_t run = 0; run < runs; run++)
        memcpy(items + run * run_bytes, data + run * count / runs * width, run_bytes);
    for (size_t n = 0; n < SF_MAX_PLANES; n++)
        planes[n] = samples[n];
    /* Rotating a constant sign, as Adam's second moments have, would leave two planes to code. */
    plan->rotated = width > 1 && signs_differ(items, width, runs * RUN_ITEMS);
    codec->ops->split(items, width, runs * RUN_ITEMS, plan->rotated, planes);
    bool hopeful = false;
    for (size_t n = 0; n < width; n++) {
        plan->guesses[n] = guess_from(samples[n], runs);
        hopeful |= plan->guesses[n].texture != NOISE;
    }
    return hopeful;
}

static void put_fields(uint8_t *at, size_t first, size_t second)
{
    uint32_t fields[] = {htole32((uint32_t)first), htole32((uint32_t)second)};
    memcpy(at, fields, sizeof fields);
}

/* This and the next two return the length, or 0 if it would be more than `room`. */
static size_t put_frame(ZSTD_CCtx *context, const uint8_t *data, size_t size, uint8_t *out,
                        size_t room)
{
    size_t length = ZSTD_compress2(context, out, room, data, size);
    return ZSTD_isError(length) ? 0 : length;
}

/* Huffman coding takes its time by the symbol, so two exponents to a byte go twice as fast. */
static size_t put_nibbles(struct sf_codec *codec, const uint8_t *plane, size_t count, uint8_t base,
                          uint8_t *out, size_t room)
{
    /* With more strays than this the sample misled, and a plain frame is smaller. */
    size_t used = FIELDS_BYTES, limit = sf_min(room, count / 16);
    for (size_t i = 0; (i += codec->ops->skip_window(plane + i, count - i, base)) < count; i++) {
        if (used >= limit)
            return 0;
        out[used++] = plane[i];
    }
    if (used >= room)
        return 0;
    put_fields(out, base, used - FIELDS_BYTES);
    codec->ops->to_nibbles(plane, count, base, codec->nibbles);
    size_t length =
        put_frame(codec->huffman, codec->nibbles, (count + 1) / 2, out + used, room - used);
    return length ? used + length : 0;
}

static size_t put_plane(struct sf_codec *codec, const uint8_t *plane, size_t count,
                        struct guess guess, uint8_t *out, size_t room)
{
    if (room <= FIELDS_BYTES)
        return 0;
    uint8_t *body = out + FIELDS_BYTES;
    room -= FIELDS_BYTES;
    enum method method = RAW;
    size_t length = 0;
    if (guess.texture == RUNS && all_same(plane, count)) {
        method = FILL;
        length = 1;
        *body = *plane;
    } else if (guess.texture == NARROW) {
        method = NIBBLES;
        length = put_nibbles(codec, plane, count, guess.base, body, room);
    }
    if (length == 0 && guess.texture != NOISE) {
        method = FRAME;
        length = put_frame(guess.texture == RUNS ? codec->matcher : codec->huffman, plane, count,
                           body, room);
    }
    if (length == 0 || length >= count) {
        if (count > room)
            return 0;
        method = RAW;
        length = count;
        if (plane != body)
            memcpy(body, plane, count);
    }
    put_fields(out, method, length);
    return FIELDS_BYTES + length;
}

size_t sf_codec_pack(struct sf_codec *codec, enum sf_packing packing, const uint8_t *data,
                     size_t size, uint8_t *out)
{
    size_t width = width_of(packing), count = size / width, tail = size % width;
    size_t used = DIGEST_BYTES + FIELDS_BYTES;
    struct plan plan;
    if (size > MAX_CHUNK_BYTES || size <= used + tail ||
        !make_plan(codec, data, width, count, &plan))
        return 0;

    /* The planes of noise that come first go straight to their places, which saves a copy. */
    uint8_t *planes[SF_MAX_PLANES] = {0};
    bool placed = true;
    for (size_t n = 0; n < width; n++) {
        size_t end = used + (n + 1) * (FIELDS_BYTES + count);
        placed = placed && plan.guesses[n].texture == NOISE && end <= size;
        planes[n] = placed ? out + end - count : codec->planes + n * count;
    }
    codec->ops->split(data, width, count, plan.rotated, planes);

    put_fields(out + DIGEST_BYTES, size, width | (size_t)!plan.rotated << 16);
    for (size_t n = 0; n < width; n++) {
        size_t length =
            put_plane(codec, planes[n], count, plan.guesses[n], out + used, size - tail - used);
        if (length == 0)
            return 0;
        used += length;
    }
    memcpy(out + used, data + size - tail, tail);
    used += tail;
    if (used >= size - size / 32)
        return 0;
    struct sf_digest digest = sf_digest_of(out + DIGEST_BYTES, used - DIGEST_BYTES);
    uint64_t halves[] = {htole64(digest.low), htole64(digest.high)};
    memcpy(out, halves, sizeof halves);
    return used;
}

bool sf_codec_intact(const uint8_t *packed, size_t packed_bytes)
{
    struct sf_decoder in = {packed, packed_bytes, false};
    struct sf_digest digest = sf_get_digest(&in);
    return !in.failed && sf_digest_equal(digest, sf_digest_of(in.at, in.left));
}

/* A u32 length, and that many bytes. */
static struct sf_decoder get_part(struct sf_decoder *in)
{
    size_t length = sf_get_u32(in);
    in->failed |= length > in->left;
    struct sf_decoder part = {in->at, in->failed ? 0 : length, in->failed};
    in->at += part.left;
    in->left -= part.left;
    return part;
}

static bool get_frame(struct sf_codec *codec, struct sf_decoder in, uint8_t *data, size_t size)
{
    return ZSTD_decompressDCtx(codec->decoder, data, size, in.at, in.left) == size;
}

static bool get_nibbles(struct sf_codec *codec, struct sf_decoder in, uint8_t *plane, size_t count)
{
    uint32_t base = sf_get_u32(&in);
    struct sf_decoder strays = get_part(&in);
    if (in.failed || base > UINT8_MAX || !get_frame(codec, in, codec->nibbles, (count + 1) / 2))
        return false;
    codec->ops->from_nibbles(codec->nibbles, count, (uint8_t)base, plane);
    uint8_t mark = (uint8_t)(base + SF_WINDOW), *end = plane + count;
    size_t taken = 0;
    for (uint8_t *at = plane; (at = memchr(at, mark, (size_t)(end - at))); at++) {
        if (taken == strays.left)
            return false;
        *at = strays.at[taken++];
    }
    return taken == strays.left;
}

/* Returns where the plane is, in the input or in `scratch`; or NULL. */
static const uint8_t *get_plane(struct sf_codec *codec, struct sf_decoder *in, uint8_t *scratch,
                                size_t count)
{
    uint32_t method = sf_get_u32(in);
    struct sf_decoder body = get_part(in);
    if (body.failed)
        return NULL;
    switch (method) {
    case RAW:
        return body.left == count ? body.at : NULL;
    case FILL:
        return body.left == 1 ? memset(scratch, *body.at, count) : NULL;
    case FRAME:
        return get_frame(codec, body, scratch, count) ? scratch : NULL;
    case NIBBLES:
        return get_nibbles(codec, body, scratch, count) ? scratch : NULL;
    default:
        return NULL;
    }
}

bool sf_codec_unpack(struct sf_codec *codec, const uint8_t *packed, size_t packed_bytes,
                     uint8_t *out, size_t size)
{
    struct sf_decoder in = {packed, packed_bytes, false};
    sf_get_digest(&in);
    size_t stated_size = sf_get_u32(&in), form = sf_get_u32(&in);
    size_t width = form & 0xffff, plain = form >> 16;
    if (stated_size != size || plain > 1 || size > MAX_CHUNK_BYTES ||
        (width != 1 && width != 2 && width != 4 && width != 8))
        return false;
    size_t count = size / width, tail = size % width;
    const uint8_t *planes[SF_MAX_PLANES] = {0};
    for (size_t n = 0; n < width; n++) {
        planes[n] = get_plane(codec, &in, codec->planes + n * count, count);
        if (!planes[n])
            return false;
    }
    if (in.left != tail)
        return false;
    codec->ops->join(planes, width, count, !plain, out);
    memcpy(out + size - tail, in.at, tail);
    return true;
}

size_t sf_codec_size(const uint8_t *packed, size_t packed_bytes)
{
    struct sf_decoder in = {.at = packed, .left = packed_bytes};
    (void)sf_get_digest(&in);
    return sf_get_u32(&in);
}
