/* What a control connection may ask for. */
#include "server/state.h"
#include "store/name.h"
#include "volume/audit.h"
#include "volume/batch.h"

#define MAX_SEGMENT_BYTES ((uint64_t)1 << 50)
enum { MAX_REMOVALS_IN_SESSION = 1 << 14, MAX_REMOVALS_IN_SERVER = 1 << 17 };

static const char *get_name(struct sf_frame *request)
{
    const char *name = sf_get_text(&request->in, SF_SEGMENT_NAME_BYTES - 1);
    request->in.failed |= !sf_is_plain_name(name);
    return name;
}

static sf_status check_may_write(struct sf_connection *connection)
{
    const struct sf_credential *credential = connection->session->credential;
    if (!credential->read_only)
        return SF_OK;
    return sf_complain(connection, SF_TROUBLE_READ_ONLY,
                       sf_fail(SF_DENIED,
                               "this key of tenant %s may only read. Use one that may write",
                               credential->tenant->name));
}

static void set_saving(struct sf_connection *connection, bool saving)
{
    sf_lock(&connection->server->monitor);
    connection->session->saving = saving;
    sf_unlock(&connection->server->monitor);
}

static sf_status hand_over(struct sf_connection *connection, struct sf_segment *segment,
                           bool writable, struct sf_encoder *out)
{
    uint64_t number;
    SF_TRY(sf_handle_add(connection, segment, writable, &number));
    if (writable && sf_name_is(segment->name, SF_KIND_DATA))
        set_saving(connection, true);
    sf_put_u64(out, number);
    sf_put_u64(out, segment->size);
    return SF_OK;
}

static sf_status create(struct sf_connection *connection, struct sf_frame *request,
                        struct sf_encoder *out)
{
    struct sf_session *session = connection->session;
    const char *name = get_name(request);
    uint64_t size = sf_get_u64(&request->in);
    request->in.failed |= size > MAX_SEGMENT_BYTES;
    SF_TRY(sf_check_request(connection, request));
    SF_TRY(check_may_write(connection));
    if (sf_name_is(name, SF_KIND_DATA))
        SF_TRY(sf_check_not_draining(connection->server));
    struct sf_segment *segment;
    uint64_t stored_bytes = sf_align_up(sf_max(size, 1), connection->server->store->grain_bytes) *
                            sf_volume_census(session->volume).copies;
    SF_TRY(sf_tenant_reserve(session->credential->tenant, connection->server->store, stored_bytes));
    sf_status status = session->volume->ops->create(session->volume, name, size, &segment);
    sf_tenant_settle(session->credential->tenant, stored_bytes);
    return status == SF_OK ? hand_over(connection, segment, true, out) : status;
}

static sf_status open_segment(struct sf_connection *connection, struct sf_frame *request,
                              struct sf_encoder *out)
{
    struct sf_volume *volume = connection->session->volume;
    const char *name = get_name(request);
    SF_TRY(sf_check_request(connection, request));
    struct sf_segment *segment;
    bool sealed = true;
    if (request->type == SF_FRAME_RESUME || sf_is_private(name))
        SF_TRY(check_may_write(connection));
    SF_TRY(request->type == SF_FRAME_RESUME ? volume->ops->resume(volume, name, &segment, &sealed)
                                            : volume->ops->open(volume, name, &segment));
    return hand_over(connection, segment, !sealed, out);
}

static sf_status check(struct sf_connection *connection, struct sf_frame *request)
{
    uint64_t number;
    struct sf_transfer transfer;
    struct sf_server_slot *slot;
    SF_TRY(sf_transfer_begin(connection, request, &number, &transfer, &slot));
    sf_status status = sf_handle_transfer(connection, number, false, &transfer, slot);
    if (status == SF_OK && !sf_transfer_matches(&transfer, slot->region.data))
        status = sf_complain(
            connection, SF_TROUBLE_DIGEST,
            sf_fail(SF_LOST, "an unsealed segment has lost bytes that were written to it"));
    sf_slots_give(&connection->server->slots, slot);
    return status;
}

/* The quota sees the space again when it next measures the drives. */
static sf_status shorten(struct sf_connection *connection, struct sf_frame *request)
{
    struct sf_handle *handle;
    uint64_t number = sf_get_u64(&request->in);
    uint64_t size = sf_get_u64(&request->in);
    SF_TRY(sf_check_request(connection, request));
    SF_TRY(sf_handle_settle(connection, number, &handle));
    struct sf_segment *segment = handle->segment;
    sf_status status = sf_segment_check_shortening(segment, handle->writable, size);
    if (status == SF_OK && size < segment->size)
        status = segment->volume->ops->shorten(segment, size);
    sf_handle_restore(connection, handle, number);
    return status;
}

static sf_status seal(struct sf_connection *connection, struct sf_handle *handle, bool replace)
{
    struct sf_segment *segment = handle->segment;
    const struct sf_volume_ops *ops = segment->volume->ops;
    handle->writable = false;
    if (replace && !ops->replace)
        return sf_fail(SF_UNSUPPORTED, "a server with several drives cannot replace %s in one step",
                       segment->name);
    double started_at = sf_now_seconds();
    /* It is sealed already if the answer to an earlier SEAL was lost. */
    if (handle->unsealed)
        SF_TRY((replace ? ops->replace : ops->seal)(segment));
    handle->unsealed = false;
    sf_metrics_time(&connection->server->metrics, SF_TIMED_SEAL, started_at);
    if (sf_name_is(segment->name, SF_KIND_COMMIT))
        set_saving(connection, false);
    return SF_OK;
}

static sf_status seal_or_close(struct sf_connection *connection, struct sf_frame *request)
{
    struct sf_handle *handle;
    uint64_t number = sf_get_u64(&request->in);
    SF_TRY(sf_check_request(connection, request));
    SF_TRY(sf_handle_settle(connection, number, &handle));
    if (request->type != SF_FRAME_CLOSE) {
        sf_status status = seal(connection, handle, request->type == SF_FRAME_REPLACE);
        sf_handle_restore(connection, handle, number);
        return status;
    }
    if (handle->unsealed)
        set_saving(connection, false);
    sf_segment_close(handle->segment);
    sf_handle_remove(connection, handle);
    return SF_OK;
}

struct listing {
    struct sf_connection *connection;
    struct sf_encoder page;
    sf_status status; /* for a visitor that cannot fail */
};

static sf_status send_page(struct listing *listing)
{
    if (!listing->page.data)
        return listing->page.failed ? sf_fail_memory() : SF_OK;
    sf_status status = sf_reply(listing->connection, SF_OK, &listing->page);
    sf_work_begin(listing->connection);
    return status;
}

static sf_status make_room(struct listing *listing, size_t bytes)
{
    if (listing->page.size + bytes > SF_MAX_BODY_BYTES)
        SF_TRY(send_page(listing));
    if (!listing->page.data && !listing->page.failed)
        listing->page = sf_frame_begin(SF_FRAME_MORE);
    return SF_OK;
}

static sf_status add_entry(void *context, const char *name, bool sealed)
{
    struct listing *listing = context;
    SF_TRY(make_room(listing, SF_SEGMENT_NAME_BYTES));
    sf_put_text(&listing->page, name);
    sf_put_u32(&listing->page, sealed);
    return SF_OK;
}

static sf_status list(struct sf_connection *connection)
{
    struct sf_volume *volume = connection->session->volume;
    struct listing listing = {.connection = connection};
    sf_status status = volume->ops->list(volume, add_entry, &listing);
    if (status == SF_OK)
        status = send_page(&listing);
    free(listing.page.data);
    return status;
}

static void add_run(void *context, const struct sf_run_usage *usage)
{
    struct listing *listing = context;
    char run[SF_MAX_RUN_BYTES + 1];
    if (listing->status != SF_OK || !sf_run_of_directory(usage->directory_name, run) ||
        (listing->status = make_room(listing, sizeof run + sizeof usage->bytes)) != SF_OK)
        return;
    sf_put_text(&listing->page, run);
    sf_put_u64(&listing->page, usage->bytes);
}

sf_status sf_send_runs(struct sf_connection *connection)
{
    struct sf_volume *store = connection->server->store;
    if (!store->ops->survey || !store->ops->examine)
        return sf_fail(SF_UNSUPPORTED, "this server keeps no list of runs. Name one");
    struct listing listing = {.connection = connection};
    sf_status status =
        sf_tenant_each_run(connection->session->credential->tenant, store, add_run, &listing);
    uint64_t free_bytes;
    if (status == SF_OK)
        status = listing.status;
    /* A drive that has gone must not pass for one with no runs. */
    if (status == SF_OK)
        status = listing.page.data || listing.page.failed ? send_page(&listing)
                                                          : store->ops->examine(store, &free_bytes);
    free(listing.page.data);
    return status;
}

static sf_status remove_segment(struct sf_connection *connection, struct sf_frame *request)
{
    struct sf_volume *volume = connection->session->volume;
    const char *name = get_name(request);
    bool sealed = sf_get_u32(&request->in);
    SF_TRY(sf_check_request(connection, request));
    SF_TRY(check_may_write(connection));
    /* A client prunes, or clears away what failed, only between snapshots. */
    set_saving(connection, false);
    return volume->ops->remove(volume, name, sealed);
}

static sf_status take_removals(struct sf_connection *connection, struct sf_frame *request)
{
    struct sf_session *session = connection->session;
    size_t count = sf_get_count(&request->in, 1, SF_MAX_BATCH_NAMES);
    for (size_t i = 0; i < count; i++) {
        SF_TRY(sf_grow(&session->removals, session->removal_count, &session->removal_capacity,
                       sizeof *session->removals));
        snprintf(session->removals[session->removal_count++].text, SF_SEGMENT_NAME_BYTES, "%s",
                 get_name(request));
        connection->server->removal_count++;
    }
    SF_TRY(sf_check_request(connection, request));
    return check_may_write(connection);
}

/* The names of several requests are removed together, so that each drive is synced once. */
static sf_status remove_many(struct sf_connection *connection, struct sf_frame *request)
{
    struct sf_session *session = connection->session;
    bool more = sf_get_u32(&request->in);
    sf_status status = take_removals(connection, request);
    if (status == SF_OK && more && session->removal_count < MAX_REMOVALS_IN_SESSION &&
        connection->server->removal_count < MAX_REMOVALS_IN_SERVER)
        return SF_OK;
    if (status == SF_OK) {
        set_saving(connection, false);
        status = sf_volume_remove_many(session->volume, session->removals, session->removal_count);
    }
    sf_session_forget_removals(connection);
    return status;
}

static sf_status answer_lookups(struct listing *listing, struct sf_frame *request, bool read,
                                struct sf_lookup *lookups, size_t count)
{
    struct sf_connection *connection = listing->connection;
    bool private = false;
    for (size_t i = 0; i < count; i++) {
        snprintf(lookups[i].name.text, SF_SEGMENT_NAME_BYTES, "%s", get_name(request));
        lookups[i].status = SF_PENDING;
        private |= sf_is_private(lookups[i].name.text);
    }
    SF_TRY(sf_check_request(connection, request));
    if (private)
        SF_TRY(check_may_write(connection));
    SF_TRY(sf_volume_look_up(connection->session->volume, lookups, count, read));
    for (const struct sf_lookup *at = lookups; at < lookups + count; at++) {
        SF_TRY(make_room(listing, SF_SEGMENT_NAME_BYTES + at->size));
        sf_put_u32(&listing->page, at->status == SF_OK);
        sf_put_u64(&listing->page, at->size);
        if (at->data)
            sf_put_bytes(&listing->page, at->data, at->size);
    }
    return send_page(listing);
}

static sf_status look_up(struct sf_connection *connection, struct sf_frame *request)
{
    bool read = sf_get_u32(&request->in);
    size_t count = sf_get_count(&request->in, 1, SF_MAX_BATCH_NAMES);
    struct sf_lookup *lookups = sf_allocate(count, sizeof *lookups);
    SF_CHECK_MEMORY(lookups);
    struct listing listing = {.connection = connection};
    sf_status status = answer_lookups(&listing, request, read, lookups, count);
    free(listing.page.data);
    sf_lookups_free(lookups, count);
    return status;
}

struct auditing {
    const struct sf_connection *connection;
    uint64_t bytes;
};

static sf_status count_audited(void *context, uint64_t bytes)
{
    struct auditing *auditing = context;
    auditing->bytes += bytes;
    return auditing->connection->broken ? sf_fail(SF_PENDING, "the connection was closed") : SF_OK;
}

static sf_status audit_segment(struct sf_connection *connection, struct sf_frame *request,
                               struct sf_encoder *out)
{
    _Static_assert(SF_SLOT_BYTES >= SF_AUDIT_BUFFER_BYTES, "a slot is the buffer");
    const char *name = get_name(request);
    struct auditing auditing = {.connection = connection};
    struct sf_audit audit = {.advance = count_audited, .context = &auditing};
    audit.repair = sf_get_u32(&request->in);
    audit.shallow = sf_get_u32(&request->in);
    SF_TRY(sf_check_request(connection, request));
    if (audit.repair)
        SF_TRY(check_may_write(connection));
    struct sf_server_slot *slot;
    SF_TRY(sf_slots_take(&connection->server->slots, connection->session->credential, false,
                         &connection->broken, &slot));
    audit.buffer = &slot->region;
    sf_status status = sf_audit_segment(connection->session->volume, name, &audit);
    sf_slots_give(&connection->server->slots, slot);
    sf_put_u32(out, audit.verdict.health);
    sf_put_u32(out, audit.verdict.repaired);
    sf_put_u64(out, auditing.bytes);
    sf_put_text(out, audit.verdict.finding);
    return status;
}

static sf_status count_writers(struct sf_connection *connection, struct sf_encoder *out)
{
    struct sf_server *server = connection->server;
    /*
     * A draining server refuses this, or a client that keeps asking would seem to be at work, and
     * hold up the stop.
     */
    SF_TRY(sf_check_not_draining(server));
    sf_lock(&server->monitor);
    uint32_t count =
        sf_writers_besides(&server->writers, connection->session->writer, sf_now_seconds());
    sf_unlock(&server->monitor);
    sf_put_u32(out, count);
    return SF_OK;
}

static sf_status measure_room(struct sf_connection *connection, struct sf_encoder *out)
{
    struct sf_volume *volume = connection->session->volume;
    uint64_t on_drives = sf_volume_room_bytes(volume);
    uint64_t in_quota =
        sf_tenant_room_bytes(connection->session->credential->tenant, connection->server->store,
                             sf_volume_census(volume).copies);
    sf_put_u64(out, sf_min(on_drives, in_quota));
    return SF_OK;
}

static sf_status stamp(struct sf_connection *connection, struct sf_frame *request,
                       struct sf_encoder *out)
{
    struct sf_volume *volume = connection->session->volume;
    const char *name = get_name(request);
    bool renew = sf_get_u32(&request->in);
    SF_TRY(sf_check_request(connection, request));
    if (renew)
        SF_TRY(check_may_write(connection));
    /* Heartbeats must not hold up a stop. */
    SF_TRY(sf_check_not_draining(connection->server));
    if (!volume->ops->stamp)
        return sf_fail(SF_UNSUPPORTED, "the server's drive keeps no time for %s", name);
    int64_t time_ms;
    SF_TRY(volume->ops->stamp(volume, name, renew, &time_ms));
    sf_put_u64(out, time_ms > 0 ? (uint64_t)time_ms : 0);
    return SF_OK;
}

static sf_status carry_out(struct sf_connection *connection, struct sf_frame *request,
                           struct sf_encoder *out)
{
    struct sf_token token;
    switch (request->type) {
    case SF_FRAME_TOKEN:
        SF_TRY(sf_session_make_token(connection, &token));
        sf_put_token(out, token);
        return SF_OK;
    case SF_FRAME_CREATE:
        return create(connection, request, out);
    case SF_FRAME_OPEN:
    case SF_FRAME_RESUME:
        return open_segment(connection, request, out);
    case SF_FRAME_CHECK:
        return check(connection, request);
    case SF_FRAME_SHORTEN:
        return shorten(connection, request);
    case SF_FRAME_SEAL:
    case SF_FRAME_REPLACE:
    case SF_FRAME_CLOSE:
        return seal_or_close(connection, request);
    case SF_FRAME_LIST:
        return list(connection);
    case SF_FRAME_REMOVE:
        return remove_segment(connection, request);
    case SF_FRAME_REMOVE_MANY:
        return remove_many(connection, request);
    case SF_FRAME_LOOK_UP:
        return look_up(connection, request);
    case SF_FRAME_AUDIT:
        return audit_segment(connection, request, out);
    case SF_FRAME_WRITERS:
        return count_writers(connection, out);
    case SF_FRAME_ROOM:
        return measure_room(connection, out);
    case SF_FRAME_STAMP:
        return stamp(connection, request, out);
    default:
        return sf_refuse_type(connection, request);
    }
}

sf_status sf_serve_control(struct sf_connection *connection, struct sf_frame *request)
{
    struct sf_encoder out = sf_frame_begin(SF_FRAME_OK);
    return sf_reply(connection, carry_out(connection, request, &out), &out);
}
