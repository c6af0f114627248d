/* A stream takes its next piece when it is done with the last, so a slow path gets fewer. */
#include "base/log.h"
#include "volume/remote/client.h"

#define FIRST_PAUSE_SECONDS 0.05
enum { FIRST_TRIES = 4 };

struct sf_remote_job {
    struct sf_io *io;
    size_t cut_bytes, pieces_out;
    struct sf_error error;
    struct sf_remote_job *next;
};

static sf_status remember_written(struct sf_stream *stream, const struct sf_piece_of_io *piece)
{
    struct sf_remote_segment *segment = piece->segment;
    sf_lock(&stream->remote->monitor);
    sf_status status = segment->generation != stream->generation
                           ? sf_fail(SF_UNREACHABLE, "the session ended")
                           : sf_grow(&segment->written, segment->written_count,
                                     &segment->written_capacity, sizeof *segment->written);
    if (status == SF_OK)
        segment->written[segment->written_count++] = piece->transfer;
    sf_unlock(&stream->remote->monitor);
    return status;
}

static sf_status move_piece(struct sf_stream *stream, struct sf_piece_of_io *piece,
                            bool *by_gpudirect)
{
    uint64_t handle;
    SF_TRY(sf_stream_ready(stream, piece->segment, &handle));
    sf_status status = sf_payload_move(stream, handle, piece);
    *by_gpudirect = stream->pair && !stream->cipher.context && piece->region &&
                    piece->region->on_device && !piece->through_host;
    if (status == SF_UNSUPPORTED && stream->pair && !*by_gpudirect)
        sf_route_blame(stream);
    /* After any failure the server may be waiting, and a queue pair may still be at work. */
    if (status != SF_OK) {
        sf_stream_disconnect(stream);
        return status;
    }
    sf_route_note_use(stream, piece->region);
    return piece->write ? remember_written(stream, piece) : SF_OK;
}

/* Under ACS or an IOMMU, a NIC may register GPU memory and then fail to reach it. */
static sf_status try_piece(struct sf_stream *stream, struct sf_piece_of_io *piece)
{
    bool by_gpudirect = false;
    sf_status status = move_piece(stream, piece, &by_gpudirect);
    if (by_gpudirect && status == SF_OK)
        sf_route_note_gpudirect(stream->remote, NULL);
    if (!by_gpudirect || (status != SF_UNSUPPORTED && status != SF_UNREACHABLE))
        return status;
    char failure[SF_REASON_BYTES];
    snprintf(failure, sizeof failure, "%s", sf_error_message());
    uint64_t generation = stream->generation;
    piece->through_host = true;
    status = move_piece(stream, piece, &by_gpudirect);
    if (status == SF_OK && stream->pair && stream->generation == generation)
        sf_route_note_gpudirect(stream->remote, failure);
    return status;
}

static sf_status raise_failure(struct sf_remote *remote, const struct sf_remote_segment *segment)
{
    sf_lock(&remote->monitor);
    sf_status status = sf_error_raise(&segment->failure);
    sf_unlock(&remote->monitor);
    return status;
}

static sf_status carry(struct sf_stream *stream, struct sf_piece_of_io *piece)
{
    struct sf_remote *remote = stream->remote;
    sf_status status;
    double started_at, give_up_at = 0;
    size_t other_routes = SF_MAX_NICS;
    do {
        SF_TRY(raise_failure(remote, piece->segment));
        started_at = sf_now_seconds();
        status = try_piece(stream, piece);
        /* A route that fails is no outage while there is another, or TCP. */
        while (status == SF_UNSUPPORTED && remote->settings.transport == SF_TRANSPORT_AUTO &&
               other_routes > 0) {
            other_routes--;
            status = try_piece(stream, piece);
        }
        if (status == SF_UNSUPPORTED)
            status = SF_UNREACHABLE;
    } while (sf_session_should_retry(remote, status, started_at, &give_up_at));

    /* The pieces behind this one must not each wait as long again. */
    if (status == SF_UNREACHABLE || status == SF_LOST) {
        sf_lock(&remote->monitor);
        sf_error_keep(&piece->segment->failure, status);
        sf_unlock(&remote->monitor);
    }
    return status;
}

static sf_status work_on(struct sf_stream *stream, const struct sf_io *io, size_t skip, size_t size)
{
    struct sf_piece_of_io piece = {
        .segment = io->target,
        .transfer = {.offset = io->offset + skip, .size = (uint32_t)size, .verified = io->verified},
        .write = io->write,
        .data = io->data + skip,
        .region = io->region,
    };
    if (io->write && io->digests)
        memcpy(piece.transfer.digests, io->digests + skip / SF_SPAN_BYTES,
               sf_divide_up(size, SF_SPAN_BYTES) * sizeof *io->digests);
    else if (io->write)
        sf_transfer_digest(&piece.transfer, piece.data);
    return carry(stream, &piece);
}

static void *run_stream(void *context);

/* The caller holds the monitor. While one stream runs, failing to add another is no error. */
static sf_status add_stream(struct sf_remote *remote)
{
    struct sf_stream *stream = &remote->streams[remote->stream_count];
    stream->remote = remote;
    SF_TRY(sf_thread_start_small(&stream->thread, "sf-stream", run_stream, stream));
    remote->stream_count++;
    return SF_OK;
}

static void find_takers(struct sf_remote *remote)
{
    if (!remote->first)
        return;
    while (remote->stream_count < remote->width && add_stream(remote) == SF_OK)
        continue;
    sf_notify(&remote->monitor);
}

/* When many clients start together, the first grants come before the server sees the crowd. */
void sf_queue_pace(struct sf_stream *stream, bool server_crowded)
{
    struct sf_remote *remote = stream->remote;
    sf_lock(&remote->monitor);
    if (server_crowded && remote->width > 1) {
        remote->width--;
    } else if (!server_crowded && stream->behind && remote->first &&
               remote->width < remote->stream_limit && sf_now_seconds() >= remote->widen_at) {
        remote->width++;
        find_takers(remote);
    }
    sf_unlock(&remote->monitor);
}

/* The caller holds the monitor. */
static void take_piece(struct sf_stream *stream)
{
    struct sf_remote *remote = stream->remote;
    struct sf_remote_job *job = remote->first;
    struct sf_io *io = job->io;
    size_t skip = job->cut_bytes;
    size_t size = sf_min(SF_SLOT_BYTES, io->size - skip);
    job->pieces_out++;
    if ((job->cut_bytes += size) == io->size)
        remote->first = job->next;
    sf_status status = sf_error_raise(&job->error);
    sf_unlock(&remote->monitor);
    if (status == SF_OK)
        status = work_on(stream, io, skip, size);

    sf_lock(&remote->monitor);
    stream->behind = remote->first != NULL;
    sf_error_keep(&job->error, status);
    if (--job->pieces_out > 0 || job->cut_bytes < io->size)
        return;
    sf_unlock(&remote->monitor);
    io->done(io, sf_error_raise(&job->error));
    free(job);
    sf_lock(&remote->monitor);
}

/* The caller holds the monitor. Returns whether the stream may now take a piece. */
static bool get_connected(struct sf_stream *stream)
{
    struct sf_remote *remote = stream->remote;
    size_t number = (size_t)(stream - remote->streams);
    if (!sf_stream_should_connect(stream))
        return true;
    uint64_t unused;
    sf_unlock(&remote->monitor);
    sf_status status = sf_stream_ready(stream, NULL, &unused);
    sf_lock(&remote->monitor);
    if (status != SF_OK && number > 0) {
        remote->width = sf_min(remote->width, number);
        remote->widen_at = sf_now_seconds() + remote->settings.silence_seconds;
    }
    return (status == SF_OK || number == 0) && remote->first;
}

static void *run_stream(void *context)
{
    struct sf_stream *stream = context;
    struct sf_remote *remote = stream->remote;
    sf_lock(&remote->monitor);
    while (!remote->stopping) {
        if (!remote->first || (size_t)(stream - remote->streams) >= remote->width)
            sf_await(&remote->monitor);
        else if (get_connected(stream))
            take_piece(stream);
    }
    sf_unlock(&remote->monitor);
    return NULL;
}

void sf_queue_submit(struct sf_segment *segment, struct sf_io *io)
{
    struct sf_remote *remote = (struct sf_remote *)segment->volume;
    struct sf_remote_job *job = sf_allocate(1, sizeof *job);
    if (!job) {
        io->done(io, sf_fail_memory());
        return;
    }
    io->target = segment;
    job->io = io;
    sf_lock(&remote->monitor);
    *(remote->first ? &remote->last->next : &remote->first) = job;
    remote->last = job;
    find_takers(remote);
    sf_unlock(&remote->monitor);
}

/*
 * A refusal or silence fails at once, since the address may be wrong. But a crowded server hangs up
 * on some, and one rank in thousands must not end the job for that.
 */
static sf_status connect_first(struct sf_remote *remote)
{
    for (int tries = 1;; tries++) {
        uint64_t unused;
        double started_at = sf_now_seconds();
        sf_status status = sf_stream_ready(&remote->streams[0], NULL, &unused);
        if (status != SF_UNREACHABLE || !remote->dialled || tries == FIRST_TRIES ||
            sf_now_seconds() - started_at >= remote->settings.silence_seconds)
            return status;
        if (tries == 1 && !remote->settings.in_background)
            sf_warn("cannot reach %s yet: %s. Trying again", remote->base.location,
                    sf_error_message());
        sf_sleep(FIRST_PAUSE_SECONDS * tries * (1 + sf_random_share()));
    }
}

sf_status sf_queue_start(struct sf_remote *remote)
{
    remote->streams[0].remote = remote;
    SF_TRY(connect_first(remote));
    sf_lock(&remote->monitor);
    sf_status status = add_stream(remote);
    sf_unlock(&remote->monitor);
    return status;
}

void sf_queue_stop(struct sf_remote *remote)
{
    sf_announce(&remote->monitor, &remote->stopping);
    for (size_t i = 0; i < remote->stream_count; i++)
        pthread_join(remote->streams[i].thread, NULL);
    for (size_t i = 0; i < SF_MAX_STREAMS && remote->streams[i].remote; i++) {
        sf_stream_disconnect(&remote->streams[i]);
        sf_region_close(&remote->streams[i].staging);
    }
}
