/* One reading thread's room for the chunks that it unpacks. */
#pragma once

#include "base/codec.h"
#include "volume/index.h"

/* Start with {.pin_for = ...}. It takes memory only once it is used. */
struct sf_unpacker {
    struct sf_device *pin_for;
    struct sf_codec *codec;
    struct sf_region room;
    size_t used;
};

/* Whether the next chunk will overwrite earlier ones. */
bool sf_unpacker_is_full(const struct sf_unpacker *unpacker);

/* Takes a chunk that has passed sf_chunk_check(), and gives `size` bytes that match its digest. */
sf_status sf_unpack(struct sf_unpacker *unpacker, const struct sf_segment *segment,
                    const struct sf_chunk *chunk, size_t size, const uint8_t **data);

void sf_unpacker_close(struct sf_unpacker *unpacker);
