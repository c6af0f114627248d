/*
 * The thread that accepts connections, bounds their number, and tells waiting clients that they are
 * not forgotten.
 */
#include "base/log.h"
#include "server/state.h"

#include <poll.h>

#define TICK_SECONDS 0.05
#define MAX_HANDSHAKE_SECONDS 10.0
/*
 * A stranger, that is a connection with no session yet, gets this long for its handshake. So a
 * flood evicts only itself.
 */
#define STRANGERS_GRACE_SECONDS 1.0

void sf_connection_break(struct sf_connection *connection)
{
    connection->broken = true;
    if (!connection->finished)
        sf_channel_break(&connection->channel);
}

sf_status sf_descriptors_take(struct sf_server *server, struct sf_tenant *tenant, size_t count,
                              bool needed)
{
    size_t limit = needed ? server->max_descriptors : server->max_descriptors / 2;
    if (server->descriptors + count > limit ||
        tenant->descriptors + count > sf_tenant_share(&server->tenants, limit)) {
        server->metrics.troubles[SF_TROUBLE_OVERLOAD]++;
        sf_warn_once("running short of file descriptors, so clients slow down or wait. Raise "
                     "`ulimit -n` and --max-open");
        return sf_fail(SF_UNREACHABLE,
                       "the server has no room for more connections or files of tenant %s; raise "
                       "its `ulimit -n` and --max-open",
                       tenant->name);
    }
    server->descriptors += count;
    tenant->descriptors += count;
    return SF_OK;
}

void sf_descriptors_give(struct sf_server *server, struct sf_tenant *tenant, size_t count)
{
    server->descriptors -= count;
    tenant->descriptors -= count;
}

static void *run_connection(void *context)
{
    struct sf_connection *connection = context;
    (connection->for_http ? sf_http_serve : sf_connection_serve)(connection);
    sf_lock(&connection->server->monitor);
    sf_channel_close(&connection->channel);
    connection->finished = true;
    sf_unlock(&connection->server->monitor);
    return NULL;
}

static void free_connection(struct sf_connection *connection)
{
    sf_channel_close(&connection->channel);
    pthread_mutex_destroy(&connection->lending);
    free(connection);
}

/* The caller holds the monitor. */
static void weed_strangers(struct sf_server *server)
{
    for (struct sf_connection **link = &server->strangers, *at; (at = *link);) {
        if (at->session || at->finished)
            *link = at->next_stranger;
        else
            link = &at->next_stranger;
    }
}

/* The caller holds the monitor. When there are too many strangers, the oldest makes way. */
static bool make_room(struct sf_server *server)
{
    struct sf_connection *oldest = NULL;
    size_t count = 0;
    weed_strangers(server);
    for (struct sf_connection *at = server->strangers; at; at = at->next_stranger) {
        count++;
        oldest = at->broken ? oldest : at;
    }
    if (count >= server->max_strangers && oldest &&
        sf_now_seconds() - oldest->opened_at > STRANGERS_GRACE_SECONDS) {
        server->metrics.troubles[SF_TROUBLE_OVERLOAD]++;
        sf_connection_break(oldest);
    }
    return count < server->max_strangers;
}

/* False if the connection must wait in the kernel's queue. */
static bool admit(struct sf_server *server, int listener)
{
    sf_lock(&server->monitor);
    bool room = make_room(server);
    sf_unlock(&server->monitor);
    struct sf_connection *connection = room ? sf_allocate(1, sizeof *connection) : NULL;
    if (!connection)
        return false;
    socklen_t size = sizeof connection->peer;
    int fd = accept4(listener, &connection->peer.any, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) {
        free(connection);
        return false;
    }
    connection->server = server;
    connection->for_http = listener == server->metrics_fd;
    connection->opened_at = sf_now_seconds();
    pthread_mutex_init(&connection->lending, NULL);
    sf_channel_adopt(&connection->channel, fd, server->timeout_seconds);
    connection->channel.silence_seconds =
        sf_earlier(server->timeout_seconds, MAX_HANDSHAKE_SECONDS);

    /* The thread cannot join a session before it is in the list, since that takes the monitor. */
    sf_lock(&server->monitor);
    sf_status status =
        sf_thread_start_small(&connection->thread, "sf-serve", run_connection, connection);
    if (status == SF_OK) {
        connection->next = server->connections;
        connection->next_stranger = server->strangers;
        server->connections = server->strangers = connection;
    }
    sf_unlock(&server->monitor);
    if (status != SF_OK) {
        (void)sf_complain(connection, SF_TROUBLE_OVERLOAD, status);
        free_connection(connection);
    }
    return status == SF_OK;
}

/* It never waits: a client that leaves even these unread is gone. */
static void beat(struct sf_connection *connection, double now)
{
    pthread_mutex_lock(&connection->lending);
    if (connection->beat_at != 0 && now >= connection->beat_at) {
        double silence = connection->channel.silence_seconds;
        connection->channel.silence_seconds = 0;
        if (sf_frame_send_bare(&connection->channel, SF_FRAME_WAIT) != SF_OK)
            sf_connection_break(connection);
        connection->channel.silence_seconds = silence;
        connection->beat_at = now + connection->beat_seconds;
    }
    pthread_mutex_unlock(&connection->lending);
}

/* Returns whether any connection is left. */
static bool make_rounds(struct sf_server *server)
{
    struct sf_connection *finished = NULL;
    double now = sf_now_seconds();
    sf_lock(&server->monitor);
    weed_strangers(server);
    for (struct sf_connection **link = &server->connections, *at; (at = *link);) {
        if (at->finished) {
            *link = at->next;
            at->next = finished;
            finished = at;
            continue;
        }
        if (server->stopping)
            sf_connection_break(at);
        else if (!at->broken)
            beat(at, now);
        link = &at->next;
    }
    bool any = server->connections != NULL;
    sf_unlock(&server->monitor);
    for (struct sf_connection *next; finished; finished = next) {
        next = finished->next;
        pthread_join(finished->thread, NULL);
        free_connection(finished);
    }
    return any;
}

void *sf_acceptor_run(void *context)
{
    struct sf_server *server = context;
    while (!server->stopping) {
        for (double until = sf_now_seconds() + TICK_SECONDS; sf_now_seconds() < until;) {
            struct pollfd doors[] = {{server->listen_fd, POLLIN, 0},
                                     {server->metrics_fd, POLLIN, 0}};
            poll(doors, SF_COUNT(doors), (int)(TICK_SECONDS * 1000));
            for (size_t i = 0; i < SF_COUNT(doors); i++)
                if (doors[i].revents && !admit(server, doors[i].fd))
                    sf_sleep(0.0005);
        }
        make_rounds(server);
    }
    while (make_rounds(server))
        sf_sleep(0.001);
    return NULL;
}
