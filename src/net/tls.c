/* Sets up OpenSSL for pre-shared keys, on the channel's own socket code. */
#include "net/tls.h"

#include "base/system.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

/* This is well inside AES-GCM's limit for one key. */
#define BYTES_PER_KEY (64 * SF_GIB)

struct handshake {
    const struct sf_key *key;
    sf_key_finder find;
    void *context;
};

static SSL_CTX *shared;
static BIO_METHOD *transport;

/* OpenSSL's own socket code has no deadline, and raises SIGPIPE. */
static int transport_write(BIO *bio, const char *data, size_t size, size_t *moved)
{
    struct sf_channel *channel = BIO_get_data(bio);
    if (!channel->records)
        return (*moved = sf_channel_send_raw(channel, data, size)) > 0;
    sf_put_bytes(channel->records, data, *moved = size);
    return !channel->records->failed;
}

static int transport_read(BIO *bio, char *data, size_t size, size_t *moved)
{
    return (*moved = sf_channel_receive_raw(BIO_get_data(bio), data, size, 0)) > 0;
}

static long transport_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static SSL_SESSION *session_for(SSL *tls, const struct sf_key *key)
{
    static const uint8_t aes_128_gcm_sha256[] = {0x13, 0x01};
    SSL_SESSION *session = SSL_SESSION_new();
    if (session && SSL_SESSION_set1_master_key(session, key->secret, sizeof key->secret) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(tls, aes_128_gcm_sha256)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *tls, const EVP_MD *digest, const uint8_t **identity, size_t *length,
                     SSL_SESSION **session)
{
    (void)digest;
    const struct handshake *handshake = SSL_get_app_data(tls);
    *identity = (const uint8_t *)handshake->key->identity;
    *length = strlen(handshake->key->identity);
    return (*session = session_for(tls, handshake->key)) != NULL;
}

/* Only one key may be offered, so the one found is the one proved. */
static int find_key(SSL *tls, const uint8_t *identity, size_t length, SSL_SESSION **session)
{
    struct handshake *handshake = SSL_get_app_data(tls);
    const struct sf_key *key = handshake->find(handshake->context, (const char *)identity, length);
    if (!key || (handshake->key && handshake->key != key))
        return 0;
    handshake->key = key;
    return (*session = session_for(tls, key)) != NULL;
}

/* A new context starts from the system's openssl.cnf. */
static bool allows_tls_1_3(SSL_CTX *context)
{
    long newest = SSL_CTX_get_max_proto_version(context);
    return (newest == 0 || newest >= TLS1_3_VERSION) &&
           !(SSL_CTX_get_options(context) & SSL_OP_NO_TLSv1_3);
}

static void start_once(void)
{
    /* The exit handler would free OpenSSL under threads that are still saving. */
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    transport = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "stillframe");
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    if (!transport || !context || !allows_tls_1_3(context) ||
        !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256")) {
        SSL_CTX_free(context);
        ERR_clear_error();
        return;
    }
    BIO_meth_set_write_ex(transport, transport_write);
    BIO_meth_set_read_ex(transport, transport_read);
    BIO_meth_set_ctrl(transport, transport_control);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    shared = context;
}

sf_status sf_tls_start(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
    return shared
               ? SF_OK
               : sf_fail(SF_IO, "OpenSSL offers no TLS 1.3 with AES-GCM. Check its configuration");
}

/* Both are reset first, since a failure in TLS itself leaves them as they were. */
static void forget_failures(struct sf_channel *channel)
{
    ERR_clear_error();
    channel->cause = EPROTO;
}

static sf_status shake_hands(struct sf_channel *channel, struct handshake *handshake)
{
    SF_TRY(sf_tls_start());
    SSL *tls = channel->tls = SSL_new(shared);
    BIO *bio = tls ? BIO_new(transport) : NULL;
    SF_CHECK_MEMORY(bio);
    BIO_set_data(bio, channel);
    BIO_set_init(bio, 1);
    SSL_set_bio(tls, bio, bio);
    SSL_set_app_data(tls, handshake);
    forget_failures(channel);
    channel->deadline = sf_now_seconds() + channel->silence_seconds;
    bool done = (handshake->find ? SSL_accept(tls) : SSL_connect(tls)) == 1;
    SSL_set_app_data(tls, NULL);
    /* Without the key, a server could only have shown a certificate, which proves nothing here. */
    if (done && SSL_session_reused(tls))
        return SF_OK;
    unsigned long error = ERR_peek_error();
    /* A common error, such as a want of memory, is ours, though its number passes an alert's. */
    bool in_tls = ERR_GET_LIB(error) == ERR_LIB_SSL && !ERR_COMMON_ERROR(error) &&
                  ERR_GET_REASON(error) != SSL_R_UNEXPECTED_EOF_WHILE_READING;
    bool refused =
        done || (in_tls && (handshake->find || ERR_GET_REASON(error) > SSL_AD_REASON_OFFSET));
    ERR_clear_error();
    return refused  ? sf_fail(SF_DENIED, "the two sides share no key")
           : in_tls ? sf_fail(SF_UNREACHABLE, "what answers is no stillframe server")
                    : sf_channel_failure(channel);
}

sf_status sf_tls_connect(struct sf_channel *channel, const struct sf_key *key)
{
    return shake_hands(channel, &(struct handshake){.key = key});
}

sf_status sf_tls_accept(struct sf_channel *channel, sf_key_finder find, void *context,
                        const struct sf_key **key)
{
    struct handshake handshake = {.find = find, .context = context};
    SF_TRY(shake_hands(channel, &handshake));
    *key = handshake.key;
    return SF_OK;
}

bool sf_tls_export(struct sf_channel *channel, bool sending, uint8_t secret[SF_SECRET_BYTES])
{
    const char *label = sending == (SSL_is_server(channel->tls) == 1)
                            ? "EXPORTER-stillframe-rdma-server"
                            : "EXPORTER-stillframe-rdma-client";
    return SSL_export_keying_material(channel->tls, secret, SF_SECRET_BYTES, label, strlen(label),
                                      NULL, 0, 0) == 1;
}

/* A record holds 16 KiB, and a system call for each would cost more than encrypting it. */
static bool write_records(struct sf_channel *channel, const uint8_t *data, size_t size,
                          size_t *written)
{
    if (size <= SSL3_RT_MAX_PLAIN_LENGTH)
        return SSL_write_ex(channel->tls, data, size, written);
    size_t capacity = size + size / 64, moved = 0;
    struct sf_encoder records = {.data = malloc(capacity), .capacity = capacity};
    channel->records = records.data ? &records : NULL;
    bool sound = SSL_write_ex(channel->tls, data, size, written);
    channel->records = NULL;
    for (size_t sent = 0; sound && sent < records.size; sent += moved)
        sound =
            (moved = sf_channel_send_raw(channel, records.data + sent, records.size - sent)) > 0;
    free(records.data);
    return sound;
}

size_t sf_tls_move(struct sf_channel *channel, bool sending, uint8_t *data, size_t size)
{
    size_t moved = 0;
    forget_failures(channel);
    if (sending && (channel->sent_bytes += size) > BYTES_PER_KEY) {
        SSL_key_update(channel->tls, SSL_KEY_UPDATE_NOT_REQUESTED);
        channel->sent_bytes = 0;
    }
    if (sending ? write_records(channel, data, size, &moved)
                : SSL_read_ex(channel->tls, data, size, &moved))
        return moved;
    /* The program may use the same OpenSSL on this thread. */
    ERR_clear_error();
    if (channel->cause == EAGAIN)
        channel->cause = EPROTO;
    return 0;
}

bool sf_tls_has_pending(const struct sf_channel *channel)
{
    return SSL_has_pending(channel->tls);
}

void sf_tls_end(struct sf_channel *channel)
{
    SSL_free(channel->tls);
    channel->tls = NULL;
}
