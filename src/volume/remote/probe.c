/*
 * Brief questions that must not wait: how busy the server is, and a segment's time. Each probe has
 * a session of its own. On the volume's, it would wait behind a seal, and giving up on an answer
 * would end the transfers.
 */
#include "net/tls.h"
#include "volume/remote/client.h"

#define WRITERS_PATIENCE_SECONDS 1.0
/* A stamp gets longer, since a job whose heartbeats do not arrive loses its run. */
#define STAMP_PATIENCE_SECONDS 3.0
#define PAUSE_SECONDS 5.0

/* Unlike sf_frame_ask(), it does not sit through a server's being at work. */
static sf_status ask_briefly(struct sf_channel *channel, struct sf_encoder *out,
                             struct sf_frame *reply)
{
    SF_TRY(sf_frame_send(channel, out));
    double deadline = sf_now_seconds() + channel->silence_seconds;
    do
        SF_TRY(sf_frame_receive(channel, reply));
    while (reply->type == SF_FRAME_WAIT && sf_now_seconds() < deadline);
    if (reply->type == SF_FRAME_WAIT)
        return sf_fail(SF_UNREACHABLE, "the server is too busy to answer. Check its drive");
    return sf_frame_outcome(reply);
}

static sf_status connect_probe(struct sf_remote *remote, struct sf_channel *channel,
                               double patience_seconds)
{
    if (channel->open && !sf_channel_stirs(channel, 0))
        return SF_OK;
    sf_channel_close(channel);
    sf_lock(&remote->monitor);
    union sf_address address = remote->welcome.address;
    sf_unlock(&remote->monitor);
    SF_TRY(sf_channel_connect(channel, &address, patience_seconds));
    SF_TRY(sf_tls_connect(channel, &remote->settings.key));
    SF_TRY(sf_session_check_owner(remote, channel));
    struct sf_frame reply;
    struct sf_encoder out = sf_session_hello(remote, false, (struct sf_token){{0}});
    sf_status status = ask_briefly(channel, &out, &reply);
    /* "Not found" would be taken to be about a segment. */
    return status == SF_NOT_FOUND ? SF_IO : status;
}

static sf_status ask_for_count(struct sf_remote *remote, uint32_t *count)
{
    SF_TRY(connect_probe(remote, &remote->load_probe.channel, WRITERS_PATIENCE_SECONDS));
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(SF_FRAME_WRITERS);
    SF_TRY(ask_briefly(&remote->load_probe.channel, &out, &reply));
    *count = sf_get_u32(&reply.in);
    return sf_frame_check(&reply);
}

uint32_t sf_probe_other_writers(struct sf_volume *volume)
{
    struct sf_remote *remote = (struct sf_remote *)volume;
    struct sf_probe *probe = &remote->load_probe;
    uint32_t count = 0;
    pthread_mutex_lock(&probe->lock);
    sf_status status = sf_now_seconds() < probe->ask_at ? SF_OK : ask_for_count(remote, &count);
    if (status != SF_OK) {
        sf_channel_close(&probe->channel);
        probe->ask_at = sf_now_seconds() + PAUSE_SECONDS;
    }
    pthread_mutex_unlock(&probe->lock);
    return status == SF_OK ? count : 0;
}

static sf_status ask_for_stamp(struct sf_channel *channel, const char *name, bool renew,
                               int64_t *time_ms)
{
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(SF_FRAME_STAMP);
    sf_put_text(&out, name);
    sf_put_u32(&out, renew);
    SF_TRY(ask_briefly(channel, &out, &reply));
    uint64_t time = sf_get_u64(&reply.in);
    /* Callers subtract one time from another. */
    reply.in.failed |= time > INT64_MAX;
    SF_TRY(sf_frame_check(&reply));
    *time_ms = (int64_t)time;
    return SF_OK;
}

sf_status sf_probe_stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms)
{
    struct sf_remote *remote = (struct sf_remote *)volume;
    struct sf_probe *probe = &remote->stamp_probe;
    pthread_mutex_lock(&probe->lock);
    sf_status status = connect_probe(remote, &probe->channel, STAMP_PATIENCE_SECONDS);
    bool connected = status == SF_OK;
    if (connected)
        status = ask_for_stamp(&probe->channel, name, renew, time_ms);
    if (!connected || status == SF_UNREACHABLE)
        sf_channel_close(&probe->channel);
    pthread_mutex_unlock(&probe->lock);
    return status;
}
