/* One request to a store, and its reply. */
#pragma once

#include "base/bytes.h"
#include "volume/s3/endpoint.h"
#include "volume/s3/module.h"

enum { SF_S3_PAIRS = 6, SF_S3_ETAG_BYTES = 128, SF_S3_LABEL_BYTES = 40 };

/* A pair with no value is left out. */
struct sf_s3_pair {
    const char *name, *value;
};

struct sf_s3_request {
    const char *method;
    const char *key;                        /* NULL for the bucket itself */
    struct sf_s3_pair query[SF_S3_PAIRS];   /* in the order of their names, as a signature needs */
    struct sf_s3_pair headers[SF_S3_PAIRS]; /* in lower case */
    /* May be NULL. It is stored with the object, and tells whose write an object is. */
    const char *label;
    bool if_absent;
    const uint8_t *body;
    size_t body_bytes;

    /* A success has XML with this root; or else up to `capacity` bytes, which go to `into`. */
    const char *root;
    uint8_t *into;
    size_t capacity;

    bool brief;                 /* it waits for no store that is away */
    bool corrupt;               /* its checksum is wrong on purpose, so a refusal is final */
    bool completes;             /* an upload, over which the store may think for long */
    const atomic_bool *stopped; /* may be NULL; it ends the request with SF_CANCELLED */
};

struct sf_s3_reply {
    int status; /* HTTP's, or 0 */
    unsigned tries;
    char root[64], code[64], message[SF_HTTP_PROBLEM_BYTES];
    char region[SF_S3_REGION_BYTES], etag[SF_S3_ETAG_BYTES], label[SF_S3_LABEL_BYTES];
    bool versioned;
    bool reconnected;                 /* so libcurl may have sent the request twice */
    int64_t date_ms, modified_ms;     /* since 1970; or 0 */
    uint64_t first_byte, whole_bytes; /* where the bytes lie in the object, and its size */
    size_t received_bytes;
    struct sf_encoder xml; /* the caller frees it, if the request has a root */
};

/* What goes on the wire. */
struct sf_s3_signed {
    struct sf_encoder url, headers;
};

struct sf_s3_signer {
    const struct sf_s3_module_ops *module;
    const struct sf_s3_endpoint *endpoint;
    const struct sf_s3_keys *keys;
    const char *bucket;
    int64_t time_ms;
};

/* Free the result after a failure too. */
sf_status sf_s3_sign(const struct sf_s3_signer *signer, const struct sf_s3_request *request,
                     struct sf_s3_signed *result);
void sf_s3_signed_free(struct sf_s3_signed *result);

/* Makes one try. `http` has all that is not in `request`. Without an answer, `message` says why. */
enum sf_http_outcome sf_s3_exchange(const struct sf_s3_module_ops *module, void *connection,
                                    struct sf_http_request http,
                                    const struct sf_s3_request *request, struct sf_s3_reply *reply);
