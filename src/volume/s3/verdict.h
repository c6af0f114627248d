/* What a store's reply means, and what to do about it. */
#pragma once

#include "volume/s3/request.h"

enum sf_s3_cure {
    SF_S3_NO_CURE, /* it succeeded, or would fail again */
    SF_S3_WAIT,    /* the store is busy or away */
    SF_S3_RENEW_KEYS,
    SF_S3_SET_CLOCK,
    SF_S3_MOVE_REGION
};

struct sf_s3_verdict {
    sf_status status; /* if nothing cures it */
    enum sf_s3_cure cure;
};

/*
 * `signer` is as the request was signed, with its clock run on to now. A failure has its message,
 * which holds no secret.
 */
struct sf_s3_verdict sf_s3_judge(const struct sf_s3_signer *signer,
                                 const struct sf_s3_request *request, enum sf_http_outcome outcome,
                                 const struct sf_s3_reply *reply);
