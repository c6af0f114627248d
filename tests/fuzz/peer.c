#include "fuzz/peer.h"

#include "net/owner.h"
#include "net/tls.h"
#include "support/wrap.h"

#include <stdarg.h>

struct peer peer;
static struct sf_encoder *recording;

WRAP(sf_status, sf_host_resolve, const struct sf_host *host, union sf_address *all, size_t *count)
{
    *count = sf_address_parse("127.0.0.1", host->port, all);
    return SF_OK;
}

sf_status sf_channel_failure(const struct sf_channel *channel)
{
    (void)channel;
    return sf_fail(SF_UNREACHABLE, "the connection was closed");
}

sf_status sf_channel_connect(struct sf_channel *channel, const union sf_address *address,
                             double silence_seconds)
{
    (void)address;
    *channel = (struct sf_channel){.open = peer.in.left > 0, .silence_seconds = silence_seconds};
    return channel->open ? SF_OK : sf_channel_failure(channel);
}

static bool is_frame(struct sf_decoder in)
{
    uint32_t first = sf_get_u32(&in), size = sf_get_u32(&in), type = first >> 16;
    if ((first & UINT16_MAX) != ('S' | 'F' << 8) || size != in.left || size > SF_MAX_BODY_BYTES ||
        type >= SF_COUNT(peer.frames_sent))
        return false;
    peer.frames_sent[type]++;
    if (type == SF_FRAME_ERROR)
        REQUIRE(sf_get_u32(&in) != SF_OK && *sf_get_text(&in, SF_MESSAGE_BYTES) && in.left == 0);
    return true;
}

sf_status sf_channel_send(struct sf_channel *channel, const void *data, size_t size)
{
    if (recording)
        sf_put_bytes(recording, data, size);
    else
        REQUIRE(channel->open &&
                (is_frame((struct sf_decoder){.at = data, .left = size}) || size % SF_KIB == 0));
    return SF_OK;
}

sf_status sf_channel_receive(struct sf_channel *channel, void *data, size_t size)
{
    static uint32_t type;
    static bool body_is_next;
    REQUIRE(channel->open && size <= SF_SLOT_BYTES);
    if (!body_is_next && size != FRAME_HEADER_BYTES) {
        memset(data, PAYLOAD_BYTE, size);
        return SF_OK;
    }
    size_t got = sf_min(size, peer.in.left);
    sf_get_bytes(&peer.in, data, got);
    struct sf_decoder header = {.at = data, .left = got};
    if (body_is_next) {
        body_is_next = false;
        peer.on_frame(type, data, got);
    } else {
        uint32_t first = sf_get_u32(&header), body_bytes = sf_get_u32(&header);
        type = first >> 16;
        if (!header.failed && (first & UINT16_MAX) == ('S' | 'F' << 8) &&
            body_bytes <= SF_MAX_BODY_BYTES)
            body_is_next = true;
    }
    return got == size ? SF_OK : sf_channel_failure(channel);
}

size_t sf_channel_receive_raw(struct sf_channel *channel, void *data, size_t size, int flags)
{
    REQUIRE(channel->open && size == 1 && flags == MSG_PEEK);
    struct sf_decoder ahead = peer.in;
    *(uint8_t *)data = next_byte(&ahead);
    return !ahead.failed;
}

bool sf_channel_stirs(struct sf_channel *channel, double seconds)
{
    (void)seconds;
    return peer.stirs && peer.stirs(channel);
}

void sf_channel_break(struct sf_channel *channel)
{
    (void)channel;
    peer.in.left = 0;
}

void sf_channel_close(struct sf_channel *channel)
{
    channel->open = false;
}

sf_status sf_tls_start(void)
{
    return SF_OK;
}

sf_status sf_tls_connect(struct sf_channel *channel, const struct sf_key *key)
{
    (void)channel, (void)key;
    return SF_OK;
}

sf_status sf_check_same_user(struct sf_channel *channel, const char *peer_name)
{
    (void)channel, (void)peer_name;
    return SF_OK;
}

void seal_digests(uint8_t *at, size_t room, uint32_t size)
{
    static uint8_t payload[SF_SLOT_BYTES];
    if (room == 0 || *at != 0 || size > sizeof payload)
        return;
    struct sf_transfer transfer = {.size = size};
    struct sf_encoder out = {0};
    sf_transfer_digest(&transfer, memset(payload, PAYLOAD_BYTE, size));
    sf_put_digests(&out, &transfer);
    if (out.data)
        memcpy(at, out.data, sf_min(room, out.size));
    free(out.data);
}

void put_fields(struct sf_encoder *seed, enum sf_frame_type type, const char *fields, ...)
{
    struct sf_encoder frame = sf_frame_begin(type);
    va_list values;
    va_start(values, fields);
    for (; *fields; fields++) {
        struct sf_token token;
        if (*fields == 't')
            sf_put_text(&frame, va_arg(values, const char *));
        else if (*fields == 'k')
            sf_put_token(&frame,
                         *(struct sf_token *)memset(&token, va_arg(values, int), sizeof token));
        else if (*fields == '4')
            sf_put_u32(&frame, (uint32_t)va_arg(values, int));
        else
            sf_put_u64(&frame, (uint64_t)va_arg(values, int));
    }
    va_end(values);
    recording = seed;
    OK(sf_frame_send(NULL, &frame));
    recording = NULL;
}
