/* The module's table, and its requests through libcurl. */
#include "volume/s3/module/xml.h"

#include <curl/curl.h>
#include <libdeflate.h>
#include <signal.h>

/* libcurl keeps all of a reply's headers, and before 8.3 it takes any number of them. */
enum { BUFFER_BYTES = 256 << 10, MAX_HEADER_BYTES = 64 << 10 };

struct transfer {
    CURL *handle;
    const struct sf_http_request *request;
    size_t header_bytes;
    curl_off_t moved_bytes;
    double moved_at;
    bool silent;
};

static size_t on_header(char *line, size_t size, size_t count, void *context)
{
    struct transfer *self = context;
    self->header_bytes += size * count;
    if (self->header_bytes > MAX_HEADER_BYTES)
        return 0;
    self->request->take_header(self->request->context, line, size * count);
    return size * count;
}

static size_t on_body(char *data, size_t size, size_t count, void *context)
{
    const struct sf_http_request *request = ((struct transfer *)context)->request;
    return request->take_body(request->context, (uint8_t *)data, size * count) ? size * count : 0;
}

/* curl's own limit is on the rate, and would end a completion that is kept alive by blanks. */
static int on_progress(void *context, curl_off_t to_receive, curl_off_t received,
                       curl_off_t to_send, curl_off_t sent)
{
    struct transfer *self = context;
    struct timespec clock;
    (void)to_receive, (void)to_send;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    double now = (double)clock.tv_sec + (double)clock.tv_nsec / 1e9;
    if (self->moved_at == 0 || received + sent != self->moved_bytes)
        self->moved_at = now;
    self->moved_bytes = received + sent;
    self->silent = now - self->moved_at > self->request->silence_seconds;
    return self->silent || (self->request->stopped && *self->request->stopped);
}

static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *address)
{
    const struct sf_http_request *request = ((struct transfer *)context)->request;
    (void)purpose;
    request->note_connection(request->context);
    return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

static void set_options(struct transfer *self)
{
    CURL *handle = self->handle;
    const struct sf_http_request *request = self->request;
    curl_easy_setopt(handle, CURLOPT_URL, request->url);
    curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, request->method);
    curl_easy_setopt(handle, CURLOPT_NOBODY, (long)(strcmp(request->method, "HEAD") == 0));
    if (request->body) {
        curl_easy_setopt(handle, CURLOPT_POSTFIELDS, request->body);
        curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)request->body_bytes);
    }
    if (*request->ca_bundle) {
        curl_easy_setopt(handle, CURLOPT_CAINFO, request->ca_bundle);
        curl_easy_setopt(handle, CURLOPT_CAPATH, NULL);
        curl_easy_setopt(handle, CURLOPT_PROXY_CAINFO, request->ca_bundle);
    }
    curl_easy_setopt(handle, CURLOPT_PROXY, request->proxy);
    curl_easy_setopt(handle, CURLOPT_NOPROXY, request->no_proxy);
    curl_easy_setopt(handle, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    /* HTTP/2 would gain nothing, since a store limits the rate of each connection. */
    curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(handle, CURLOPT_USERAGENT, "stillframe/" SF_VERSION);
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, (long)BUFFER_BYTES);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT_MS, (long)(request->silence_seconds * 1000));
    curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, (long)(request->most_seconds * 1000));
    curl_easy_setopt(handle, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(handle, CURLOPT_OPENSOCKETDATA, self);
    curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(handle, CURLOPT_HEADERDATA, self);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, self);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(handle, CURLOPT_XFERINFODATA, self);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
}

/* With CURLOPT_NOSIGNAL, libcurl leaves SIGPIPE to its caller, and OpenSSL may raise it. */
static sigset_t hold_sigpipe(void)
{
    sigset_t held, before;
    sigemptyset(&held);
    sigaddset(&held, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &held, &before);
    if (sigismember(&before, SIGPIPE))
        sigemptyset(&held);
    return held;
}

static void drop_sigpipe(const sigset_t *held)
{
    sigtimedwait(held, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_UNBLOCK, held, NULL);
}

static enum sf_http_outcome perform(void *connection, const struct sf_http_request *request,
                                    char problem[SF_HTTP_PROBLEM_BYTES])
{
    _Static_assert(CURL_ERROR_SIZE <= SF_HTTP_PROBLEM_BYTES, "curl's message must fit");
    struct transfer self = {.handle = connection, .request = request};
    struct curl_slist *headers = NULL;
    CURLcode result = CURLE_OK;
    for (const char *line = request->headers; *line; line += strlen(line) + 1) {
        struct curl_slist *longer = curl_slist_append(headers, line);
        result = longer ? result : CURLE_OUT_OF_MEMORY;
        headers = longer ? longer : headers;
    }
    *problem = '\0';
    set_options(&self);
    curl_easy_setopt(connection, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(connection, CURLOPT_ERRORBUFFER, problem);
    sigset_t held = hold_sigpipe();
    if (result == CURLE_OK)
        result = curl_easy_perform(connection);
    drop_sigpipe(&held);
    /* The connection stays open, and the handle forgets all that points into this call. */
    curl_easy_reset(connection);
    curl_slist_free_all(headers);
    if (result == CURLE_OK)
        return SF_HTTP_ANSWERED;
    if (self.silent)
        snprintf(problem, SF_HTTP_PROBLEM_BYTES, "no answer for %.3g s", request->silence_seconds);
    else if (self.header_bytes > MAX_HEADER_BYTES)
        snprintf(problem, SF_HTTP_PROBLEM_BYTES, "a reply's headers pass the limit of %d KiB",
                 MAX_HEADER_BYTES >> 10);
    /* The long message quotes the proxy's URL, which may hold a password. */
    else if (!*problem || (*request->proxy && strstr(problem, request->proxy)))
        snprintf(problem, SF_HTTP_PROBLEM_BYTES, "%s", curl_easy_strerror(result));
    return result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE
               ? SF_HTTP_UNTRUSTED
               : SF_HTTP_BROKEN;
}

static void *open_connection(void)
{
    return curl_easy_init();
}

static void close_connection(void *connection)
{
    sigset_t held = hold_sigpipe();
    curl_easy_cleanup(connection);
    drop_sigpipe(&held);
}

static char *escape(const char *text)
{
    char *escaped = curl_easy_escape(NULL, text, 0), *own = escaped ? strdup(escaped) : NULL;
    curl_free(escaped);
    return own;
}

static bool unescape(char *text)
{
    char *plain = curl_easy_unescape(NULL, text, 0, NULL);
    if (!plain)
        return false;
    memcpy(text, plain, strlen(plain) + 1);
    curl_free(plain);
    return true;
}

static int64_t parse_date_ms(const char *text)
{
    time_t seconds = curl_getdate(text, NULL);
    return seconds > 0 && seconds <= UINT32_MAX ? seconds * 1000 : 0;
}

static uint32_t crc32_of(const uint8_t *data, size_t size)
{
    return libdeflate_crc32(0, data, size);
}

const struct sf_s3_module_ops *sf_s3_module(int version)
{
    static const struct sf_s3_module_ops ops = {.open = open_connection,
                                                .close = close_connection,
                                                .perform = perform,
                                                .escape = escape,
                                                .unescape = unescape,
                                                .parse_date_ms = parse_date_ms,
                                                .parse_xml = sf_parse_xml,
                                                .crc32 = crc32_of};
    return version == SF_S3_MODULE_VERSION && curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK
               ? &ops
               : NULL;
}
