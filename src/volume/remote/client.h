/*
 * The parts of a remote volume.
 *
 *   operations.c  the volume's table; all but I/O goes over the session
 *   session.c     the control connection, made again after a break
 *   batches.c     requests that name many segments each
 *   queue.c       cuts I/O into pieces, which the streams' threads take as they come free
 *   stream.c      one data connection, and its queue pair
 *   payload.c     one piece over one stream
 *   route.c       which way the bytes go, and why
 *   probe.c       brief questions that must not wait: how busy the server is, and stamps
 */
#pragma once

#include "base/system.h"
#include "net/cipher.h"
#include "net/routes.h"
#include "volume/remote/settings.h"

/* Small enough for the usual `ulimit -l` of 8 MiB. */
#define SF_BOUNCE_BYTES (2 * SF_MIB)
enum { SF_REASON_BYTES = 320 };

/* What the server said when the session began. */
struct sf_welcome {
    uint64_t generation; /* counts sessions; handles and streams belong to one */
    union sf_address address;
    struct sf_token session;
    uint64_t capacity_bytes;
    uint32_t traffic_class;
    bool plain_data;
    bool everywhere; /* its TCP port is open on its RDMA addresses too */
};

struct sf_remote_segment {
    struct sf_segment base;
    bool unsealed; /* created here, and not known to be sealed */
    bool replaces;
    uint64_t created_bytes; /* which the server may have still, or again, after a shorten() */

    /* Under the monitor. */
    uint64_t generation, handle;
    struct sf_transfer *written; /* and acknowledged: what a later session must find there */
    size_t written_count, written_capacity;
    struct sf_error failure; /* that ended all work on it */
};

struct sf_stream {
    struct sf_remote *remote;
    pthread_t thread;
    struct sf_channel channel;
    uint64_t generation;
    struct sf_queue_pair *pair; /* or NULL: the payload goes over the channel */
    struct sf_route *route;     /* of the pair */
    struct sf_cipher cipher;    /* open if a pair's payload would be encrypted */
    double spoke_at;            /* on the channel, during an RDMA transfer */
    bool behind;                /* more pieces were waiting when it finished its last */
    struct sf_region staging;   /* for GPU memory that the stream cannot reach */
};

struct sf_piece_of_io {
    struct sf_remote_segment *segment;
    struct sf_transfer transfer;
    bool write, through_host;
    uint8_t *data;
    struct sf_region *region; /* or NULL */
};

struct sf_probe {
    pthread_mutex_t lock; /* taken before the monitor */
    struct sf_channel channel;
    double ask_at; /* no sooner, after a failure */
};

struct sf_remote {
    struct sf_volume base;
    struct sf_remote_settings settings;
    enum sf_volume_mode mode;
    const struct sf_nic_ops *nic; /* or NULL */
    struct sf_region bounce; /* for ciphertext and unregistered memory; a part for each stream */
    struct sf_probe load_probe, stamp_probe; /* two, so that a slow stamp holds up no step */
    atomic_bool lacks_batches;               /* the server is of a release that knows none */

    pthread_mutex_t turn; /* taken before the monitor; guards the next four */
    struct sf_channel control;
    struct sf_error connect_failure;
    double connect_failed_at;
    bool dialled; /* something listened, at the latest try */

    struct sf_monitor monitor;
    struct sf_welcome welcome;
    struct sf_routes routes;
    const struct sf_device *gpu;        /* that the routes' closeness is to, or NULL */
    const struct sf_nic_domain *domain; /* of the latest queue pair, or NULL */
    char why_tcp[SF_REASON_BYTES], gpu_way[SF_REASON_BYTES];
    uint64_t gpu_refused_bytes; /* the least that a NIC has refused, or 0 */
    unsigned gpu_failures;      /* in a row, of pieces that then went through the host */
    bool route_announced, troubled;
    struct sf_remote_job *first, *last;
    struct sf_stream streams[SF_MAX_STREAMS];
    size_t stream_count, stream_limit;
    size_t width;    /* how many streams may take pieces: more while the server has slots free */
    double widen_at; /* no sooner, after a stream could not connect */
    bool stopping;
};

/* ---- session.c ---- */

typedef sf_status (*sf_request)(struct sf_remote *remote, void *context);

/* Runs `request` with the control connection to itself, connecting first if need be. */
sf_status sf_session_try(struct sf_remote *remote, sf_request request, void *context);

/* The same, again and again while the server is unreachable and there is patience left. */
sf_status sf_session_call(struct sf_remote *remote, sf_request request, void *context);

/* Call it after each try. `give_up_at` starts as 0. It pauses before it says to try again. */
bool sf_session_should_retry(struct sf_remote *remote, sf_status status, double started_at,
                             double *give_up_at);

/* For requests. This one gives the segment a handle in the present session. */
sf_status sf_session_revive(struct sf_remote *remote, struct sf_remote_segment *segment);
sf_status sf_session_adopt(struct sf_remote *remote, struct sf_remote_segment *segment,
                           struct sf_frame *reply);
sf_status sf_session_token(struct sf_remote *remote, void *token);

/* Makes the control connection, up to its first frame. */
sf_status sf_session_reach(struct sf_remote *remote, union sf_address *reached);

/* Joins the bodies of the MOREs that answer a request, up to its OK. */
sf_status sf_session_collect(struct sf_remote *remote, struct sf_encoder *listing);
/* Has the server make it as long as it is here. */
sf_status sf_session_shorten(struct sf_remote *remote, const struct sf_remote_segment *segment,
                             uint64_t handle);

/* With no key, SF_DENIED for another user's server. The server must have answered on `channel`. */
sf_status sf_session_check_owner(const struct sf_remote *remote, struct sf_channel *channel);

struct sf_encoder sf_session_hello(const struct sf_remote *remote, bool create,
                                   struct sf_token replaced);

/* ---- batches.c: as the volume's table has them ---- */

sf_status sf_batches_remove(struct sf_volume *volume, const struct sf_name_text *names,
                            size_t count);
sf_status sf_batches_look_up(struct sf_volume *volume, struct sf_lookup *lookups, size_t count,
                             bool read);

/* ---- probe.c ---- */

uint32_t sf_probe_other_writers(struct sf_volume *volume);
sf_status sf_probe_stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms);

/* ---- queue.c ---- */

/* Connects the first stream, so that the route is known. */
sf_status sf_queue_start(struct sf_remote *remote);
void sf_queue_submit(struct sf_segment *segment, struct sf_io *io);
/* At each grant. */
void sf_queue_pace(struct sf_stream *stream, bool server_crowded);
void sf_queue_stop(struct sf_remote *remote);

/* ---- stream.c ---- */

/*
 * The caller holds the monitor. Whether to connect before taking a piece, which a failure would
 * hold up. The first stream takes its piece anyway, since one of them must see an outage through.
 */
bool sf_stream_should_connect(struct sf_stream *stream);

/* Leaves the stream connected in the session that `handle` is of; anew if `segment` is NULL. */
sf_status sf_stream_ready(struct sf_stream *stream, struct sf_remote_segment *segment,
                          uint64_t *handle);
void sf_stream_disconnect(struct sf_stream *stream);

/* ---- payload.c ---- */

/* One try. SF_UNSUPPORTED means that the queue pair failed. */
sf_status sf_payload_move(struct sf_stream *stream, uint64_t handle, struct sf_piece_of_io *piece);

/* ---- route.c; these take the monitor ---- */

/* For a new session, with the server's RDMA addresses, or its reason for having none. */
void sf_route_plan(struct sf_remote *remote, const struct sf_welcome *welcome,
                   const union sf_address *addresses, size_t count, const char *why_none);

/* Gives the stream's route this thread's failure, and takes the stream off it. */
void sf_route_blame(struct sf_stream *stream);

/* After a piece of bulk memory has moved. */
void sf_route_note_use(struct sf_stream *stream, const struct sf_region *region);

/* Notes that GPU memory has moved. `failure` is why it had to go through the host, or NULL. */
void sf_route_note_gpudirect(struct sf_remote *remote, const char *failure);

bool sf_route_reaches(struct sf_volume *volume, struct sf_region *region);
void sf_route_describe(struct sf_volume *volume, struct sf_stats *stats);
