/* A session: one client's control connection, and the streams that join it. */
#include "server/state.h"

#include <search.h>

#define MIN_BEAT_SECONDS 0.1
enum { BEATS_IN_A_SILENCE = 4 };

/* Its socket, and its directory on each drive. */
static size_t descriptors_of_session(const struct sf_server *server)
{
    return 1 + server->options.drive_count;
}

/* Its timing may give an id away, which is of no use without the session's key or a token. */
static int id_order(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct sf_token));
}

static struct sf_session *find_session(const struct sf_server *server, const struct sf_token *id)
{
    struct sf_session **found = tfind(id, &server->sessions, id_order);
    return found ? *found : NULL;
}

static bool add_session(struct sf_server *server, struct sf_session *session)
{
    struct sf_session **added = tsearch(session, &server->sessions, id_order);
    return added && *added == session;
}

static void add_connection(struct sf_connection *connection, struct sf_session *session)
{
    connection->session = session;
    LIST_INSERT_HEAD(&session->connections, connection, in_session);
}

static void break_connections(struct sf_session *session)
{
    session->ending = true;
    for (struct sf_connection *at = LIST_FIRST(&session->connections); at;
         at = LIST_NEXT(at, in_session))
        sf_connection_break(at);
}

/*
 * The session that this one replaces ends first, or what the client asked before the break could
 * happen after what it asks now.
 */
static sf_status end_replaced(struct sf_connection *connection,
                              const struct sf_credential *credential, const struct sf_token *id)
{
    struct sf_server *server = connection->server;
    sf_lock(&server->monitor);
    for (struct sf_session *old; !connection->broken && (old = find_session(server, id)) &&
                                 old->credential == credential;) {
        break_connections(old);
        sf_await_until(&server->monitor, sf_now_seconds() + 1);
    }
    sf_unlock(&server->monitor);
    return connection->broken ? sf_fail(SF_UNREACHABLE, "the connection was closed") : SF_OK;
}

static sf_status open_run(struct sf_connection *connection, const char *run, bool create)
{
    struct sf_session *session = connection->session;
    struct sf_tenant *tenant = session->credential->tenant;
    struct sf_volume *store = connection->server->store;
    char directory[SF_MAX_RUN_BYTES + 1], path[SF_FOLDER_BYTES];
    SF_TRY(sf_check_run(run, directory));
    snprintf(path, sizeof path, "%s/%s", tenant->name, directory);
    struct sf_server *server = connection->server;
    sf_lock(&server->monitor);
    sf_status status = sf_writers_join(&server->writers, path, &session->writer);
    sf_unlock(&server->monitor);
    SF_TRY(status);
    bool may_create = create && !session->credential->read_only;
    /* A writer looks first too, or a run on a failing drive would be made anew on the others. */
    status = store->ops->open_folder(store, path, SF_VOLUME_EXISTING, &session->volume);
    if (status == SF_NOT_FOUND && !may_create)
        return sf_fail(status,
                       "tenant %s has no run \"%s\"%s%s. Check the name, and the server's --drive",
                       tenant->name, run, sf_tenant_suggest_run(tenant, store, run).text,
                       create ? ", and this key may only read" : "");
    bool is_new = status == SF_NOT_FOUND;
    if (!is_new && (status != SF_OK || !may_create))
        return status;
    /*
     * The run is created even if it exists, since whoever made it may have been killed before it
     * was durable.
     */
    sf_volume_close(session->volume);
    session->volume = NULL;
    if (is_new)
        SF_TRY(sf_tenant_reserve(tenant, store, store->grain_bytes));
    status = store->ops->open_folder(store, path, SF_VOLUME_CREATE, &session->volume);
    if (is_new)
        sf_tenant_settle(tenant, store->grain_bytes);
    return status;
}

static sf_status open_session(struct sf_connection *connection,
                              const struct sf_credential *credential)
{
    struct sf_server *server = connection->server;
    struct sf_session *session = sf_allocate(1, sizeof *session);
    sf_status status =
        session ? sf_random_secret(session->id.bytes, sizeof session->id) : sf_fail_memory();
    sf_lock(&server->monitor);
    if (status == SF_OK)
        status =
            sf_descriptors_take(server, credential->tenant, descriptors_of_session(server), true);
    if (status == SF_OK && !add_session(server, session)) {
        sf_descriptors_give(server, credential->tenant, descriptors_of_session(server));
        status = sf_fail_memory();
    }
    if (status == SF_OK) {
        session->credential = credential;
        session->beat_seconds = connection->beat_seconds;
        session->active_at = sf_now_seconds();
        server->session_count++;
        add_connection(connection, session);
    } else {
        free(session);
    }
    sf_unlock(&server->monitor);
    return status;
}

static void put_welcome(const struct sf_connection *connection, struct sf_encoder *out)
{
    const struct sf_server *server = connection->server;
    const struct sf_session *session = connection->session;
    uint64_t capacity = session->volume->ops->capacity_bytes(session->volume);
    sf_put_u32(out, SF_PROTOCOL_VERSION);
    sf_put_token(out, session->id);
    sf_put_u64(out, capacity);
    sf_put_u32(out, server->options.plain_data);
    sf_put_u32(out, sf_address_is_wildcard(&server->facts.address));
    sf_put_u32(out, (uint32_t)server->options.traffic_class);
    sf_put_text(out, server->facts.why_no_rdma);
    sf_put_u64(out, server->facts.rdma_count);
    for (size_t i = 0; i < server->facts.rdma_count; i++) {
        sf_put_text(out, sf_address_host(&server->facts.rdma[i]).text);
        sf_put_u32(out, sf_address_port(&server->facts.rdma[i]));
    }
    sf_put_u64(out, server->hardware);
    sf_put_u32(out, session->volume->redundant);
}

static sf_status begin_work(struct sf_connection *connection,
                            const struct sf_credential *credential, uint32_t silence_ms)
{
    SF_TRY(sf_check_not_draining(connection->server));
    double beat_seconds = silence_ms / 1000.0 / BEATS_IN_A_SILENCE;
    connection->beat_seconds = beat_seconds > MIN_BEAT_SECONDS ? beat_seconds : MIN_BEAT_SECONDS;
    sf_work_begin(connection);
    return open_session(connection, credential);
}

/* The session has no run. It only counts against the tenant's share, and ends with the answer. */
sf_status sf_session_list_runs(struct sf_connection *connection,
                               const struct sf_credential *credential, struct sf_frame *request)
{
    uint32_t silence_ms = sf_get_u32(&request->in);
    SF_TRY(sf_check_request(connection, request));
    SF_TRY(begin_work(connection, credential, silence_ms));
    return sf_send_runs(connection);
}

sf_status sf_session_begin(struct sf_connection *connection, const struct sf_credential *credential,
                           struct sf_frame *hello, struct sf_encoder *out)
{
    uint32_t oldest = sf_get_u32(&hello->in);
    uint32_t newest = sf_get_u32(&hello->in);
    if (!hello->in.failed && (oldest > SF_PROTOCOL_VERSION || newest < SF_PROTOCOL_VERSION))
        return sf_complain(
            connection, SF_TROUBLE_PROTOCOL,
            sf_fail(SF_UNSUPPORTED,
                    "the server speaks protocol %d, and the client %u to %u. Upgrade the older",
                    SF_PROTOCOL_VERSION, oldest, newest));
    bool create = sf_get_u32(&hello->in);
    uint32_t silence_ms = sf_get_u32(&hello->in);
    struct sf_token replaced = sf_get_token(&hello->in);
    const char *run = sf_get_text(&hello->in, SF_MAX_BODY_BYTES);
    SF_TRY(sf_check_request(connection, hello));
    SF_TRY(begin_work(connection, credential, silence_ms));
    SF_TRY(end_replaced(connection, credential, &replaced));
    SF_TRY(open_run(connection, run, create));
    put_welcome(connection, out);
    return SF_OK;
}

void sf_session_forget_removals(struct sf_connection *connection)
{
    struct sf_session *session = connection->session;
    connection->server->removal_count -= session->removal_count;
    free(session->removals);
    session->removals = NULL;
    session->removal_count = session->removal_capacity = 0;
}

void sf_session_end(struct sf_connection *connection)
{
    struct sf_server *server = connection->server;
    struct sf_session *session = connection->session;
    sf_lock(&server->monitor);
    break_connections(session);
    while (session->stream_count > 0)
        sf_await(&server->monitor);
    sf_unlock(&server->monitor);
    /* Unsealed segments stay, since the client may come back to finish them. */
    while (session->handles) {
        sf_segment_leave(session->handles->segment);
        sf_handle_remove(connection, session->handles);
    }
    sf_volume_close(session->volume);
    sf_session_forget_removals(connection);

    sf_lock(&server->monitor);
    tdelete(session, &server->sessions, id_order);
    server->session_count--;
    sf_writers_leave(&server->writers, session->writer);
    sf_descriptors_give(server, session->credential->tenant, descriptors_of_session(server));
    connection->session = NULL;
    sf_notify_and_unlock(&server->monitor);
    free(session);
}

/* ---- Streams ---- */

sf_status sf_session_make_token(struct sf_connection *connection, struct sf_token *token)
{
    struct sf_session *session = connection->session;
    SF_TRY(sf_random_secret(token->bytes, sizeof *token));
    sf_lock(&connection->server->monitor);
    session->tokens[session->tokens_made++ % SF_COUNT(session->tokens)] = *token;
    sf_unlock(&connection->server->monitor);
    return SF_OK;
}

static bool use_token(struct sf_session *session, const struct sf_token *token)
{
    for (size_t i = 0; i < SF_COUNT(session->tokens) && !sf_all_zero(token->bytes, sizeof *token);
         i++) {
        if (sf_secrets_equal(session->tokens[i].bytes, token->bytes, sizeof *token)) {
            session->tokens[i] = (struct sf_token){{0}};
            return true;
        }
    }
    return false;
}

sf_status sf_session_join(struct sf_connection *connection, const struct sf_credential *credential,
                          struct sf_frame *join)
{
    struct sf_server *server = connection->server;
    struct sf_token id = sf_get_token(&join->in);
    struct sf_token token = sf_get_token(&join->in);
    SF_TRY(sf_check_request(connection, join));
    sf_lock(&server->monitor);
    struct sf_session *session = find_session(server, &id);
    bool valid = session && !session->ending && use_token(session, &token) &&
                 (credential ? credential == session->credential : server->options.plain_data);
    /* Twice the client's most, since the server may not have seen its broken streams end. */
    sf_status status = !valid ? sf_fail(SF_DENIED, "the token is unknown, used or another's")
                       : session->stream_count == SF_COUNT(session->tokens)
                           ? sf_fail(SF_UNREACHABLE, "the session has too many streams")
                           : sf_descriptors_take(server, session->credential->tenant, 1,
                                                 session->stream_count == 0);
    if (status == SF_OK) {
        session->stream_count++;
        add_connection(connection, session);
        connection->beat_seconds = session->beat_seconds;
    }
    sf_unlock(&server->monitor);
    return valid ? status : sf_complain(connection, SF_TROUBLE_TOKEN, status);
}

void sf_session_leave(struct sf_connection *connection)
{
    struct sf_server *server = connection->server;
    sf_lock(&server->monitor);
    sf_descriptors_give(server, connection->session->credential->tenant, 1);
    if (--connection->session->stream_count == 0)
        sf_notify(&server->monitor);
    LIST_REMOVE(connection, in_session);
    connection->session = NULL;
    sf_unlock(&server->monitor);
}
