/* Where a bucket's requests go, and how they get there. */
#pragma once

#include "volume/s3/account.h"
#include "volume/s3/location.h"

enum { SF_S3_HOST_BYTES = 320, SF_S3_ROOT_BYTES = 256 };

/* GCS takes a condition only in a request that is written in its own words. */
struct sf_s3_dialect {
    const char *algorithm, *service, *scope_end, *key_start; /* of a signature */
    const char *family;                                      /* how its own headers start */
    const char *if_absent, *if_absent_value;
};

extern const struct sf_s3_dialect sf_s3_amazon, sf_s3_google;

struct sf_s3_endpoint {
    bool secure;
    bool virtual_host;           /* the bucket is in the host's name, and not in the path */
    char host[SF_S3_HOST_BYTES]; /* with any port, and without the bucket */
    char root[SF_S3_ROOT_BYTES]; /* what every path starts with, or "" */
    char region[SF_S3_REGION_BYTES];
    const struct sf_s3_dialect *dialect;
    char ca_bundle[PATH_MAX];
    const char *proxy, *no_proxy; /* these two lie in the account */
};

sf_status sf_s3_endpoint_find(const struct sf_s3_account *account, const char *bucket,
                              struct sf_s3_endpoint *endpoint);

/*
 * Follows a store's word that the bucket is in another region. Only the region's part of the host's
 * name changes, so no reply can send the keys elsewhere. False if it is no region's name.
 */
bool sf_s3_endpoint_move(struct sf_s3_endpoint *endpoint, const char *region);
