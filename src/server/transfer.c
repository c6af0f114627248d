/* A data connection's reads and writes. */
#include "server/state.h"

#define SMALL_BYTES SF_MIB
enum { TIMEOUTS_FOR_A_TRANSFER = 32 };

sf_status sf_transfer_begin(struct sf_connection *connection, struct sf_frame *request,
                            uint64_t *number, struct sf_transfer *transfer,
                            struct sf_server_slot **slot)
{
    struct sf_server *server = connection->server;
    *number = sf_get_u64(&request->in);
    transfer->offset = sf_get_u64(&request->in);
    transfer->size = sf_get_u32(&request->in);
    if (request->type != SF_FRAME_READ)
        sf_get_digests(&request->in, transfer);
    transfer->verified = request->type == SF_FRAME_READ && sf_get_u32(&request->in);
    SF_TRY(sf_check_request(connection, request));
    SF_TRY(
        sf_handle_transfer(connection, *number, request->type == SF_FRAME_WRITE, transfer, NULL));
    double started_at = sf_now_seconds();
    SF_TRY(sf_slots_take(&server->slots, connection->session->credential,
                         transfer->size < SMALL_BYTES, &connection->broken, slot));
    sf_metrics_time(&server->metrics, SF_TIMED_SLOT_WAIT, started_at);
    return SF_OK;
}

struct exchange {
    bool write, by_rdma, encrypted;
    struct sf_envelope envelope;
    uint64_t number;
    struct sf_transfer transfer;
    struct sf_server_slot *slot;
};

/* Out of the slot's ciphertext for a write, and into it for a read. */
static sf_status apply_cipher(struct sf_connection *connection, struct exchange *exchange)
{
    struct sf_cipher *cipher = &connection->cipher;
    uint8_t *plain = exchange->slot->region.data, *ciphertext = exchange->slot->ciphertext.data;
    SF_TRY(sf_cipher_begin(cipher, !exchange->write, &exchange->envelope));
    SF_TRY(sf_cipher_apply(cipher, exchange->write ? plain : ciphertext,
                           exchange->write ? ciphertext : plain, exchange->transfer.size));
    return sf_cipher_end(cipher, &exchange->envelope);
}

static sf_status put_grant(struct sf_connection *connection, const struct exchange *exchange,
                           struct sf_encoder *out)
{
    struct sf_region *region =
        exchange->encrypted ? &exchange->slot->ciphertext : &exchange->slot->region;
    struct sf_nic_window window = {0};
    if (exchange->by_rdma) {
        sf_status status =
            connection->pair
                ? sf_nic_window(connection->pair->domain, region, region->data, &window)
                : sf_fail(SF_UNSUPPORTED, "the stream has no queue pair");
        if (status == SF_OK && window.size < region->size)
            status = sf_fail(SF_UNSUPPORTED, "the NIC cannot register 8 MiB at once");
        if (status != SF_OK) {
            sf_error_prefix("on the server");
            return sf_complain(connection, SF_TROUBLE_RDMA, SF_UNSUPPORTED);
        }
    }
    sf_put_u64(out, exchange->by_rdma ? (uintptr_t)region->data : 0);
    sf_put_u32(out, window.memory.remote_key);
    sf_put_u32(out, sf_slots_are_crowded(&connection->server->slots,
                                         connection->session->credential->tenant));
    if (!exchange->write)
        sf_put_digests(out, &exchange->transfer);
    if (!exchange->write && exchange->encrypted)
        sf_put_envelope(out, &exchange->envelope);
    return SF_OK;
}

static sf_status move_payload(struct sf_connection *connection, struct exchange *exchange,
                              struct sf_frame *scratch)
{
    struct sf_channel *channel = &connection->channel;
    uint8_t *data = exchange->slot->region.data;
    if (!exchange->by_rdma)
        return exchange->write ? sf_fair_queue_receive(&connection->server->fair_queue,
                                                       connection->beat_seconds, channel, data,
                                                       exchange->transfer.size)
                               : sf_channel_send(channel, data, exchange->transfer.size);
    double deadline = sf_now_seconds() + TIMEOUTS_FOR_A_TRANSFER * channel->silence_seconds;
    do
        SF_TRY(sf_frame_receive(channel, scratch));
    while (scratch->type == SF_FRAME_WAIT && sf_now_seconds() < deadline);
    scratch->in.failed = scratch->type != SF_FRAME_OK;
    if (exchange->write && exchange->encrypted)
        exchange->envelope = sf_get_envelope(&scratch->in);
    return sf_frame_check(scratch);
}

static sf_status use_slot(struct sf_connection *connection, struct exchange *exchange,
                          struct sf_frame *scratch)
{
    uint8_t *data = exchange->slot->region.data;
    if (exchange->encrypted && !exchange->slot->ciphertext.data)
        SF_TRY(sf_region_open_host(&exchange->slot->ciphertext, SF_SLOT_BYTES, NULL));
    if (!exchange->write) {
        SF_TRY(sf_handle_transfer(connection, exchange->number, false, &exchange->transfer,
                                  exchange->slot));
        sf_transfer_digest(&exchange->transfer, data);
        if (exchange->encrypted)
            SF_TRY(apply_cipher(connection, exchange));
    }
    struct sf_encoder out = sf_frame_begin(SF_FRAME_MORE);
    sf_status status = put_grant(connection, exchange, &out);
    if (status != SF_OK) {
        free(out.data);
        return status;
    }
    if (sf_reply(connection, SF_OK, &out) != SF_OK ||
        move_payload(connection, exchange, scratch) != SF_OK) {
        /* The queue pair ends before the slot is lent again, or a late WRITE would land in it. */
        sf_rdma_detach(connection);
        connection->broken = true;
        sf_error_prefix("a transfer broke off");
        return sf_complain(connection, SF_TROUBLE_CONNECTION, SF_UNREACHABLE);
    }
    if (!exchange->write)
        return SF_OK;
    sf_work_begin(connection);
    if (exchange->encrypted && apply_cipher(connection, exchange) != SF_OK)
        return sf_complain(connection, SF_TROUBLE_DIGEST, SF_UNREACHABLE);
    if (!sf_transfer_matches(&exchange->transfer, data))
        return sf_complain(
            connection, SF_TROUBLE_DIGEST,
            sf_fail(SF_UNREACHABLE, "bytes were damaged on their way to the server"));
    return sf_handle_transfer(connection, exchange->number, true, &exchange->transfer,
                              exchange->slot);
}

static sf_status transfer(struct sf_connection *connection, struct sf_frame *request)
{
    struct sf_server *server = connection->server;
    double started_at = sf_now_seconds();
    struct exchange exchange = {.write = request->type == SF_FRAME_WRITE,
                                .by_rdma = sf_get_u32(&request->in)};
    exchange.encrypted = exchange.by_rdma && connection->cipher.context;
    sf_status status = sf_transfer_begin(connection, request, &exchange.number, &exchange.transfer,
                                         &exchange.slot);
    if (status == SF_OK) {
        status = use_slot(connection, &exchange, request);
        sf_slots_give(&server->slots, exchange.slot);
    }
    if (status == SF_OK) {
        connection->session->credential->tenant->moved_bytes[exchange.write][exchange.by_rdma] +=
            exchange.transfer.size;
        sf_metrics_time(&server->metrics, exchange.write ? SF_TIMED_WRITE : SF_TIMED_READ,
                        started_at);
    }
    if (connection->broken)
        return SF_UNREACHABLE;
    return status == SF_OK && !exchange.write ? SF_OK : sf_reply(connection, status, NULL);
}

sf_status sf_serve_stream(struct sf_connection *connection, struct sf_frame *request)
{
    if (request->type == SF_FRAME_WRITE || request->type == SF_FRAME_READ)
        return transfer(connection, request);
    return request->type == SF_FRAME_ATTACH || request->type == SF_FRAME_ATTACH_ENCRYPTED
               ? sf_rdma_attach(connection, request->type == SF_FRAME_ATTACH_ENCRYPTED)
               : sf_reply(connection, sf_refuse_type(connection, request), NULL);
}
