/* Unpacks compressed chunks, and checks the result. */
#include "store/unpacker.h"

#define ROOM_BYTES (4 * SF_CHUNK_BYTES)

bool sf_unpacker_is_full(const struct sf_unpacker *unpacker)
{
    return unpacker->used > ROOM_BYTES - SF_CHUNK_BYTES;
}

sf_status sf_unpack(struct sf_unpacker *unpacker, const struct sf_segment *segment,
                    const struct sf_chunk *chunk, size_t size, const uint8_t **data)
{
    if (chunk->codec == SF_CODEC_NONE)
        return SF_OK;
    if (!unpacker->codec)
        SF_TRY(sf_codec_open(&unpacker->codec));
    if (!unpacker->room.data)
        SF_TRY(sf_region_open_host(&unpacker->room, ROOM_BYTES, unpacker->pin_for));
    if (sf_unpacker_is_full(unpacker))
        unpacker->used = 0;
    uint8_t *out = unpacker->room.data + unpacker->used;
    if (size > SF_CHUNK_BYTES ||
        !sf_codec_unpack(unpacker->codec, *data, chunk->stored_bytes, out, size) ||
        !sf_digest_equal(chunk->digest, sf_digest_of(out, size)))
        return sf_fail(SF_DAMAGED,
                       "the chunk at byte %" PRIu64 " of %s does not unpack to what was saved",
                       chunk->offset, segment->name);
    unpacker->used += size;
    *data = out;
    return SF_OK;
}

void sf_unpacker_close(struct sf_unpacker *unpacker)
{
    sf_codec_close(unpacker->codec);
    sf_region_close(&unpacker->room);
}
