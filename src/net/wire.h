/*
 * The frames that a client and a server exchange. docs/reference/protocol.md gives each one's
 * fields.
 *
 *   | "SF" | u16 type | u32 size | body, at most 8 KiB |
 */
#pragma once

#include "base/bytes.h"
#include "net/channel.h"
#include "net/run_name.h"

#define SF_SPAN_BYTES SF_MIB /* of payload, that one digest covers */
#define SF_SLOT_BYTES (SF_MAX_SPANS * SF_SPAN_BYTES)
enum {
    SF_PROTOCOL_VERSION = 1,
    SF_MAX_BODY_BYTES = 8192,
    SF_MAX_SPANS = 8,         /* in one transfer */
    SF_MAX_BATCH_NAMES = 128, /* in one request */
    SF_TOKEN_BYTES = 16,
    SF_MAX_STREAMS = 32,
    SF_MAX_NICS = 16,
    SF_NO_TRAFFIC_CLASS = 256,
    SF_SILENCES_FOR_WORK = 60, /* that a client gives a server which says it is at work */
};

/* These numbers never change. */
enum sf_frame_type {
    SF_FRAME_OK = 1,
    SF_FRAME_ERROR = 2,
    SF_FRAME_WAIT = 3,
    SF_FRAME_MORE = 4,
    SF_FRAME_HELLO = 16,
    SF_FRAME_TOKEN = 17,
    SF_FRAME_CREATE = 18,
    SF_FRAME_OPEN = 19,
    SF_FRAME_RESUME = 20,
    SF_FRAME_CHECK = 21,
    SF_FRAME_SEAL = 22,
    SF_FRAME_CLOSE = 23,
    SF_FRAME_LIST = 24,
    SF_FRAME_REMOVE = 25,
    SF_FRAME_AUDIT = 26,
    SF_FRAME_REPLACE = 27,
    SF_FRAME_SHORTEN = 28,
    SF_FRAME_WRITERS = 29,
    SF_FRAME_ROOM = 30,
    SF_FRAME_STAMP = 31,
    SF_FRAME_JOIN = 32,
    SF_FRAME_ATTACH = 33,
    SF_FRAME_WRITE = 34,
    SF_FRAME_READ = 35,
    SF_FRAME_ATTACH_ENCRYPTED = 36,
    SF_FRAME_RUNS = 37,
    SF_FRAME_REMOVE_MANY = 38,
    SF_FRAME_LOOK_UP = 39,
    SF_FRAME_FACTS = 48,    /* between supervisors */
    SF_FRAME_FRAGMENT = 64, /* these two are between ranks */
    SF_FRAME_LOSS = 65,
};

struct sf_token {
    uint8_t bytes[SF_TOKEN_BYTES];
};

struct sf_frame {
    bool begun; /* after a failure: whether any of it came */
    uint32_t type;
    struct sf_decoder in;
    uint8_t body[SF_MAX_BODY_BYTES];
};

/* A range of a segment that fits a slot, and the digest of each span of it. */
struct sf_transfer {
    uint64_t offset;
    uint32_t size;
    bool verified; /* as in struct sf_io */
    struct sf_digest digests[SF_MAX_SPANS];
};

void sf_transfer_digest(struct sf_transfer *transfer, const uint8_t *data);
bool sf_transfer_matches(const struct sf_transfer *transfer, const uint8_t *data);
void sf_put_digests(struct sf_encoder *out, const struct sf_transfer *transfer);
void sf_get_digests(struct sf_decoder *in, struct sf_transfer *transfer);

void sf_put_token(struct sf_encoder *out, struct sf_token token);
struct sf_token sf_get_token(struct sf_decoder *in);

/* The caller puts the fields in, and then sends the frame, which frees it. */
struct sf_encoder sf_frame_begin(enum sf_frame_type type);
sf_status sf_frame_send(struct sf_channel *channel, struct sf_encoder *out);
sf_status sf_frame_send_bare(struct sf_channel *channel, enum sf_frame_type type);

sf_status sf_frame_receive(struct sf_channel *channel, struct sf_frame *frame);

/* Call it after the fields are read. More may follow them, for later versions. */
sf_status sf_frame_check(const struct sf_frame *frame);

/* SF_OK for OK or MORE. It turns an ERROR into this thread's failure. */
sf_status sf_frame_outcome(struct sf_frame *reply);

/* Receives a reply, sitting through WAITs, and returns its outcome. */
sf_status sf_frame_await(struct sf_channel *channel, struct sf_frame *reply);
sf_status sf_frame_ask(struct sf_channel *channel, struct sf_encoder *out, struct sf_frame *reply);
