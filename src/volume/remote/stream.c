/* One data connection, and its queue pair. */
#include "net/tls.h"
#include "volume/remote/client.h"

/* Short, so that a fabric that does not connect delays the fall back to TCP little. */
#define MAX_CONNECT_SECONDS 5.0

struct ticket {
    struct sf_remote_segment *segment;
    struct sf_welcome welcome;
    struct sf_token token;
    uint64_t handle;
};

static sf_status request_ticket(struct sf_remote *remote, void *context)
{
    struct ticket *ticket = context;
    if (ticket->segment) {
        SF_TRY(sf_session_revive(remote, ticket->segment));
        ticket->handle = ticket->segment->handle;
    }
    ticket->welcome = remote->welcome;
    return sf_session_token(remote, &ticket->token);
}

void sf_stream_disconnect(struct sf_stream *stream)
{
    struct sf_remote *remote = stream->remote;
    if (stream->pair)
        remote->nic->close(stream->pair);
    stream->pair = NULL;
    sf_cipher_close(&stream->cipher);
    sf_lock(&remote->monitor);
    if (stream->route && stream->generation == remote->welcome.generation)
        stream->route->streams--;
    sf_unlock(&remote->monitor);
    stream->route = NULL;
    sf_channel_close(&stream->channel);
}

static sf_status attach(struct sf_stream *stream, const struct sf_nic_path *path)
{
    struct sf_remote *remote = stream->remote;
    struct sf_frame reply;
    struct sf_encoder out =
        sf_frame_begin(stream->cipher.context ? SF_FRAME_ATTACH_ENCRYPTED : SF_FRAME_ATTACH);
    SF_TRY(sf_frame_ask(&stream->channel, &out, &reply));
    struct sf_token token = sf_get_token(&reply.in);
    SF_TRY(sf_frame_check(&reply));
    SF_TRY(remote->nic->connect(path, token, &stream->pair));
    /*
     * The bounce buffer is registered first, so that however little memory may be locked, a stream
     * that connects can work.
     */
    struct sf_nic_window window;
    sf_status status =
        sf_nic_window(stream->pair->domain, &remote->bounce, remote->bounce.data, &window);
    if (status != SF_OK) {
        remote->nic->close(stream->pair);
        stream->pair = NULL;
    }
    return status;
}

static bool take_route(struct sf_stream *stream, struct sf_nic_path *path)
{
    struct sf_remote *remote = stream->remote;
    const struct sf_remote_settings *settings = &remote->settings;
    sf_lock(&remote->monitor);
    if (stream->generation == remote->welcome.generation)
        stream->route = sf_routes_take(&remote->routes, sf_now_seconds(),
                                       settings->transport == SF_TRANSPORT_RDMA);
    if (stream->route)
        *path = (struct sf_nic_path){
            .from = stream->route->from.address,
            .to = stream->route->to,
            .traffic_class = settings->traffic_class == SF_NO_TRAFFIC_CLASS
                                 ? remote->welcome.traffic_class
                                 : (uint32_t)settings->traffic_class,
            .connect_seconds = sf_earlier(settings->silence_seconds, MAX_CONNECT_SECONDS),
            .silence_seconds = settings->silence_seconds,
        };
    sf_unlock(&remote->monitor);
    return stream->route;
}

static sf_status find_queue_pair(struct sf_stream *stream, size_t route_count)
{
    struct sf_remote *remote = stream->remote;
    struct sf_nic_path path;
    /* The other streams try the routes that there is no time for. */
    double deadline = sf_now_seconds() + MAX_CONNECT_SECONDS;
    bool forced = remote->settings.transport == SF_TRANSPORT_RDMA;
    for (size_t tries = 0;
         !stream->pair && tries < route_count &&
         (forced || tries < 2 || sf_now_seconds() < deadline) && take_route(stream, &path);
         tries++) {
        sf_status status = attach(stream, &path);
        if (status == SF_UNSUPPORTED)
            sf_route_blame(stream);
        else
            SF_TRY(status);
    }
    sf_lock(&remote->monitor);
    if (stream->pair)
        remote->domain = stream->pair->domain;
    sf_status status = stream->pair || !forced
                           ? SF_OK
                           : sf_fail(SF_UNSUPPORTED, "%s%s", remote->why_tcp,
                                     remote->settings.forced_by_user
                                         ? ". Run `stillframe doctor` on the location, or unset "
                                           "STILLFRAME_TRANSPORT=rdma"
                                         : "");
    sf_unlock(&remote->monitor);
    return status;
}

static sf_status join(struct sf_stream *stream, const struct ticket *ticket)
{
    struct sf_remote *remote = stream->remote;
    sf_lock(&remote->monitor);
    size_t route_count = remote->routes.count;
    sf_unlock(&remote->monitor);
    stream->generation = ticket->welcome.generation;
    SF_TRY(sf_channel_connect(&stream->channel, &ticket->welcome.address,
                              remote->settings.silence_seconds));
    if (remote->settings.in_background)
        sf_channel_set_traffic_class(&stream->channel, (uint8_t)remote->settings.traffic_class);
    /* Under RDMA the channel carries the keys to the server's slots. */
    if (!ticket->welcome.plain_data || route_count > 0)
        SF_TRY(sf_tls_connect(&stream->channel, &remote->settings.key));
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(SF_FRAME_JOIN);
    sf_put_token(&out, ticket->welcome.session);
    sf_put_token(&out, ticket->token);
    SF_TRY(sf_frame_ask(&stream->channel, &out, &reply));
    SF_TRY(sf_session_check_owner(remote, &stream->channel));
    if (!ticket->welcome.plain_data && route_count > 0)
        SF_TRY(sf_cipher_open(&stream->cipher, &stream->channel));
    return find_queue_pair(stream, route_count);
}

bool sf_stream_should_connect(struct sf_stream *stream)
{
    const struct sf_remote *remote = stream->remote;
    bool first = stream == remote->streams;
    if (!stream->channel.open || stream->generation != remote->welcome.generation ||
        sf_channel_stirs(&stream->channel, 0))
        return !first;
    return sf_routes_have_better(&remote->routes, stream->route, sf_now_seconds(),
                                 first && remote->stream_limit > 1);
}

sf_status sf_stream_ready(struct sf_stream *stream, struct sf_remote_segment *segment,
                          uint64_t *handle)
{
    struct sf_remote *remote = stream->remote;
    bool connected = stream->channel.open && !sf_channel_stirs(&stream->channel, 0);
    sf_lock(&remote->monitor);
    sf_status status = segment ? sf_error_raise(&segment->failure) : SF_OK;
    connected &= stream->generation == remote->welcome.generation;
    bool ready = connected && segment && segment->generation == stream->generation;
    *handle = segment ? segment->handle : 0;
    sf_unlock(&remote->monitor);
    if (status != SF_OK || ready)
        return status;

    struct ticket ticket = {.segment = segment};
    sf_stream_disconnect(stream);
    SF_TRY(sf_session_try(remote, request_ticket, &ticket));
    *handle = ticket.handle;
    status = join(stream, &ticket);
    if (status != SF_OK)
        sf_stream_disconnect(stream);
    /* The session was sound a moment ago, so it has ended since. */
    return status == SF_DENIED ? SF_UNREACHABLE : status;
}
