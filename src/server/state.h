/*
 * The parts of a server. Each connection has a thread, which blocks on its socket and on the drive.
 *
 *   server.c      starting, draining and stopping
 *   acceptor.c    the thread that accepts connections, and bounds their number
 *   connection.c  a connection's handshake, and its replies
 *   session.c     a control connection: one client's run, and the streams that join it
 *   requests.c    what a control connection may ask
 *   handles.c     a session's open segments
 *   transfer.c    a data connection
 *   rdma.c        the listeners for queue pairs
 *   scrub.c       the thread that checks and repairs the drives
 *   privacy.c     the modes of what is stored
 *   metrics.c, http.c
 */
#pragma once

#include "base/system.h"
#include "net/cipher.h"
#include "net/nic.h"
#include "server/fair_queue.h"
#include "server/metrics.h"
#include "server/scrub.h"
#include "server/server.h"
#include "server/slots.h"
#include "server/writers.h"

#include "volume/volume.h"

#include <sys/queue.h>

enum { SF_MAX_HANDLES = 4096 };

struct sf_handle {
    uint64_t number; /* 0 while the control connection has it to itself */
    struct sf_segment *segment;
    bool writable, unsealed;
    size_t users; /* streams that are reading or writing it */
    struct sf_writing writing;
    struct sf_handle *next;
};

/* Under the server's monitor. */
struct sf_session {
    struct sf_token id; /* first, so that sessions sort as ids do */
    const struct sf_credential *credential;
    struct sf_volume *volume;
    struct sf_writing_run *writer;              /* its run */
    double beat_seconds;                        /* between the WAITs that its client needs */
    struct sf_token tokens[2 * SF_MAX_STREAMS]; /* zeroed when used */
    size_t tokens_made, stream_count;
    struct sf_handle *handles;
    size_t handle_count;
    uint64_t handles_made;
    struct sf_name_text *removals; /* that are put off until its client has named the rest */
    size_t removal_count, removal_capacity;
    bool saving; /* between a snapshot's first data and its commit */
    bool ending;
    double active_at;
    LIST_HEAD(, sf_connection) connections;
};

struct sf_connection {
    struct sf_server *server;
    struct sf_channel channel;
    union sf_address peer;
    pthread_t thread;
    double opened_at;
    bool for_http;
    atomic_bool broken;
    struct sf_queue_pair *pair; /* or NULL */
    struct sf_cipher cipher;    /* open if the pair's payload is encrypted */

    /* While the thread is at work, the channel is the acceptor's to send WAITs on. */
    pthread_mutex_t lending;
    double beat_at, beat_seconds; /* the first is 0 unless it is at work */

    /* Under the server's monitor. A connection with no session is a stranger. */
    struct sf_session *session;
    bool in_request, finished, awaiting_pair;
    struct sf_token pair_token;
    struct sf_queue_pair *offered;
    LIST_ENTRY(sf_connection) in_session;
    struct sf_connection *next, *next_stranger;
};

struct sf_rdma_listener {
    struct sf_server *server;
    void *handle;
    pthread_t thread;
};

struct sf_server {
    struct sf_server_options options;
    struct sf_server_facts facts;
    double timeout_seconds;
    struct sf_tenants tenants;
    struct sf_slots slots;
    struct sf_fair_queue fair_queue;
    struct sf_metrics metrics;
    struct sf_volume *store; /* its drives */
    uint64_t hardware;       /* stands for its host */
    struct sf_scrub *scrub;
    int listen_fd, metrics_fd;
    const struct sf_nic_ops *nic; /* or NULL */
    struct sf_rdma_listener listeners[SF_MAX_NICS];
    pthread_t acceptor;
    bool acceptor_started;
    size_t max_strangers, max_descriptors, descriptors_of_handle;
    atomic_bool draining, stopping;
    atomic_size_t removal_count; /* of all sessions */

    struct sf_monitor monitor;
    struct sf_connection *connections, *strangers; /* newest first; the acceptor weeds both */
    void *sessions;                                /* a tree of tsearch() */
    size_t session_count;
    struct sf_writers writers;
    size_t descriptors; /* held for tenants */
    double complained_at;
};

static inline bool sf_has_keys(const struct sf_server *server)
{
    return server->options.keys || server->options.key;
}

static inline sf_status sf_check_not_draining(const struct sf_server *server)
{
    return server->draining ? sf_fail(SF_UNREACHABLE, "the server is shutting down") : SF_OK;
}

/* ---- acceptor.c ---- */

/* Returns once the server is stopping and every connection has ended. */
void *sf_acceptor_run(void *server);

/* The callers of these hold the monitor. */
void sf_connection_break(struct sf_connection *connection);
/* Those that a client can do without are refused early, which leaves room for the others. */
sf_status sf_descriptors_take(struct sf_server *server, struct sf_tenant *tenant, size_t count,
                              bool needed);
void sf_descriptors_give(struct sf_server *server, struct sf_tenant *tenant, size_t count);

/* ---- connection.c ---- */

void sf_connection_serve(struct sf_connection *connection);

/* Until the reply, the client is told that it is not forgotten, and the channel may not be used. */
void sf_work_begin(struct sf_connection *connection);
bool sf_is_at_work(struct sf_connection *connection);

/* Sends `out` for SF_OK, or else this thread's failure. Fails if the connection should end. */
sf_status sf_reply(struct sf_connection *connection, sf_status status, struct sf_encoder *out);

/* Counts this thread's failure, logs it unless there is a flood of them, and returns `status`. */
sf_status sf_complain(struct sf_connection *connection, enum sf_trouble trouble, sf_status status);

/* With no keys, it counts and fails for a client that is not the server's own user. */
sf_status sf_check_user(struct sf_connection *connection);

/* Each counts, and fails for, a request that the protocol does not allow. */
sf_status sf_check_request(struct sf_connection *connection, const struct sf_frame *request);
sf_status sf_refuse_type(struct sf_connection *connection, const struct sf_frame *request);

/* ---- session.c. A connection that has a session, even after a failure, must end or leave it ----
 */

sf_status sf_session_begin(struct sf_connection *connection, const struct sf_credential *credential,
                           struct sf_frame *hello, struct sf_encoder *out);
sf_status sf_session_list_runs(struct sf_connection *connection,
                               const struct sf_credential *credential, struct sf_frame *request);
void sf_session_forget_removals(struct sf_connection *connection);
void sf_session_end(struct sf_connection *connection);
sf_status sf_session_make_token(struct sf_connection *connection, struct sf_token *token);

/* `credential` is NULL on a connection without TLS. */
sf_status sf_session_join(struct sf_connection *connection, const struct sf_credential *credential,
                          struct sf_frame *join);
void sf_session_leave(struct sf_connection *connection);

/* ---- handles.c ---- */

/* Leaves the segment on the drive, and closed, if it fails. */
sf_status sf_handle_add(struct sf_connection *connection, struct sf_segment *segment, bool writable,
                        uint64_t *number);

/* For the control connection: waits for the streams to finish with it, and keeps them from it. */
sf_status sf_handle_settle(struct sf_connection *connection, uint64_t number,
                           struct sf_handle **handle);
/* Lets them read it again, and write it if it is still `writable`. */
void sf_handle_restore(struct sf_connection *connection, struct sf_handle *handle, uint64_t number);
void sf_handle_remove(struct sf_connection *connection, struct sf_handle *handle);

/* Checks the request, and reads or writes the slot unless that is NULL. */
sf_status sf_handle_transfer(struct sf_connection *connection, uint64_t number, bool write,
                             const struct sf_transfer *transfer, struct sf_server_slot *slot);

/* ---- requests.c, transfer.c, http.c, metrics.c ---- */

sf_status sf_send_runs(struct sf_connection *connection);
sf_status sf_serve_control(struct sf_connection *connection, struct sf_frame *request);
sf_status sf_serve_stream(struct sf_connection *connection, struct sf_frame *request);
/* Reads and checks a WRITE, READ or CHECK, and waits for its slot. */
sf_status sf_transfer_begin(struct sf_connection *connection, struct sf_frame *request,
                            uint64_t *number, struct sf_transfer *transfer,
                            struct sf_server_slot **slot);
void sf_http_serve(struct sf_connection *connection);
void sf_metrics_write(struct sf_server *server, FILE *out);

/* ---- rdma.c ---- */

/* Fails only for an address that was asked for by name. */
sf_status sf_rdma_start(struct sf_server *server);
void sf_rdma_stop(struct sf_server *server);
sf_status sf_rdma_attach(struct sf_connection *connection, bool encrypted);
void sf_rdma_detach(struct sf_connection *connection);
