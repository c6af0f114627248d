/* The bucket and the prefix that a location names. */
#pragma once

#include "volume/s3/s3.h"

enum {
    SF_S3_BUCKET_BYTES = 256,
    SF_S3_KEY_BYTES = 1025,
    /* The longest name of a segment, and its suffix, must still fit in a key. */
    SF_S3_PREFIX_BYTES = 881
};

struct sf_s3_location {
    char bucket[SF_S3_BUCKET_BYTES];
    char prefix[SF_S3_PREFIX_BYTES]; /* "", or it ends with a slash */
};

/* The prefix is read as a path is, so that a run has one place in a bucket and in a copy of it. */
sf_status sf_s3_location_parse(const char *text, struct sf_s3_location *location);
