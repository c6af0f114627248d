/* A stream asks for a token under TLS, and its queue pair shows that token when it connects. */
#include "base/log.h"
#include "server/state.h"

#define LOOK_UP_SECONDS 0.05

static bool offer(struct sf_server *server, const struct sf_token *token,
                  struct sf_queue_pair *pair)
{
    sf_lock(&server->monitor);
    struct sf_connection *at = server->connections;
    while (at && !(at->awaiting_pair &&
                   sf_secrets_equal(at->pair_token.bytes, token->bytes, sizeof *token)))
        at = at->next;
    if (at) {
        at->awaiting_pair = false;
        at->offered = pair;
        sf_notify(&server->monitor);
    }
    sf_unlock(&server->monitor);
    return at;
}

static void *run_listener(void *context)
{
    const struct sf_rdma_listener *listener = context;
    struct sf_server *server = listener->server;
    while (!server->stopping) {
        struct sf_token token;
        struct sf_queue_pair *pair;
        if (server->nic->next_request(listener->handle, LOOK_UP_SECONDS, &token, &pair) == SF_OK &&
            !offer(server, &token, pair)) {
            server->metrics.troubles[SF_TROUBLE_TOKEN]++;
            server->nic->close(pair);
        }
    }
    return NULL;
}

void sf_rdma_detach(struct sf_connection *connection)
{
    if (connection->pair)
        connection->server->nic->close(connection->pair);
    connection->pair = NULL;
    sf_cipher_close(&connection->cipher);
}

/* A client that cannot connect says no more about it than its next request. */
static struct sf_queue_pair *await_pair(struct sf_connection *connection, bool told)
{
    struct sf_server *server = connection->server;
    double deadline = sf_now_seconds() + server->timeout_seconds;
    sf_lock(&server->monitor);
    while (told && !connection->offered && sf_now_seconds() < deadline &&
           !sf_channel_stirs(&connection->channel, 0))
        sf_await_until(&server->monitor, sf_now_seconds() + LOOK_UP_SECONDS);
    struct sf_queue_pair *pair = connection->offered;
    connection->offered = NULL;
    connection->awaiting_pair = false;
    sf_unlock(&server->monitor);
    return pair;
}

static sf_status check_may_attach(const struct sf_connection *connection, bool encrypted)
{
    const struct sf_server *server = connection->server;
    if (server->facts.rdma_count == 0 || !connection->channel.tls)
        return sf_fail(SF_UNSUPPORTED, "this stream cannot use RDMA");
    if (encrypted == server->options.plain_data)
        return sf_fail(SF_UNSUPPORTED,
                       encrypted ? "the server has --plain-data, and encrypts no RDMA"
                                 : "the server takes RDMA only encrypted. Upgrade the client, or "
                                   "give the server --plain-data");
    return SF_OK;
}

sf_status sf_rdma_attach(struct sf_connection *connection, bool encrypted)
{
    struct sf_server *server = connection->server;
    struct sf_token token;
    sf_rdma_detach(connection);
    sf_status status = check_may_attach(connection, encrypted);
    if (status == SF_OK)
        status = sf_random_secret(token.bytes, sizeof token);
    if (status != SF_OK)
        return sf_reply(connection, status, NULL);
    sf_lock(&server->monitor);
    connection->pair_token = token;
    connection->awaiting_pair = true;
    sf_unlock(&server->monitor);
    struct sf_encoder out = sf_frame_begin(SF_FRAME_OK);
    sf_put_token(&out, token);
    status = sf_reply(connection, SF_OK, &out);
    /* After the reply, since until then the acceptor may be using the channel. */
    if (status == SF_OK && encrypted)
        status = sf_cipher_open(&connection->cipher, &connection->channel);
    connection->pair = await_pair(connection, status == SF_OK);
    if (status != SF_OK)
        sf_rdma_detach(connection);
    /* Each key has its own protection domain, so a read-only one cannot reach a writer's slots. */
    if (connection->pair &&
        server->nic->accept(connection->pair, connection->session->credential) != SF_OK) {
        (void)sf_complain(connection, SF_TROUBLE_RDMA, SF_UNSUPPORTED);
        sf_rdma_detach(connection);
    }
    return status;
}

static sf_status listen_on(struct sf_server *server, union sf_address address)
{
    struct sf_server_facts *facts = &server->facts;
    struct sf_rdma_listener *listener = &server->listeners[facts->rdma_count];
    listener->server = server;
    SF_TRY(server->nic->listen(&address, &listener->handle));
    sf_status status = sf_thread_start(&listener->thread, "sf-rdma", run_listener, listener);
    if (status == SF_OK)
        facts->rdma[facts->rdma_count++] = address;
    else
        server->nic->stop_listening(listener->handle);
    return status;
}

static sf_status listen_as_asked(struct sf_server *server, const char *text)
{
    union sf_address address;
    if (!sf_address_parse(text, 0, &address))
        return sf_fail(SF_INVALID, "it is no IP address");
    if (!sf_has_keys(server) && !sf_address_is_loopback(&address))
        return sf_fail(SF_INVALID, "a server with no --keys listens on loopback only");
    if (!server->nic)
        SF_TRY(sf_nic_load(&server->nic));
    return listen_on(server, address);
}

static sf_status listen_where_covered(struct sf_server *server)
{
    const union sf_address *covering = &server->facts.address;
    struct sf_nic_address local[SF_MAX_NICS];
    size_t count;
    SF_TRY(sf_nic_load(&server->nic));
    SF_TRY(sf_nic_addresses(local, &count));
    sf_error_set("no RDMA port has the address %s", sf_address_host(covering).text);
    for (size_t i = 0; i < count; i++)
        if ((server->options.memory || sf_address_is_wildcard(covering) ||
             sf_address_matches(covering, &local[i].address, NULL)) &&
            listen_on(server, local[i].address) != SF_OK)
            sf_warn("cannot use %s: %s", local[i].nic, sf_error_message());
    return server->facts.rdma_count > 0 ? SF_OK : SF_UNSUPPORTED;
}

sf_status sf_rdma_start(struct sf_server *server)
{
    const struct sf_server_options *options = &server->options;
    for (size_t i = 0; i < options->rdma_count; i++) {
        sf_status status = listen_as_asked(server, options->rdma[i]);
        if (status != SF_OK) {
            sf_error_prefix("cannot listen for RDMA on %.100s", options->rdma[i]);
            sf_error_append(". Run `stillframe doctor`");
            return status;
        }
    }
    if (options->rdma_count == 0 && listen_where_covered(server) != SF_OK)
        snprintf(server->facts.why_no_rdma, sizeof server->facts.why_no_rdma, "%.250s",
                 sf_error_message());
    return SF_OK;
}

void sf_rdma_stop(struct sf_server *server)
{
    for (size_t i = 0; i < server->facts.rdma_count; i++) {
        pthread_join(server->listeners[i].thread, NULL);
        server->nic->stop_listening(server->listeners[i].handle);
    }
}
