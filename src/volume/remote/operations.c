/* The remote volume's operations. All but reads and writes go over the session. */
#include "volume/audit.h"
#include "volume/remote/client.h"

static struct sf_remote *remote_of(struct sf_volume *volume)
{
    return (struct sf_remote *)volume;
}

static sf_status ask(struct sf_remote *remote, struct sf_encoder *out)
{
    struct sf_frame reply;
    return sf_frame_ask(&remote->control, out, &reply);
}

struct removal {
    const char *name;
    bool sealed;
};

static sf_status request_remove(struct sf_remote *remote, void *context)
{
    const struct removal *removal = context;
    struct sf_encoder out = sf_frame_begin(SF_FRAME_REMOVE);
    sf_put_text(&out, removal->name);
    sf_put_u32(&out, removal->sealed);
    return ask(remote, &out);
}

static sf_status remove_segment(struct sf_volume *volume, const char *name, bool sealed)
{
    return sf_session_call(remote_of(volume), request_remove, &(struct removal){name, sealed});
}

/* An empty segment is a marker that jobs race for, so the one found there may be another's. */
static sf_status clear_own_part(struct sf_remote *remote, const struct sf_segment *segment)
{
    return segment->size == 0 ? SF_OK
                              : request_remove(remote, &(struct removal){segment->name, false});
}

struct opening {
    struct sf_remote_segment *segment;
    bool asked_before;
};

static sf_status request_open(struct sf_remote *remote, void *context)
{
    struct opening *opening = context;
    struct sf_remote_segment *segment = opening->segment;
    if (segment->unsealed && opening->asked_before)
        SF_TRY(clear_own_part(remote, &segment->base));
    opening->asked_before = true;
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(segment->unsealed ? SF_FRAME_CREATE : SF_FRAME_OPEN);
    sf_put_text(&out, segment->base.name);
    if (segment->unsealed)
        sf_put_u64(&out, segment->base.size);
    SF_TRY(sf_frame_ask(&remote->control, &out, &reply));
    return sf_session_adopt(remote, segment, &reply);
}

static sf_status open_or_create(struct sf_volume *volume, const char *name, bool unsealed,
                                uint64_t size, struct sf_segment **opened)
{
    struct sf_remote_segment *segment = sf_allocate(1, sizeof *segment);
    SF_CHECK_MEMORY(segment);
    segment->base = (struct sf_segment){.volume = volume, .size = size};
    segment->unsealed = unsealed;
    segment->created_bytes = size;
    snprintf(segment->base.name, sizeof segment->base.name, "%s", name);
    sf_status status =
        sf_session_call(remote_of(volume), request_open, &(struct opening){.segment = segment});
    if (status == SF_OK)
        *opened = &segment->base;
    else
        free(segment);
    return status;
}

static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    return open_or_create(volume, name, true, size, segment);
}

static sf_status open_segment(struct sf_volume *volume, const char *name,
                              struct sf_segment **segment)
{
    return open_or_create(volume, name, false, 0, segment);
}

static sf_status ask_about(struct sf_remote *remote, enum sf_frame_type type,
                           const struct sf_remote_segment *segment)
{
    struct sf_encoder out = sf_frame_begin(type);
    sf_put_u64(&out, segment->handle);
    return ask(remote, &out);
}

static sf_status request_shorten(struct sf_remote *remote, void *context)
{
    struct sf_remote_segment *segment = context;
    SF_TRY(sf_session_revive(remote, segment));
    return sf_session_shorten(remote, segment, segment->handle);
}

static sf_status shorten(struct sf_segment *base, uint64_t size)
{
    struct sf_remote_segment *segment = (struct sf_remote_segment *)base;
    struct sf_remote *remote = remote_of(base->volume);
    SF_TRY(sf_segment_check_shortening(base, segment->unsealed, size));
    /* The size changes here first, since after a break the server may have either size. */
    base->size = size;
    sf_status status = sf_session_call(remote, request_shorten, segment);
    sf_lock(&remote->monitor);
    sf_error_keep(&segment->failure, status);
    sf_unlock(&remote->monitor);
    return status;
}

static sf_status request_seal(struct sf_remote *remote, void *context)
{
    struct sf_remote_segment *segment = context;
    SF_TRY(sf_session_revive(remote, segment));
    SF_TRY(ask_about(remote, segment->replaces ? SF_FRAME_REPLACE : SF_FRAME_SEAL, segment));
    segment->unsealed = false;
    return SF_OK;
}

static sf_status seal(struct sf_segment *segment)
{
    return sf_session_call(remote_of(segment->volume), request_seal, segment);
}

static sf_status replace(struct sf_segment *segment)
{
    ((struct sf_remote_segment *)segment)->replaces = true;
    return seal(segment);
}

/* It waits for no server. The store removes later what one keeps of an unsealed segment. */
static void close_segment(struct sf_segment *base)
{
    struct sf_remote_segment *segment = (struct sf_remote_segment *)base;
    struct sf_remote *remote = remote_of(base->volume);
    pthread_mutex_lock(&remote->turn);
    sf_status status = !remote->control.open ? SF_OK
                       : segment->generation == remote->welcome.generation
                           ? ask_about(remote, SF_FRAME_CLOSE, segment)
                       : segment->unsealed ? clear_own_part(remote, base)
                                           : SF_OK;
    if (status == SF_UNREACHABLE)
        sf_channel_close(&remote->control);
    pthread_mutex_unlock(&remote->turn);
    free(segment->written);
    free(segment);
}

static sf_status request_list(struct sf_remote *remote, void *listing)
{
    SF_TRY(sf_frame_send_bare(&remote->control, SF_FRAME_LIST));
    return sf_session_collect(remote, listing);
}

/* The listing comes whole first, so that a break in it shows the visitor nothing twice. */
static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    struct sf_encoder listing = {0};
    sf_status status = sf_session_call(remote_of(volume), request_list, &listing);
    struct sf_decoder in = {.at = listing.data, .left = listing.size};
    while (status == SF_OK && in.left > 0) {
        const char *name = sf_get_text(&in, SF_SEGMENT_NAME_BYTES - 1);
        bool sealed = sf_get_u32(&in);
        in.failed |= strchr(name, '/') != NULL;
        status = in.failed ? sf_fail(SF_IO, "the server's listing is malformed. Check its version")
                           : visit(context, name, sealed);
    }
    free(listing.data);
    return status;
}

struct auditing {
    const char *name;
    struct sf_audit *audit;
    uint64_t bytes;
};

static sf_status request_audit(struct sf_remote *remote, void *context)
{
    struct auditing *auditing = context;
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(SF_FRAME_AUDIT);
    sf_put_text(&out, auditing->name);
    sf_put_u32(&out, auditing->audit->repair);
    sf_put_u32(&out, auditing->audit->shallow);
    SF_TRY(sf_frame_ask(&remote->control, &out, &reply));
    enum sf_health health = (enum sf_health)sf_min(sf_get_u32(&reply.in), SF_BROKEN);
    uint32_t repaired = sf_get_u32(&reply.in);
    auditing->bytes = sf_get_u64(&reply.in);
    const char *finding = sf_get_text(&reply.in, SF_MESSAGE_BYTES);
    SF_TRY(sf_frame_check(&reply));
    sf_verdict_add(&auditing->audit->verdict, health, repaired, finding);
    return SF_OK;
}

/* The server reads its own drives, so no bytes cross the network. */
static sf_status audit_segment(struct sf_volume *volume, const char *name, struct sf_audit *audit)
{
    struct auditing auditing = {name, audit, 0};
    SF_TRY(sf_session_call(remote_of(volume), request_audit, &auditing));
    return sf_audit_advance(audit, auditing.bytes);
}

static uint64_t capacity_bytes(struct sf_volume *volume)
{
    struct sf_remote *remote = remote_of(volume);
    sf_lock(&remote->monitor);
    uint64_t bytes = remote->welcome.capacity_bytes;
    sf_unlock(&remote->monitor);
    return bytes;
}

static sf_status request_room(struct sf_remote *remote, void *bytes)
{
    struct sf_frame reply;
    struct sf_encoder out = sf_frame_begin(SF_FRAME_ROOM);
    SF_TRY(sf_frame_ask(&remote->control, &out, &reply));
    *(uint64_t *)bytes = sf_get_u64(&reply.in);
    return sf_frame_check(&reply);
}

static uint64_t room_bytes(struct sf_volume *volume)
{
    uint64_t bytes;
    return sf_session_try(remote_of(volume), request_room, &bytes) == SF_OK ? bytes : UINT64_MAX;
}

static const char *describe(struct sf_volume *volume)
{
    (void)volume;
    return "server";
}

static bool answers(struct sf_volume *volume)
{
    struct sf_token unused;
    return sf_session_try(remote_of(volume), sf_session_token, &unused) != SF_UNREACHABLE;
}

static void destroy(struct sf_volume *volume)
{
    struct sf_remote *remote = remote_of(volume);
    sf_queue_stop(remote);
    sf_channel_close(&remote->control);
    sf_channel_close(&remote->load_probe.channel);
    sf_channel_close(&remote->stamp_probe.channel);
    sf_region_close(&remote->bounce);
    sf_monitor_destroy(&remote->monitor);
    pthread_mutex_destroy(&remote->turn);
    pthread_mutex_destroy(&remote->load_probe.lock);
    pthread_mutex_destroy(&remote->stamp_probe.lock);
    free(remote->base.location);
    explicit_bzero(&remote->settings.key, sizeof remote->settings.key);
    free(remote);
}

static const struct sf_volume_ops remote_ops = {
    .create = create,
    .open = open_segment,
    .submit = sf_queue_submit,
    .shorten = shorten,
    .seal = seal,
    .replace = replace,
    .close = close_segment,
    .list = list,
    .remove = remove_segment,
    .remove_many = sf_batches_remove,
    .look_up = sf_batches_look_up,
    .capacity_bytes = capacity_bytes,
    .room_bytes = room_bytes,
    .stamp = sf_probe_stamp,
    .describe = describe,
    .destroy = destroy,
    .audit = audit_segment,
    .reaches = sf_route_reaches,
    .answers = answers,
    .other_writers = sf_probe_other_writers,
    .describe_route = sf_route_describe,
};

sf_status sf_remote_open_with(const char *name, const struct sf_remote_settings *settings,
                              enum sf_volume_mode mode, struct sf_volume **volume)
{
    struct sf_remote *remote = sf_allocate(1, sizeof *remote);
    SF_CHECK_MEMORY(remote);
    remote->base = (struct sf_volume){.ops = &remote_ops, .location = strdup(name)};
    remote->settings = *settings;
    remote->mode = mode & SF_VOLUME_CREATE;
    sf_monitor_init(&remote->monitor);
    pthread_mutex_init(&remote->turn, NULL);
    pthread_mutex_init(&remote->load_probe.lock, NULL);
    pthread_mutex_init(&remote->stamp_probe.lock, NULL);
    sf_status status = remote->base.location ? sf_queue_start(remote) : sf_fail_memory();
    if (status == SF_OK)
        *volume = &remote->base;
    else
        destroy(&remote->base);
    return status;
}

sf_status sf_remote_open(const char *location, enum sf_volume_mode mode,
                         enum sf_transport transport, struct sf_volume **volume)
{
    struct sf_remote_settings settings;
    sf_status status = sf_remote_settings_read(location, transport, &settings);
    if (status == SF_OK)
        status = sf_remote_open_with(location, &settings, mode, volume);
    explicit_bzero(&settings.key, sizeof settings.key);
    return sf_remote_explain(location, status);
}

sf_status sf_remote_explain(const char *location, sf_status status)
{
    if (status == SF_OK)
        return SF_OK;
    sf_error_prefix("cannot %s %.600s", status == SF_UNREACHABLE ? "reach" : "use", location);
    if (status == SF_UNREACHABLE)
        sf_error_append(". Check the address, and that `stillframe serve` runs there");
    return status;
}
