/* A session's open segments. */
#include "server/state.h"

/* The caller holds the monitor. */
static void note_writing(struct sf_connection *connection, struct sf_handle *handle)
{
    sf_writing_note(&connection->server->writers, &handle->writing, connection->session->writer,
                    sf_now_seconds());
}

sf_status sf_handle_add(struct sf_connection *connection, struct sf_segment *segment, bool writable,
                        uint64_t *number)
{
    struct sf_server *server = connection->server;
    struct sf_session *session = connection->session;
    struct sf_handle *handle = malloc(sizeof *handle);
    sf_lock(&server->monitor);
    sf_status status =
        !handle ? sf_fail_memory()
        : session->handle_count == SF_MAX_HANDLES
            ? sf_fail(SF_INVALID, "the client has %d segments open. Close some", SF_MAX_HANDLES)
            : sf_descriptors_take(server, session->credential->tenant,
                                  server->descriptors_of_handle, true);
    if (status == SF_OK) {
        *number = ++session->handles_made;
        *handle = (struct sf_handle){.number = *number,
                                     .segment = segment,
                                     .writable = writable,
                                     .unsealed = writable,
                                     .next = session->handles};
        session->handles = handle;
        session->handle_count++;
        if (writable)
            note_writing(connection, handle);
    }
    sf_unlock(&server->monitor);
    if (status != SF_OK) {
        free(handle);
        sf_segment_leave(segment);
    }
    return status;
}

static sf_status find(const struct sf_session *session, uint64_t number, struct sf_handle **handle)
{
    for (*handle = session->handles; *handle; *handle = (*handle)->next)
        if (number != 0 && (*handle)->number == number)
            return SF_OK;
    return sf_fail(SF_INVALID, "segment %" PRIu64 " is not open", number);
}

sf_status sf_handle_settle(struct sf_connection *connection, uint64_t number,
                           struct sf_handle **handle)
{
    struct sf_server *server = connection->server;
    sf_lock(&server->monitor);
    sf_status status = find(connection->session, number, handle);
    if (status == SF_OK) {
        (*handle)->number = 0;
        while ((*handle)->users > 0)
            sf_await(&server->monitor);
    }
    sf_unlock(&server->monitor);
    return status;
}

void sf_handle_restore(struct sf_connection *connection, struct sf_handle *handle, uint64_t number)
{
    sf_lock(&connection->server->monitor);
    handle->number = number;
    if (!handle->unsealed)
        sf_writing_stop(&connection->server->writers, &handle->writing);
    sf_unlock(&connection->server->monitor);
}

void sf_handle_remove(struct sf_connection *connection, struct sf_handle *handle)
{
    struct sf_session *session = connection->session;
    sf_lock(&connection->server->monitor);
    struct sf_handle **link = &session->handles;
    while (*link != handle)
        link = &(*link)->next;
    *link = handle->next;
    session->handle_count--;
    sf_writing_stop(&connection->server->writers, &handle->writing);
    sf_descriptors_give(connection->server, session->credential->tenant,
                        connection->server->descriptors_of_handle);
    sf_unlock(&connection->server->monitor);
    free(handle);
}

static sf_status check_transfer(const struct sf_handle *handle, bool write,
                                const struct sf_transfer *transfer)
{
    const struct sf_segment *segment = handle->segment;
    if (transfer->size == 0 || transfer->size > SF_SLOT_BYTES ||
        (transfer->size | transfer->offset) % SF_IO_ALIGN != 0)
        return sf_fail(SF_INVALID,
                       "a transfer is a multiple of 4096 bytes, up to 8 MiB, at such an offset");
    if (write && !handle->writable)
        return sf_fail(SF_INVALID, "%s is not open for writing", segment->name);
    return sf_segment_check_range(segment, write, transfer->offset, transfer->size);
}

sf_status sf_handle_transfer(struct sf_connection *connection, uint64_t number, bool write,
                             const struct sf_transfer *transfer, struct sf_server_slot *slot)
{
    struct sf_server *server = connection->server;
    struct sf_handle *handle;
    sf_lock(&server->monitor);
    sf_status status = find(connection->session, number, &handle);
    if (status == SF_OK)
        status = check_transfer(handle, write, transfer);
    if (status == SF_OK && slot)
        handle->users++;
    if (status == SF_OK && write)
        note_writing(connection, handle);
    sf_unlock(&server->monitor);
    if (status != SF_OK || !slot)
        return status;

    status = sf_segment_transfer(handle->segment, (struct sf_io){.write = write,
                                                                 .verified = transfer->verified,
                                                                 .data = slot->region.data,
                                                                 .region = &slot->region,
                                                                 .offset = transfer->offset,
                                                                 .size = transfer->size});
    sf_lock(&server->monitor);
    if (--handle->users == 0 && handle->number == 0)
        sf_notify(&server->monitor);
    sf_unlock(&server->monitor);
    return status;
}
