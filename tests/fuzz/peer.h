/*
 * Stands in for net/channel.c and net/tls.c, which the targets are built without: every channel
 * reads the input, and nothing can reach a socket. The input holds frames. A transfer's payload is
 * all PAYLOAD_BYTE, and takes up none of it.
 */
#pragma once

#include "fuzz/fuzz.h"
#include "net/wire.h"

enum { PAYLOAD_BYTE = 0x5a, FRAME_HEADER_BYTES = 8 };

extern struct peer {
    struct sf_decoder in;
    size_t frames_sent[SF_FRAME_FACTS + 1]; /* by type; each has been checked */
    /* Sees each frame before the parser does, and may seal it. */
    void (*on_frame)(uint32_t type, uint8_t *body, size_t size);
    /* What sf_channel_stirs() does. */
    bool (*stirs)(struct sf_channel *channel);
} peer;

/* Gives a transfer of `size` bytes its right digests, if the room for them starts with a zero. */
void seal_digests(uint8_t *at, size_t room, uint32_t size);

/* Appends a frame. In `fields`, t takes text; and 4, 8 and k an int, for a u32, a u64 or a token.
 */
void put_fields(struct sf_encoder *seed, enum sf_frame_type type, const char *fields, ...);
