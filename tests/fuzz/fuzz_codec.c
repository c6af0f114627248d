/* u8 packing, and a chunk to pack; or any other first byte, and a packed chunk less its digest. */
#include "base/codec.h"
#include "fuzz/fuzz.h"

enum { PACKED = 0xff, SEED_ITEMS = 1030 };

static struct sf_codec *codec;

/* Appends the chunk packed, less its digest, if packing it pays. */
static void pack(enum sf_packing packing, struct sf_decoder chunk, struct sf_encoder *out)
{
    uint8_t *packed = sf_allocate(chunk.left, 1), *back = sf_allocate(chunk.left, 1);
    size_t size = sf_codec_pack(codec, packing, chunk.at, chunk.left, packed);
    if (size > 0) {
        REQUIRE(size < chunk.left - chunk.left / 32 && sf_codec_intact(packed, size));
        REQUIRE(sf_codec_size(packed, size) == chunk.left);
        REQUIRE(sf_codec_unpack(codec, packed, size, back, chunk.left));
        REQUIRE(memcmp(back, chunk.at, chunk.left) == 0);
    }
    if (size > 0 && out)
        sf_put_bytes(out, packed + sizeof(struct sf_digest), size - sizeof(struct sf_digest));
    free(packed);
    free(back);
}

static bool unpack(struct sf_decoder in)
{
    struct sf_encoder sealed = {0};
    sf_put_digest(&sealed, sf_digest_of(in.at, in.left));
    sf_put_bytes(&sealed, in.at, in.left);
    uint8_t *packed = copy_of(view_of(&sealed));
    REQUIRE(sf_codec_intact(packed, sealed.size));
    size_t size = sf_codec_size(packed, sealed.size), room = size <= SF_MIB ? size : 0;
    uint8_t *first = sf_allocate(room, 1), *second = memset(sf_allocate(room, 1), 0xff, room);
    bool taken = sf_codec_unpack(codec, packed, sealed.size, first, size);
    if (taken) {
        /* Every byte must come from the input, and none from the scratch memory or the output. */
        static uint8_t noise[1024];
        memset(noise, ~*first, sizeof noise);
        pack(SF_PACK_BYTES, (struct sf_decoder){.at = noise, .left = sizeof noise}, NULL);
        REQUIRE(sf_codec_unpack(codec, packed, sealed.size, second, size));
        REQUIRE(memcmp(first, second, size) == 0);
    }
    free(first);
    free(second);
    free(packed);
    free(sealed.data);
    return taken;
}

bool fuzz(struct sf_decoder in)
{
    uint8_t packing = next_byte(&in);
    if (packing > SF_PACK_F64)
        return unpack(in);
    pack(packing, in, NULL);
    return true;
}

/* Planes that are narrow with a few strays, constant, noise, or runs: one for each method. */
static void add_chunk(uint8_t packing, size_t width)
{
    struct sf_encoder seed = {0}, packed = {0};
    sf_put_bytes(&seed, &packing, 1);
    for (size_t i = 0; i < SEED_ITEMS; i++) {
        uint64_t noise = sf_digest_of(&i, sizeof i).low;
        uint8_t item[8] = {[3] = (uint8_t)(i / 200),
                           [4] = (uint8_t)(noise >> 8 & 63),
                           [5] = (uint8_t)(noise >> 16),
                           [6] = 7};
        item[7] = (uint8_t)((i % 500 == 0 ? 1 : 60 + noise % 4) | (width == 4 ? noise & 128 : 0));
        sf_put_bytes(&seed, item + sizeof item - width, width);
    }
    sf_put_bytes(&seed, "tail", width / 2);
    sf_put_bytes(&packed, (uint8_t[]){PACKED}, 1);
    pack(packing, (struct sf_decoder){.at = seed.data + 1, .left = seed.size - 1}, &packed);
    add_seed(&seed);
    add_seed(&packed);
}

void make_seeds(void)
{
    OK(sf_codec_open(&codec));
    add_chunk(SF_PACK_BYTES, 1);
    add_chunk(SF_PACK_BF16, 2);
    add_chunk(SF_PACK_F32, 4);
    add_chunk(SF_PACK_F64, 8);
}
