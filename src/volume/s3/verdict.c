/* Sorts replies by S3's error codes, and gives each failure its remedy. */
#include "volume/s3/verdict.h"

#include "base/util.h"

#include <ctype.h>

/* A store takes a signature that is up to 15 minutes off. */
#define SKEW_MS 240000

#define NEW_KEYS "Log in again, or give keys from a profile or a role, which are renewed"
#define CHECK_KEYS "Check the keys, and that AWS_ENDPOINT_URL names the store that they are for"

static const struct rule {
    const char *code;
    sf_status status;
    enum sf_s3_cure cure;
    const char *remedy;
} rules[] = {
    {"NoSuchKey", SF_NOT_FOUND, SF_S3_NO_CURE, NULL},
    {"NoSuchUpload", SF_LOST, SF_S3_NO_CURE, "Check what else uses the location"},
    {"InvalidPart", SF_LOST, SF_S3_NO_CURE, "Check what else uses the location"},
    {"NoSuchBucket", SF_IO, SF_S3_NO_CURE,
     "Check its name and AWS_ENDPOINT_URL, or make it with `aws s3 mb`"},
    {"InvalidObjectState", SF_IO, SF_S3_NO_CURE,
     "It has been archived. Bring it back with `aws s3api restore-object`"},
    {"QuotaExceeded", SF_NO_SPACE, SF_S3_NO_CURE, NULL},
    {"XMinioAdminBucketQuotaExceeded", SF_NO_SPACE, SF_S3_NO_CURE, NULL},
    {"XMinioStorageFull", SF_NO_SPACE, SF_S3_NO_CURE, NULL},
    {"NotImplemented", SF_UNSUPPORTED, SF_S3_NO_CURE, "Upgrade the store"},
    {"ExpiredToken", SF_DENIED, SF_S3_RENEW_KEYS, NEW_KEYS},
    {"TokenRefreshRequired", SF_DENIED, SF_S3_RENEW_KEYS, NEW_KEYS},
    {"InvalidToken", SF_DENIED, SF_S3_RENEW_KEYS, NEW_KEYS},
    {"InvalidTokenId", SF_DENIED, SF_S3_RENEW_KEYS, NEW_KEYS},
    {"InvalidAccessKeyId", SF_DENIED, SF_S3_RENEW_KEYS, CHECK_KEYS},
    {"SignatureDoesNotMatch", SF_DENIED, SF_S3_RENEW_KEYS, CHECK_KEYS},
    {"RequestTimeout", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"IncompleteBody", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"BadDigest", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"XAmzContentChecksumMismatch", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"ConditionalRequestConflict", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"OperationAborted", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    /* AWS's own clients try these again under any status. KMS throttles with 400. */
    {"SlowDown", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"Throttling", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"ThrottlingException", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"KMS.ThrottlingException", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"RequestLimitExceeded", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"BandwidthLimitExceeded", SF_UNREACHABLE, SF_S3_WAIT, NULL},
    {"PriorRequestNotComplete", SF_UNREACHABLE, SF_S3_WAIT, NULL},
};

/* What is not a store's own success must never pass for an empty run, or for a durable write. */
static bool is_success(const struct sf_s3_request *request, const struct sf_s3_reply *reply)
{
    if (reply->status / 100 != 2 || *reply->code)
        return false;
    if (request->root)
        return strcmp(reply->root, request->root) == 0;
    return strcmp(request->method, "DELETE") == 0 ? reply->xml.size == 0 : *reply->etag != '\0';
}

static struct rule by_status(const struct sf_s3_request *request, const struct sf_s3_reply *reply)
{
    /* A reply to HEAD has no code. Any other without one comes from something on the way. */
    bool headless = strcmp(request->method, "HEAD") == 0, own = headless || *reply->code;
    int status = reply->status;
    if (status == 412)
        return (struct rule){.status = SF_EXISTS};
    if (status == 501)
        return (struct rule){.status = SF_UNSUPPORTED, .remedy = "Upgrade the store"};
    /* R2 answers 401 to keys that it does not know, or that have expired. */
    if (status == 401 || (headless && (status == 400 || status == 403)))
        return (struct rule){.status = SF_DENIED, .cure = SF_S3_RENEW_KEYS, .remedy = CHECK_KEYS};
    if (status == 403)
        return (struct rule){.status = SF_DENIED,
                             .remedy = "Allow the keys s3:ListBucket, s3:GetObject and, to save, "
                                       "s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload "
                                       "and s3:ListBucketMultipartUploads"};
    if (status == 404 && headless)
        return (struct rule){.status = SF_NOT_FOUND};
    if (own && status / 100 == 4 && status != 408 && status != 429)
        return (struct rule){.status = SF_IO};
    return (struct rule){.status = SF_UNREACHABLE,
                         .cure = SF_S3_WAIT,
                         .remedy = own || status >= 500 ? NULL : "That is no reply of an S3 store"};
}

static struct rule find_rule(const struct sf_s3_request *request, const struct sf_s3_reply *reply)
{
    if (!request->key && strcmp(reply->code, "NoSuchKey") == 0)
        return (struct rule){.status = SF_IO, .remedy = "Leave the bucket out of AWS_ENDPOINT_URL"};
    /* S3 wants such an upload begun anew. */
    if (request->completes && strcmp(reply->code, "ConditionalRequestConflict") == 0)
        return (struct rule){.status = SF_LOST, .remedy = "Check what else uses the location"};
    for (size_t i = 0; i < SF_COUNT(rules); i++)
        if (strcmp(rules[i].code, reply->code) == 0)
            return rules[i];
    return by_status(request, reply);
}

/* The start is enough to go by, since a message may have been cut. */
static bool quotes(const char *message, const char *secret)
{
    return *secret && memmem(message, strlen(message), secret, sf_min(strlen(secret), 16));
}

static void explain(const struct sf_s3_signer *signer, const struct sf_s3_reply *reply,
                    const char *remedy)
{
    char words[sizeof reply->code + sizeof reply->message + 2];
    bool safe = *reply->message && !quotes(reply->message, signer->keys->secret) &&
                !quotes(reply->message, signer->keys->token);
    size_t length = (size_t)snprintf(words, sizeof words, "%s%s%s", reply->code, safe ? ", " : "",
                                     safe ? reply->message : "");
    for (size_t i = 0; i < length; i++)
        words[i] = iscntrl((unsigned char)words[i]) ? ' ' : words[i];
    length -= length > 0 && words[length - 1] == '.';
    sf_error_set("%s answers %d%s%.*s%s%s", signer->endpoint->host, reply->status,
                 length > 0 ? " " : "", (int)length, words, remedy ? ". " : "",
                 remedy ? remedy : "");
}

struct sf_s3_verdict sf_s3_judge(const struct sf_s3_signer *signer,
                                 const struct sf_s3_request *request, enum sf_http_outcome outcome,
                                 const struct sf_s3_reply *reply)
{
    const struct sf_s3_endpoint *endpoint = signer->endpoint;
    if (outcome == SF_HTTP_UNTRUSTED)
        return (struct sf_s3_verdict){
            .status = sf_fail(SF_DENIED,
                              "the certificate of %s cannot be verified (%s). If the store is your "
                              "own, name its authority's certificate in AWS_CA_BUNDLE",
                              endpoint->host, reply->message)};
    if (outcome == SF_HTTP_BROKEN)
        return (struct sf_s3_verdict){
            sf_fail(SF_UNREACHABLE, "%s fails: %s", endpoint->host, reply->message), SF_S3_WAIT};
    if (is_success(request, reply))
        return (struct sf_s3_verdict){.status = SF_OK};

    struct rule rule = find_rule(request, reply);
    bool refused = reply->status == 400 || reply->status == 403;
    if ((reply->status / 100 == 3 || reply->status == 400) && *reply->region &&
        strcmp(reply->region, endpoint->region) != 0)
        rule = (struct rule){NULL, SF_IO, SF_S3_MOVE_REGION, "Set AWS_REGION to the bucket's"};
    else if (refused && reply->date_ms > 0 && llabs(reply->date_ms - signer->time_ms) > SKEW_MS)
        rule.cure = SF_S3_SET_CLOCK;
    else if (request->corrupt && reply->status == 400 && rule.cure == SF_S3_WAIT &&
             strcmp(reply->code, "RequestTimeout") != 0)
        rule = (struct rule){.status = SF_DAMAGED};
    explain(signer, reply, rule.remedy);
    return (struct sf_s3_verdict){rule.status, rule.cure};
}
