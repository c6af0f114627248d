/* Encodes, sends and receives frames. */
#include "net/wire.h"

#include "base/log.h"
#include "base/system.h"

#include <endian.h>

enum { MAGIC = 'S' | 'F' << 8, HEADER_BYTES = 8, SILENCES_TO_WARN = 4 };

static size_t span_count(const struct sf_transfer *transfer)
{
    return sf_min(sf_divide_up(transfer->size, SF_SPAN_BYTES), SF_MAX_SPANS);
}

void sf_transfer_digest(struct sf_transfer *transfer, const uint8_t *data)
{
    for (size_t i = 0, at = 0; i < span_count(transfer); i++, at += SF_SPAN_BYTES)
        transfer->digests[i] = sf_digest_of(data + at, sf_min(SF_SPAN_BYTES, transfer->size - at));
}

bool sf_transfer_matches(const struct sf_transfer *transfer, const uint8_t *data)
{
    struct sf_transfer found = *transfer;
    sf_transfer_digest(&found, data);
    return memcmp(found.digests, transfer->digests, span_count(transfer) * sizeof *found.digests) ==
           0;
}

void sf_put_digests(struct sf_encoder *out, const struct sf_transfer *transfer)
{
    for (size_t i = 0; i < span_count(transfer); i++)
        sf_put_digest(out, transfer->digests[i]);
}

void sf_get_digests(struct sf_decoder *in, struct sf_transfer *transfer)
{
    for (size_t i = 0; i < span_count(transfer); i++)
        transfer->digests[i] = sf_get_digest(in);
}

void sf_put_token(struct sf_encoder *out, struct sf_token token)
{
    sf_put_bytes(out, token.bytes, sizeof token.bytes);
}

struct sf_token sf_get_token(struct sf_decoder *in)
{
    struct sf_token token = {{0}};
    sf_get_bytes(in, token.bytes, sizeof token.bytes);
    return token;
}

struct sf_encoder sf_frame_begin(enum sf_frame_type type)
{
    struct sf_encoder out = {0};
    sf_put_u32(&out, MAGIC | (uint32_t)type << 16);
    sf_put_u32(&out, 0);
    return out;
}

sf_status sf_frame_send(struct sf_channel *channel, struct sf_encoder *out)
{
    sf_status status = SF_UNREACHABLE;
    if (out->failed) {
        (void)sf_fail_memory();
    } else {
        uint32_t size = htole32((uint32_t)(out->size - HEADER_BYTES));
        memcpy(out->data + HEADER_BYTES - sizeof size, &size, sizeof size);
        status = sf_channel_send(channel, out->data, out->size);
    }
    free(out->data);
    *out = (struct sf_encoder){0};
    return status;
}

sf_status sf_frame_send_bare(struct sf_channel *channel, enum sf_frame_type type)
{
    struct sf_encoder out = sf_frame_begin(type);
    return sf_frame_send(channel, &out);
}

sf_status sf_frame_receive(struct sf_channel *channel, struct sf_frame *frame)
{
    /* No frame starts with a zero. */
    uint8_t header[HEADER_BYTES] = {0};
    sf_status status = sf_channel_receive(channel, header, sizeof header);
    frame->begun = status == SF_OK || header[0] != 0;
    SF_TRY(status);
    struct sf_decoder in = {.at = header, .left = sizeof header};
    uint32_t first = sf_get_u32(&in);
    uint32_t size = sf_get_u32(&in);
    if ((first & UINT16_MAX) != MAGIC)
        return sf_fail(SF_UNREACHABLE, "the other side does not speak stillframe's protocol");
    if (size > SF_MAX_BODY_BYTES)
        return sf_fail(SF_UNREACHABLE, "a message of %u bytes passes the limit of %d", size,
                       SF_MAX_BODY_BYTES);
    frame->type = first >> 16;
    frame->in = (struct sf_decoder){.at = frame->body, .left = size};
    return sf_channel_receive(channel, frame->body, size);
}

sf_status sf_frame_check(const struct sf_frame *frame)
{
    return frame->in.failed
               ? sf_fail(SF_UNREACHABLE, "a message of type %u is malformed", frame->type)
               : SF_OK;
}

/* A server may give only these. Other statuses, such as SF_EMPTY, steer the layers above. */
static sf_status server_status(uint32_t number)
{
    static const sf_status allowed[] = {SF_INVALID,     SF_NOT_FOUND,   SF_DAMAGED,
                                        SF_NO_SPACE,    SF_UNSUPPORTED, SF_EXISTS,
                                        SF_UNREACHABLE, SF_DENIED,      SF_LOST};
    for (size_t i = 0; i < SF_COUNT(allowed); i++)
        if (allowed[i] == number)
            return allowed[i];
    return SF_IO;
}

sf_status sf_frame_outcome(struct sf_frame *reply)
{
    if (reply->type == SF_FRAME_OK || reply->type == SF_FRAME_MORE)
        return SF_OK;
    sf_status status = server_status(sf_get_u32(&reply->in));
    const char *message = sf_get_text(&reply->in, SF_MESSAGE_BYTES);
    reply->in.failed |= reply->type != SF_FRAME_ERROR;
    SF_TRY(sf_frame_check(reply));
    return sf_fail(sf_never_ok(status), "%s", message);
}

sf_status sf_frame_await(struct sf_channel *channel, struct sf_frame *reply)
{
    double started_at = sf_now_seconds();
    do {
        double waited = sf_now_seconds() - started_at;
        if (waited > SF_SILENCES_FOR_WORK * channel->silence_seconds)
            return sf_fail(SF_UNREACHABLE, "the server has been at one request for %.0f s", waited);
        if (waited > SILENCES_TO_WARN * channel->silence_seconds)
            sf_warn_once(
                "the server has been at one request for %.0f s. Check its drive and its load",
                waited);
        SF_TRY(sf_frame_receive(channel, reply));
    } while (reply->type == SF_FRAME_WAIT);
    return sf_frame_outcome(reply);
}

sf_status sf_frame_ask(struct sf_channel *channel, struct sf_encoder *out, struct sf_frame *reply)
{
    SF_TRY(sf_frame_send(channel, out));
    return sf_frame_await(channel, reply);
}
