/* A connection's thread: its handshake, its loop of requests, and its replies. */
#include "base/log.h"
#include "net/owner.h"
#include "net/tls.h"
#include "server/state.h"

#define COMPLAINT_SECONDS 0.1
/* A client that holds a segment open may be busy with what it has read. */
enum { TIMEOUTS_WITH_A_SEGMENT_OPEN = 20, COMPLAINTS_IN_A_BURST = 20 };

sf_status sf_complain(struct sf_connection *connection, enum sf_trouble trouble, sf_status status)
{
    struct sf_server *server = connection->server;
    server->metrics.troubles[trouble]++;
    double now = sf_now_seconds();
    double earliest = now - COMPLAINTS_IN_A_BURST * COMPLAINT_SECONDS;
    sf_lock(&server->monitor);
    bool logged = server->complained_at < now && !server->stopping && !server->options.memory;
    if (logged)
        server->complained_at =
            (server->complained_at > earliest ? server->complained_at : earliest) +
            COMPLAINT_SECONDS;
    sf_unlock(&server->monitor);
    if (logged)
        sf_warn("%s: %s", sf_address_text(&connection->peer).text, sf_error_message());
    return status;
}

void sf_work_begin(struct sf_connection *connection)
{
    pthread_mutex_lock(&connection->lending);
    connection->beat_at = sf_now_seconds() + connection->beat_seconds;
    pthread_mutex_unlock(&connection->lending);
}

static void end_work(struct sf_connection *connection)
{
    pthread_mutex_lock(&connection->lending);
    connection->beat_at = 0;
    pthread_mutex_unlock(&connection->lending);
}

bool sf_is_at_work(struct sf_connection *connection)
{
    pthread_mutex_lock(&connection->lending);
    bool at_work = connection->beat_at != 0;
    pthread_mutex_unlock(&connection->lending);
    return at_work;
}

sf_status sf_reply(struct sf_connection *connection, sf_status status, struct sf_encoder *out)
{
    end_work(connection);
    if (status == SF_OK)
        return out ? sf_frame_send(&connection->channel, out)
                   : sf_frame_send_bare(&connection->channel, SF_FRAME_OK);
    if (out)
        free(out->data);
    if (status == SF_IO || status == SF_NO_MEMORY || status == SF_DAMAGED || status == SF_NO_SPACE)
        (void)sf_complain(connection, status == SF_NO_SPACE ? SF_TROUBLE_SPACE : SF_TROUBLE_DRIVE,
                          status);
    struct sf_encoder error = sf_frame_begin(SF_FRAME_ERROR);
    sf_put_u32(&error, status);
    sf_put_text(&error, sf_error_message());
    SF_TRY(sf_frame_send(&connection->channel, &error));
    return status == SF_UNREACHABLE ? status : SF_OK;
}

sf_status sf_check_user(struct sf_connection *connection)
{
    sf_status status = sf_has_keys(connection->server)
                           ? SF_OK
                           : sf_check_same_user(&connection->channel, "client");
    return status == SF_DENIED ? sf_complain(connection, SF_TROUBLE_KEY, status) : status;
}

sf_status sf_check_request(struct sf_connection *connection, const struct sf_frame *request)
{
    sf_status status = sf_frame_check(request);
    return status == SF_OK ? SF_OK : sf_complain(connection, SF_TROUBLE_PROTOCOL, status);
}

/* The connection goes on, so that a later client can ask for something else. */
sf_status sf_refuse_type(struct sf_connection *connection, const struct sf_frame *request)
{
    return sf_complain(connection, SF_TROUBLE_PROTOCOL,
                       sf_fail(SF_UNSUPPORTED,
                               "the server knows no request of type %u here. Upgrade it",
                               request->type));
}

/* A hang-up between requests is how a client says goodbye. */
static bool receive_request(struct sf_connection *connection, struct sf_frame *request)
{
    if (sf_frame_receive(&connection->channel, request) == SF_OK)
        return true;
    if (request->begun)
        (void)sf_reply(connection, sf_complain(connection, SF_TROUBLE_PROTOCOL, SF_UNREACHABLE),
                       NULL);
    return false;
}

static void note_activity(struct sf_connection *connection, bool in_request)
{
    sf_lock(&connection->server->monitor);
    connection->in_request = in_request;
    connection->session->active_at = sf_now_seconds();
    sf_unlock(&connection->server->monitor);
}

static double session_may_idle_seconds(const struct sf_connection *connection)
{
    struct sf_server *server = connection->server;
    sf_lock(&server->monitor);
    const struct sf_session *session = connection->session;
    double seconds =
        server->timeout_seconds * (session->handles ? TIMEOUTS_WITH_A_SEGMENT_OPEN : 1);
    seconds -= sf_now_seconds() - session->active_at;
    sf_unlock(&server->monitor);
    return seconds;
}

/* A control connection is not idle while its streams work. */
static void serve_requests(struct sf_connection *connection, bool control)
{
    double timeout = connection->channel.silence_seconds = connection->server->timeout_seconds;
    struct sf_frame request;
    for (sf_status status = SF_OK; status == SF_OK;) {
        while (!sf_channel_stirs(&connection->channel, timeout))
            if (!control || session_may_idle_seconds(connection) <= 0)
                return;
        if (!receive_request(connection, &request))
            return;
        note_activity(connection, true);
        sf_work_begin(connection);
        status = (control ? sf_serve_control : sf_serve_stream)(connection, &request);
        end_work(connection);
        note_activity(connection, false);
    }
}

static sf_status identify(struct sf_connection *connection, const struct sf_credential **credential)
{
    struct sf_channel *channel = &connection->channel;
    uint8_t first;
    *credential = NULL;
    channel->deadline = sf_now_seconds() + channel->silence_seconds;
    if (sf_channel_receive_raw(channel, &first, 1, MSG_PEEK) == 0) {
        /* A load balancer's probe connects and hangs up. */
        sf_status status = sf_channel_failure(channel);
        return channel->cause == 0 ? status
                                   : sf_complain(connection, SF_TROUBLE_CONNECTION, status);
    }
    if (first != SF_TLS_FIRST_BYTE)
        return SF_OK;
    const struct sf_key *key;
    sf_status status = sf_tls_accept(channel, sf_tenants_find, &connection->server->tenants, &key);
    if (status != SF_OK)
        return sf_complain(connection, status == SF_DENIED ? SF_TROUBLE_KEY : SF_TROUBLE_CONNECTION,
                           status);
    *credential = (const struct sf_credential *)key;
    return SF_OK;
}

/* It is not inlined, so that a waiting connection's stack does not hold two frames. */
static __attribute__((noinline)) bool open_connection(struct sf_connection *connection,
                                                      bool *control)
{
    const struct sf_credential *credential;
    struct sf_frame first;
    if (identify(connection, &credential) != SF_OK || !receive_request(connection, &first))
        return false;
    sf_status status = sf_check_user(connection);
    if (status != SF_OK) {
        (void)sf_reply(connection, status, NULL);
        return false;
    }
    *control = first.type == SF_FRAME_HELLO;
    struct sf_encoder out = sf_frame_begin(SF_FRAME_OK);
    if (first.type == SF_FRAME_RUNS && credential) {
        *control = true;
        (void)sf_reply(connection, sf_session_list_runs(connection, credential, &first), &out);
        return false;
    }
    status =
        *control && credential ? sf_session_begin(connection, credential, &first, &out)
        : first.type == SF_FRAME_JOIN
            ? sf_session_join(connection, credential, &first)
            : sf_complain(
                  connection, SF_TROUBLE_PROTOCOL,
                  sf_fail(SF_DENIED, "a connection starts with HELLO or RUNS under TLS, or JOIN"));
    return sf_reply(connection, status, &out) == SF_OK && status == SF_OK;
}

void sf_connection_serve(struct sf_connection *connection)
{
    bool control = false;
    if (open_connection(connection, &control))
        serve_requests(connection, control);
    sf_rdma_detach(connection);
    if (connection->session)
        (control ? sf_session_end : sf_session_leave)(connection);
}
