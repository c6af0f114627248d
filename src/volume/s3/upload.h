/*
 * A multipart upload. While it lasts, an empty object has the name of a directory's unsealed file.
 * So one listing shows it, also on a store that cannot list uploads by their prefix.
 */
#pragma once

#include "volume/s3/bucket.h"

enum { SF_S3_MAX_PARTS = 10000 };

struct sf_s3_upload {
    struct sf_s3 *volume;
    const char *name;
    struct sf_s3_label label;
    enum sf_s3_checksum checksum;
    bool marked;
    bool repeated; /* a lost reply may have left a second upload to its key */
    char *id;      /* NULL until it has begun */
};

/* What the store must be told of a part, to complete the upload. */
struct sf_s3_ticket {
    char etag[SF_S3_ETAG_BYTES];
    struct sf_s3_sum sum;
};

/* The caller sets `volume` and `name`. SF_EXISTS if someone else has begun the segment. */
sf_status sf_s3_upload_begin(struct sf_s3_upload *upload);

/* Parts count from 0. Several threads may send at once. */
sf_status sf_s3_upload_send(const struct sf_s3_upload *upload, size_t part, const uint8_t *data,
                            size_t size, const atomic_bool *stopped, struct sf_s3_ticket *ticket);

sf_status sf_s3_upload_complete(struct sf_s3_upload *upload, const struct sf_s3_ticket *tickets,
                                size_t count, bool replaces);

/* Aborts it unless it is complete. It waits for no store that is away. */
void sf_s3_upload_end(struct sf_s3_upload *upload);

/* An upload that is not there is no failure. */
sf_status sf_s3_abort(struct sf_s3 *volume, const char *key, const char *id, bool brief);

/* Aborts every upload of a segment, whoever began it. */
sf_status sf_s3_remove_unsealed(struct sf_s3 *volume, const char *name, bool brief);
