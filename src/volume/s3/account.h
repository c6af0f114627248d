/* What AWS's variables and files say: the keys, and where the store is. */
#pragma once

#include "base/environment.h"

enum { SF_S3_SECRET_BYTES = 512, SF_S3_TOKEN_BYTES = 16 << 10, SF_S3_REGION_BYTES = 64 };

struct sf_s3_keys {
    char id[SF_S3_SECRET_BYTES], secret[SF_S3_SECRET_BYTES], token[SF_S3_TOKEN_BYTES];
    int64_t expiry_ms; /* since 1970; or 0 */
};

struct sf_s3_account {
    /* As it was when the volume was opened, since a program may change its own at any time. */
    char **environment;
    bool renewable; /* the keys come from a process */
    struct sf_s3_keys keys;
    char region[SF_S3_REGION_BYTES];
    char endpoint[PATH_MAX], ca_bundle[PATH_MAX]; /* "" for AWS's, and for the host's */
    char addressing_style[16];
};

/* Free it after a failure too. */
sf_status sf_s3_account_find(struct sf_s3_account *account, double patience_seconds);
void sf_s3_account_free(struct sf_s3_account *account);

/* Asks the process again. It changes nothing in the account. */
sf_status sf_s3_account_renew(const struct sf_s3_account *account, double patience_seconds,
                              struct sf_s3_keys *keys);

/* For a command that opens many runs: botocore, which is slow to start, is then asked only once. */
void sf_s3_account_remember(void);
