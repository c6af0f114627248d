/* Sends a request once, and reads its reply within bounds. */
#include "base/util.h"
#include "volume/s3/request.h"

#include <ctype.h>

#define MAX_XML_BYTES (16 * SF_MIB)
#define COPY(into, text) snprintf(into, sizeof(into), "%.*s", (int)sizeof(into) - 1, text)
enum { MAX_LINE_BYTES = 512 };

struct exchange {
    const struct sf_s3_module_ops *module;
    const struct sf_s3_request *request;
    struct sf_s3_reply *reply;
    bool overlong;
};

static void read_field(const struct exchange *self, const char *name, const char *value)
{
    struct sf_s3_reply *reply = self->reply;
    if (strcasecmp(name, "date") == 0)
        reply->date_ms = self->module->parse_date_ms(value);
    else if (strcasecmp(name, "last-modified") == 0)
        reply->modified_ms = self->module->parse_date_ms(value);
    else if (strcasecmp(name, "etag") == 0 && strlen(value) < sizeof reply->etag)
        COPY(reply->etag, value);
    else if (strcasecmp(name, "x-amz-bucket-region") == 0)
        COPY(reply->region, value);
    else if (strcasecmp(name, "x-amz-version-id") == 0)
        reply->versioned = strcmp(value, "null") != 0;
    else if (strcasecmp(name, "x-amz-meta-stillframe") == 0 ||
             strcasecmp(name, "x-goog-meta-stillframe") == 0)
        COPY(reply->label, value);
    else if (strcasecmp(name, "content-length") == 0 && reply->status == 200)
        reply->whole_bytes = strtoull(value, NULL, 10);
    else if (strcasecmp(name, "content-range") == 0 && strchr(value, '/')) {
        reply->first_byte = strtoull(value + strcspn(value, "0123456789"), NULL, 10);
        reply->whole_bytes = strtoull(strchr(value, '/') + 1, NULL, 10);
    }
}

static void take_header(void *context, const char *line, size_t length)
{
    struct sf_s3_reply *reply = ((struct exchange *)context)->reply;
    char text[MAX_LINE_BYTES], *value = text;
    while (length > 0 && isspace((unsigned char)line[length - 1]))
        length--;
    snprintf(text, sizeof text, "%.*s", (int)sf_min(length, sizeof text), line);
    const char *name = strsep(&value, ": ");
    if (value && strncmp(name, "HTTP/", strlen("HTTP/")) == 0)
        reply->status = (int)sf_min(strtoul(value, NULL, 10), 999);
    else if (value)
        read_field(context, name, value + strspn(value, " \t"));
}

static void note_connection(void *context)
{
    ((struct exchange *)context)->reply->reconnected = true;
}

static bool take_body(void *context, const uint8_t *data, size_t size)
{
    struct exchange *self = context;
    struct sf_s3_reply *reply = self->reply;
    bool wanted = self->request->into && reply->status / 100 == 2;
    self->overlong = wanted ? size > self->request->capacity - reply->received_bytes
                            : size > MAX_XML_BYTES - reply->xml.size;
    if (self->overlong)
        return false;
    if (wanted)
        memcpy(self->request->into + reply->received_bytes, data, size);
    else
        sf_put_bytes(&reply->xml, data, size);
    reply->received_bytes += wanted ? size : 0;
    return !reply->xml.failed;
}

static void read_element(void *context, const char *path, const char *text)
{
    struct sf_s3_reply *reply = context;
    if (!strchr(path, '/'))
        COPY(reply->root, path);
    else if (strcmp(path, "Error/Code") == 0)
        COPY(reply->code, text);
    else if (strcmp(path, "Error/Message") == 0)
        COPY(reply->message, text);
    else if (strcmp(path, "Error/Region") == 0 && !*reply->region)
        COPY(reply->region, text);
}

enum sf_http_outcome sf_s3_exchange(const struct sf_s3_module_ops *module, void *connection,
                                    struct sf_http_request http,
                                    const struct sf_s3_request *request, struct sf_s3_reply *reply)
{
    struct exchange self = {.module = module, .request = request, .reply = reply};
    char problem[SF_HTTP_PROBLEM_BYTES];
    http.method = request->method;
    http.body = request->body;
    http.body_bytes = request->body_bytes;
    http.stopped = request->stopped;
    http.context = &self;
    http.take_header = take_header;
    http.note_connection = note_connection;
    http.take_body = take_body;
    enum sf_http_outcome outcome = module->perform(connection, &http, problem);
    if (!module->parse_xml(reply->xml.data, reply->xml.size, read_element, reply))
        *reply->root = *reply->code = '\0';
    /* A store that refuses a request may hang up on the rest of its body. */
    if (outcome == SF_HTTP_BROKEN && reply->status >= 300 && *reply->code)
        return SF_HTTP_ANSWERED;
    if (outcome != SF_HTTP_ANSWERED)
        COPY(reply->message, self.overlong ? "a reply is longer than was asked for" : problem);
    return outcome;
}
