/*
 * The seam to libcurl, expat and libdeflate. It is a loadable module, so that a job which uses no
 * bucket loads none of them. A connection serves one thread at a time.
 */
#pragma once

#include "base/error.h"

#include <stdatomic.h>

enum {
    SF_S3_MODULE_VERSION = 1,
    SF_HTTP_PROBLEM_BYTES = 256,
    SF_XML_PATH_BYTES = 256,
    SF_XML_TEXT_BYTES = 4096
};

struct sf_http_request {
    const char *method, *url;
    const char *headers; /* whole lines, each ending in a zero byte, and then one more */
    const uint8_t *body; /* NULL unless the method has one */
    size_t body_bytes;
    const char *ca_bundle, *proxy, *no_proxy; /* each may be "" */
    double silence_seconds, most_seconds;
    const atomic_bool *stopped; /* may be NULL */

    void *context;
    /* A line ends in no zero byte. Each reply starts with its status line, an interim one too. */
    void (*take_header)(void *context, const char *line, size_t length);
    /* It is called for each connection that is made, as when libcurl repeats a request. */
    void (*note_connection)(void *context);
    /* Returning false ends the request as broken. */
    bool (*take_body)(void *context, const uint8_t *data, size_t size);
};

enum sf_http_outcome {
    SF_HTTP_ANSWERED,
    SF_HTTP_BROKEN,   /* another try may succeed */
    SF_HTTP_UNTRUSTED /* the certificate could not be verified */
};

/* It is called as each element ends. A path is such as "Error/Code". */
typedef void (*sf_xml_visitor)(void *context, const char *path, const char *text);

struct sf_s3_module_ops {
    /* Connects at its first request. NULL if memory is short. */
    void *(*open)(void);
    void (*close)(void *connection);
    enum sf_http_outcome (*perform)(void *connection, const struct sf_http_request *request,
                                    char problem[SF_HTTP_PROBLEM_BYTES]);

    /* Percent-encodes all but the unreserved characters. The caller frees it. NULL on failure. */
    char *(*escape)(const char *text);
    /* Decodes in place. False on failure. */
    bool (*unescape)(char *text);
    /* An HTTP date as the time since 1970, or 0. */
    int64_t (*parse_date_ms)(const char *text);

    /* False if it is malformed, declares a type, or has a path or a text past the limits. */
    bool (*parse_xml)(const uint8_t *xml, size_t size, sf_xml_visitor visit, void *context);

    uint32_t (*crc32)(const uint8_t *data, size_t size);
};

/* The module's one symbol. NULL if it cannot serve. */
SF_API const struct sf_s3_module_ops *sf_s3_module(int version);
