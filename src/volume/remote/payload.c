/*
 *   WRITE(digests) -->  <-- MORE(slot)           bytes, or RDMA WRITE and OK -->  <-- OK
 *   READ           -->  <-- MORE(slot, digests)  <-- bytes, or RDMA READ and OK -->
 *
 * Encrypted RDMA adds an envelope to the sender's OK or MORE, and goes through the bounce buffer.
 */
#include "base/log.h"
#include "volume/remote/client.h"

/* A request shows no progress until it is done, and a lost packet costs all the rest of it. */
#define REQUEST_BYTES SF_MIB
#define BEAT_SECONDS 0.25

struct grant {
    uint64_t address;
    uint32_t key;
    struct sf_envelope envelope;
};

static bool encrypts(const struct sf_stream *stream)
{
    return stream->pair && stream->cipher.context;
}

static sf_status move_registered(struct sf_stream *stream, bool write, struct sf_region *region,
                                 uint8_t *data, size_t size, struct grant grant)
{
    for (size_t done = 0; done < size;) {
        struct sf_nic_window window;
        SF_TRY(sf_nic_window(stream->pair->domain, region, data + done, &window));
        struct sf_nic_request request = {
            .write = write,
            .data = data + done,
            .size = (uint32_t)sf_min(sf_min(window.size, REQUEST_BYTES), size - done),
            .local_key = window.memory.local_key,
            .remote_address = grant.address + done,
            .remote_key = grant.key,
        };
        SF_TRY(stream->remote->nic->move(stream->pair, &request));
        done += request.size;
        /* The server sees nothing of RDMA, and would take a slow transfer for a dead one. */
        if (sf_now_seconds() - stream->spoke_at > BEAT_SECONDS) {
            stream->spoke_at = sf_now_seconds();
            SF_TRY(sf_frame_send_bare(&stream->channel, SF_FRAME_WAIT));
        }
    }
    return SF_OK;
}

static bool is_registered(const struct sf_stream *stream, const struct sf_piece_of_io *piece)
{
    struct sf_nic_window window;
    bool registered = stream->pair && piece->region && !encrypts(stream);
    for (size_t at = 0; registered && at < piece->transfer.size; at += window.size)
        if (sf_nic_window(stream->pair->domain, piece->region, piece->data + at, &window) !=
            SF_OK) {
            sf_warn_once("copying through a smaller buffer for RDMA, which is slower: %s",
                         sf_error_message());
            return false;
        }
    return registered;
}

static sf_status copy(struct sf_stream *stream, uint8_t *to, const uint8_t *from, size_t size)
{
    if (encrypts(stream))
        return sf_cipher_apply(&stream->cipher, to, from, size);
    memcpy(to, from, size);
    return SF_OK;
}

static sf_status move_by_bounce(struct sf_stream *stream, const struct sf_piece_of_io *piece,
                                struct grant grant)
{
    struct sf_remote *remote = stream->remote;
    size_t room = remote->bounce.size / remote->stream_limit;
    uint8_t *bounce = remote->bounce.data + (size_t)(stream - remote->streams) * room;
    for (size_t done = 0, size; done < piece->transfer.size; done += size) {
        size = sf_min(room, piece->transfer.size - done);
        if (piece->write)
            SF_TRY(copy(stream, bounce, piece->data + done, size));
        SF_TRY(move_registered(stream, piece->write, &remote->bounce, bounce, size,
                               (struct grant){.address = grant.address + done, .key = grant.key}));
        if (!piece->write)
            SF_TRY(copy(stream, piece->data + done, bounce, size));
    }
    return SF_OK;
}

static sf_status move_encrypted(struct sf_stream *stream, const struct sf_piece_of_io *piece,
                                struct grant grant)
{
    SF_TRY(sf_cipher_begin(&stream->cipher, piece->write, &grant.envelope));
    SF_TRY(move_by_bounce(stream, piece, grant));
    SF_TRY(sf_cipher_end(&stream->cipher, &grant.envelope));
    struct sf_encoder out = sf_frame_begin(SF_FRAME_OK);
    if (piece->write)
        sf_put_envelope(&out, &grant.envelope);
    return sf_frame_send(&stream->channel, &out);
}

static sf_status move_bytes(struct sf_stream *stream, const struct sf_piece_of_io *piece,
                            bool registered, struct grant grant)
{
    size_t size = piece->transfer.size;
    if (!stream->pair)
        return piece->write ? sf_channel_send(&stream->channel, piece->data, size)
                            : sf_channel_receive(&stream->channel, piece->data, size);
    stream->spoke_at = sf_now_seconds();
    if (encrypts(stream))
        return move_encrypted(stream, piece, grant);
    SF_TRY(registered
               ? move_registered(stream, piece->write, piece->region, piece->data, size, grant)
               : move_by_bounce(stream, piece, grant));
    return sf_frame_send_bare(&stream->channel, SF_FRAME_OK);
}

static bool is_on_gpu(const struct sf_piece_of_io *piece)
{
    return piece->region && piece->region->on_device;
}

static sf_status exchange(struct sf_stream *stream, uint64_t handle, struct sf_piece_of_io *piece,
                          bool registered)
{
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(piece->write ? SF_FRAME_WRITE : SF_FRAME_READ);
    sf_put_u32(&out, stream->pair != NULL);
    sf_put_u64(&out, handle);
    sf_put_u64(&out, piece->transfer.offset);
    sf_put_u32(&out, piece->transfer.size);
    if (piece->write)
        sf_put_digests(&out, &piece->transfer);
    else
        sf_put_u32(&out, piece->transfer.verified);
    SF_TRY(sf_frame_ask(&stream->channel, &out, &reply));
    struct grant grant = {.address = sf_get_u64(&reply.in)};
    grant.key = sf_get_u32(&reply.in);
    bool crowded = sf_get_u32(&reply.in);
    if (!piece->write)
        sf_get_digests(&reply.in, &piece->transfer);
    if (!piece->write && encrypts(stream))
        grant.envelope = sf_get_envelope(&reply.in);
    SF_TRY(sf_frame_check(&reply));
    sf_queue_pace(stream, crowded);

    SF_TRY(move_bytes(stream, piece, registered, grant));
    if (piece->write)
        return sf_frame_await(&stream->channel, &reply);
    /* Unchecked, damage on the way would be taken for damage in the store. */
    if (is_on_gpu(piece) || sf_transfer_matches(&piece->transfer, piece->data))
        return SF_OK;
    return sf_fail(SF_UNREACHABLE, "bytes were damaged on their way from the server");
}

/* For GPU memory on a stream that encrypts, has lost its queue pair, or whose NIC refuses it. */
static sf_status exchange_through_host(struct sf_stream *stream, uint64_t handle,
                                       const struct sf_piece_of_io *piece)
{
    struct sf_device *device = piece->region->device;
    if (!stream->staging.data)
        SF_TRY(sf_region_open_host(&stream->staging, SF_SLOT_BYTES, device));
    struct sf_piece_of_io staged = *piece;
    staged.region = &stream->staging;
    staged.data = stream->staging.data;
    if (piece->write)
        SF_TRY(sf_device_copy(device, SF_TO_HOST, staged.data, piece->data, piece->transfer.size));
    SF_TRY(exchange(stream, handle, &staged, is_registered(stream, &staged)));
    return piece->write ? SF_OK
                        : sf_device_copy(device, SF_TO_DEVICE, piece->data, staged.data,
                                         piece->transfer.size);
}

sf_status sf_payload_move(struct sf_stream *stream, uint64_t handle, struct sf_piece_of_io *piece)
{
    bool registered = !piece->through_host && is_registered(stream, piece);
    return is_on_gpu(piece) && !registered ? exchange_through_host(stream, handle, piece)
                                           : exchange(stream, handle, piece, registered);
}
