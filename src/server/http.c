/* GET /metrics and GET /healthz, one request to a connection. */
#include "server/state.h"

static bool read_request(struct sf_channel *channel, char *request, size_t room)
{
    channel->deadline = sf_now_seconds() + channel->silence_seconds;
    for (size_t size = 0, got;
         size + 1 < room &&
         (got = sf_channel_receive_raw(channel, request + size, room - size - 1, 0)) > 0;) {
        request[size += got] = '\0';
        if (strstr(request, "\r\n\r\n") || strstr(request, "\n\n"))
            return true;
    }
    return false;
}

static sf_status check_health(struct sf_server *server)
{
    if (server->draining)
        return sf_fail(SF_UNREACHABLE, "shutting down");
    uint64_t free_bytes;
    SF_TRY(server->store->ops->examine(server->store, &free_bytes));
    return free_bytes < SF_SLOT_BYTES ? sf_fail(SF_NO_SPACE, "the drive is full, or read-only")
                                      : SF_OK;
}

static bool asks_for(const char *request, const char *start)
{
    return strncmp(request, start, strlen(start)) == 0 && strchr(" ?", request[strlen(start)]);
}

static const char *answer(struct sf_connection *connection, const char *request, FILE *body)
{
    struct sf_server *server = connection->server;
    if (sf_check_user(connection) != SF_OK) {
        fprintf(body, "%s\n", sf_error_message());
        return "403 Forbidden";
    }
    if (asks_for(request, "GET /metrics")) {
        sf_metrics_write(server, body);
        return "200 OK";
    }
    if (!asks_for(request, "GET /healthz")) {
        fputs("Ask for /metrics or /healthz, with GET.\n", body);
        return "404 Not Found";
    }
    bool healthy = check_health(server) == SF_OK;
    fprintf(body, "%s\n", healthy ? "ok" : sf_error_message());
    return healthy ? "200 OK" : "503 Service Unavailable";
}

void sf_http_serve(struct sf_connection *connection)
{
    char request[SF_MAX_BODY_BYTES], header[256], *text;
    size_t size;
    FILE *body = read_request(&connection->channel, request, sizeof request)
                     ? open_memstream(&text, &size)
                     : NULL;
    if (!body)
        return;
    const char *status = answer(connection, request, body);
    if (fclose(body) == 0) {
        snprintf(header, sizeof header,
                 "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; "
                 "charset=utf-8\r\nContent-Length: %zu\r\nConnection: close\r\n\r\n",
                 status, size);
        if (sf_channel_send(&connection->channel, header, strlen(header)) == SF_OK)
            (void)sf_channel_send(&connection->channel, text, size);
    }
    free(text);
}
