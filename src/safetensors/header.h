/*
 * Parses the header of a safetensors file, which may be anyone's. It does no I/O.
 *
 *   | u64 N | N bytes of JSON | the tensors, row-major, with no hole and no overlap |
 */
#pragma once

#include "base/error.h"

#include <jansson.h>

#define SF_HEADER_METADATA "__metadata__"

enum {
    SF_HEADER_PREFIX_BYTES = 8,
    SF_MAX_HEADER_BYTES = 100000000, /* the safetensors library's limit */
    SF_MAX_HEADER_NAME_BYTES = 3072  /* this leaves room for a key in the snapshot's name */
};

struct sf_header_tensor {
    struct sf_tensor tensor; /* as a snapshot describes it; its data lies in the file's bytes */
    uint64_t begin, end;     /* counted from the end of the header */
};

struct sf_header {
    struct sf_header_tensor *tensors; /* in the order of their bytes */
    size_t tensor_count;
    json_t *metadata; /* an object of strings, or NULL */

    json_t *json; /* owns the metadata and the names */
    int64_t *sizes;
};

/* Takes a whole file, and reads only its header. Free the header after a failure too. */
sf_status sf_header_parse(const uint8_t *file, uint64_t file_bytes, struct sf_header *header);
void sf_header_free(struct sf_header *header);

/* A JSON object with no key twice, in bounded memory. `what` names it in a failure. */
sf_status sf_parse_foreign_object(const char *text, size_t size, size_t max_values,
                                  const char *what, json_t **object);

/* NULL unless it is a string with no zero byte. */
const char *sf_json_plain_text(const json_t *json);
