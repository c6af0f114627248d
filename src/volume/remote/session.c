/* The control connection, which is made again after a break. */
#include "base/log.h"
#include "net/owner.h"
#include "net/tls.h"
#include "volume/remote/client.h"

/* A server gets this long, even if a mirror could do without it. */
#define BRIEF_SECONDS 1.0
#define MAX_PAUSE_SECONDS 1.0
#define MAX_LISTING_BYTES (256 * SF_MIB)

static sf_status read_welcome(struct sf_remote *remote, struct sf_frame *reply,
                              struct sf_welcome welcome)
{
    struct sf_decoder *in = &reply->in;
    in->failed |= sf_get_u32(in) != SF_PROTOCOL_VERSION;
    welcome.session = sf_get_token(in);
    welcome.capacity_bytes = sf_get_u64(in);
    welcome.plain_data = sf_get_u32(in);
    welcome.everywhere = sf_get_u32(in);
    welcome.traffic_class = (uint32_t)sf_min(sf_get_u32(in), SF_NO_TRAFFIC_CLASS);
    const char *why_no_rdma = sf_get_text(in, SF_MESSAGE_BYTES);
    union sf_address addresses[SF_MAX_NICS];
    size_t count = sf_get_count(in, 1, SF_MAX_NICS);
    for (size_t i = 0; i < count; i++) {
        const char *host = sf_get_text(in, SF_HOST_BYTES);
        in->failed |= !sf_address_parse(host, (uint16_t)sf_get_u32(in), &addresses[i]);
    }
    uint64_t hardware = sf_get_u64(in);
    bool redundant = sf_get_u32(in);
    SF_TRY(sf_frame_check(reply));
    /* Set once, since others read them without a lock. */
    if (welcome.generation == 1) {
        remote->base.hardware = hardware;
        remote->base.redundant = redundant;
    }
    sf_route_plan(remote, &welcome, addresses, count, why_no_rdma);
    return SF_OK;
}

static sf_status explain_refusal(const struct sf_key *key)
{
    if (key->keyless)
        return sf_fail(
            SF_DENIED,
            "the server needs a key. Set STILLFRAME_KEY=TENANT:HEX-KEY, or STILLFRAME_KEY_FILE");
    return sf_fail(SF_DENIED,
                   "the server does not know this key of tenant %s. Check it against the server's "
                   "--keys file; if the server has none, set no key",
                   key->tenant);
}

/* The address that worked last, then the name's, then the server's other NICs', in case that one
 * died. */
static sf_status dial(struct sf_remote *remote, union sf_address *reached)
{
    union sf_address all[1 + SF_MAX_RESOLVED + SF_MAX_NICS] = {remote->welcome.address};
    size_t count = remote->welcome.generation > 0, resolved = 0;
    sf_status status = sf_host_resolve(&remote->settings.host, all + count, &resolved);
    count += resolved;
    for (size_t i = 0; remote->welcome.everywhere && i < remote->routes.count; i++) {
        all[count] = remote->routes.all[i].to;
        sf_address_set_port(&all[count++], remote->settings.host.port);
    }
    for (size_t i = 0; i < count; i++) {
        bool tried = false;
        for (size_t j = 0; j < i; j++)
            tried |= sf_address_matches(&all[i], &all[j], NULL);
        *reached = all[i];
        if (!tried && (status = sf_channel_connect(&remote->control, reached,
                                                   remote->settings.silence_seconds)) == SF_OK)
            break;
    }
    return status;
}

/* Anyone may listen on a free port, and would get the job's state, or choose what it restores. */
sf_status sf_session_check_owner(const struct sf_remote *remote, struct sf_channel *channel)
{
    return remote->settings.key.keyless ? sf_check_same_user(channel, "server") : SF_OK;
}

struct sf_encoder sf_session_hello(const struct sf_remote *remote, bool create,
                                   struct sf_token replaced)
{
    struct sf_encoder out = sf_frame_begin(SF_FRAME_HELLO);
    sf_put_u32(&out, SF_PROTOCOL_VERSION);
    sf_put_u32(&out, SF_PROTOCOL_VERSION);
    sf_put_u32(&out, create);
    sf_put_u32(&out, (uint32_t)(remote->settings.silence_seconds * 1000));
    sf_put_token(&out, replaced);
    sf_put_text(&out, remote->settings.run);
    return out;
}

sf_status sf_session_reach(struct sf_remote *remote, union sf_address *reached)
{
    const struct sf_remote_settings *settings = &remote->settings;
    sf_status status = dial(remote, reached);
    remote->dialled = status == SF_OK;
    SF_TRY(status);
    status = sf_tls_connect(&remote->control, &settings->key);
    SF_TRY(status == SF_DENIED ? explain_refusal(&settings->key) : status);
    return sf_session_check_owner(remote, &remote->control);
}

static sf_status greet(struct sf_remote *remote)
{
    struct sf_welcome welcome = {.generation = remote->welcome.generation + 1};
    SF_TRY(sf_session_reach(remote, &welcome.address));

    /*
     * The run is never created after a break, since a server whose drive is not mounted must not
     * look like a new run.
     */
    bool create = remote->mode == SF_VOLUME_CREATE && welcome.generation == 1;
    struct sf_frame reply;
    struct sf_encoder out = sf_session_hello(remote, create, remote->welcome.session);
    SF_TRY(sf_frame_ask(&remote->control, &out, &reply));
    return read_welcome(remote, &reply, welcome);
}

static sf_status connect_control(struct sf_remote *remote, double asked_at)
{
    /* A server speaks only when spoken to, so this is its hanging up on an idle session. */
    if (remote->control.open && sf_channel_stirs(&remote->control, 0))
        sf_channel_close(&remote->control);
    if (remote->control.open)
        return SF_OK;
    /* Threads that queued behind a failed try share its result, or their waits would add up. */
    if (remote->connect_failed_at > asked_at)
        return sf_error_raise(&remote->connect_failure);
    sf_status status = greet(remote);
    if (status == SF_OK)
        return SF_OK;
    sf_channel_close(&remote->control);
    /* Once the volume is open, "not found" would be taken to be about a snapshot. */
    if (remote->welcome.generation > 0 && status != SF_UNREACHABLE && status != SF_DENIED) {
        sf_error_prefix("the server is back, but");
        status = SF_IO;
    }
    remote->connect_failure.status = SF_OK;
    sf_error_keep(&remote->connect_failure, status);
    remote->connect_failed_at = sf_now_seconds();
    return status;
}

sf_status sf_session_try(struct sf_remote *remote, sf_request request, void *context)
{
    double asked_at = sf_now_seconds();
    pthread_mutex_lock(&remote->turn);
    sf_status status = connect_control(remote, asked_at);
    if (status == SF_OK)
        status = request(remote, context);
    if (status == SF_UNREACHABLE)
        sf_channel_close(&remote->control);
    pthread_mutex_unlock(&remote->turn);
    return status;
}

bool sf_session_should_retry(struct sf_remote *remote, sf_status status, double started_at,
                             double *give_up_at)
{
    const struct sf_remote_settings *settings = &remote->settings;
    bool unreachable = status == SF_UNREACHABLE;
    if (!unreachable && *give_up_at == 0)
        return false;
    sf_lock(&remote->monitor);
    bool changed = remote->troubled != unreachable && !settings->in_background;
    remote->troubled = unreachable;
    sf_unlock(&remote->monitor);
    if (changed && status == SF_OK)
        sf_note("%s answers again", remote->base.location);
    if (changed && unreachable)
        sf_warn("lost touch with %s: %s. Trying again for up to %.0f s", remote->base.location,
                sf_error_message(), settings->patience_seconds);
    if (!unreachable)
        return false;

    double now = sf_now_seconds();
    bool tried_a_while =
        *give_up_at != 0 && now - (*give_up_at - settings->patience_seconds) > BRIEF_SECONDS;
    if ((tried_a_while || now - started_at > BRIEF_SECONDS) && remote->base.may_give_up &&
        remote->base.may_give_up(remote->base.holder))
        return false;
    /* A try that took longer than the silence was getting answers until then. */
    if (*give_up_at == 0)
        *give_up_at = now - sf_earlier(now - started_at, settings->silence_seconds) +
                      settings->patience_seconds;
    if (now < *give_up_at && now - started_at < SF_SILENCES_FOR_WORK * settings->silence_seconds) {
        /* The pause grows and is random, so that many clients do not all come back at once. */
        double tried = settings->patience_seconds - (*give_up_at - now);
        sf_sleep(sf_earlier(0.02 + tried / 4, MAX_PAUSE_SECONDS) * (double)(50 + sf_random() % 50) /
                 100);
        return true;
    }
    sf_error_prefix("gave up on the server after %.0f s", settings->patience_seconds);
    sf_error_append(". Run `stillframe doctor` on the location, or raise STILLFRAME_TIMEOUT");
    return false;
}

sf_status sf_session_call(struct sf_remote *remote, sf_request request, void *context)
{
    for (double give_up_at = 0;;) {
        double started_at = sf_now_seconds();
        sf_status status = sf_session_try(remote, request, context);
        if (!sf_session_should_retry(remote, status, started_at, &give_up_at))
            return status;
    }
}

sf_status sf_session_token(struct sf_remote *remote, void *token)
{
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(SF_FRAME_TOKEN);
    SF_TRY(sf_frame_ask(&remote->control, &out, &reply));
    *(struct sf_token *)token = sf_get_token(&reply.in);
    return sf_frame_check(&reply);
}

sf_status sf_session_collect(struct sf_remote *remote, struct sf_encoder *listing)
{
    struct sf_frame reply;
    listing->size = 0;
    for (;;) {
        SF_TRY(sf_frame_await(&remote->control, &reply));
        if (reply.type == SF_FRAME_OK)
            return listing->failed ? sf_fail_memory() : SF_OK;
        if (reply.in.left == 0 || listing->size > MAX_LISTING_BYTES || listing->failed)
            return sf_fail(SF_UNREACHABLE, "the server's listing does not end");
        sf_put_bytes(listing, reply.in.at, reply.in.left);
    }
}

/* ---- Segments across sessions ---- */

static void set_handle(struct sf_remote *remote, struct sf_remote_segment *segment,
                       uint64_t generation, uint64_t handle)
{
    sf_lock(&remote->monitor);
    segment->generation = generation;
    segment->handle = handle;
    sf_unlock(&remote->monitor);
}

sf_status sf_session_adopt(struct sf_remote *remote, struct sf_remote_segment *segment,
                           struct sf_frame *reply)
{
    uint64_t handle = sf_get_u64(&reply->in);
    uint64_t size = sf_get_u64(&reply->in);
    /* A writer lays its index out by the size that it asked for. */
    reply->in.failed |= segment->unsealed && size != segment->base.size;
    SF_TRY(sf_frame_check(reply));
    segment->base.size = size;
    set_handle(remote, segment, remote->welcome.generation, handle);
    return SF_OK;
}

/* An acknowledged write was not synced, so the server may have lost it along with its power. */
static sf_status check_written(struct sf_remote *remote, const struct sf_remote_segment *segment,
                               uint64_t handle)
{
    for (size_t i = 0; i < segment->written_count; i++) {
        struct sf_frame reply;
        struct sf_encoder out = sf_frame_begin(SF_FRAME_CHECK);
        sf_put_u64(&out, handle);
        sf_put_u64(&out, segment->written[i].offset);
        sf_put_u32(&out, segment->written[i].size);
        sf_put_digests(&out, &segment->written[i]);
        SF_TRY(sf_frame_ask(&remote->control, &out, &reply));
    }
    return SF_OK;
}

sf_status sf_session_shorten(struct sf_remote *remote, const struct sf_remote_segment *segment,
                             uint64_t handle)
{
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(SF_FRAME_SHORTEN);
    sf_put_u64(&out, handle);
    sf_put_u64(&out, segment->base.size);
    return sf_frame_ask(&remote->control, &out, &reply);
}

/* A SHORTEN may not have arrived, or may have gone with the power. */
static sf_status restore_size(struct sf_remote *remote, const struct sf_remote_segment *segment,
                              uint64_t handle, uint64_t found_bytes)
{
    if (found_bytes == segment->base.size)
        return SF_OK;
    if (!segment->unsealed || found_bytes < segment->base.size ||
        found_bytes > segment->created_bytes)
        return SF_LOST;
    sf_status status = sf_session_shorten(remote, segment, handle);
    return status == SF_INVALID ? SF_LOST : status;
}

static sf_status reopen(struct sf_remote *remote, struct sf_remote_segment *segment)
{
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(segment->unsealed ? SF_FRAME_RESUME : SF_FRAME_OPEN);
    sf_put_text(&out, segment->base.name);
    SF_TRY(sf_frame_ask(&remote->control, &out, &reply));
    uint64_t handle = sf_get_u64(&reply.in);
    uint64_t found_bytes = sf_get_u64(&reply.in);
    SF_TRY(sf_frame_check(&reply));
    sf_status status = restore_size(remote, segment, handle, found_bytes);
    if (status == SF_OK && segment->unsealed)
        status = check_written(remote, segment, handle);
    /* The handle is kept even so, for close() to give back. */
    if (status != SF_UNREACHABLE) {
        sf_lock(&remote->monitor);
        if (status == SF_LOST || status == SF_DAMAGED)
            status = sf_fail(SF_LOST,
                             "the server came back without all that it had taken of %s. Check "
                             "whether it lost power",
                             segment->base.name);
        sf_error_keep(&segment->failure, status);
        segment->generation = remote->welcome.generation;
        segment->handle = handle;
        sf_unlock(&remote->monitor);
    }
    return status;
}

sf_status sf_session_revive(struct sf_remote *remote, struct sf_remote_segment *segment)
{
    sf_lock(&remote->monitor);
    sf_status status = sf_error_raise(&segment->failure);
    bool alive = segment->generation == remote->welcome.generation;
    sf_unlock(&remote->monitor);
    if (status != SF_OK || alive)
        return status;
    /* From here on, an acknowledgement from the old session is not believed. */
    set_handle(remote, segment, 0, 0);
    status = reopen(remote, segment);
    if (status == SF_NOT_FOUND)
        return sf_fail(
            segment->unsealed ? SF_LOST : SF_IO,
            "%s went from the server while the connection was down. A raw drive forgets what is "
            "unfinished when its server restarts; else check what else uses the run",
            segment->base.name);
    return status;
}
