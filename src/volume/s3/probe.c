/* Tries a store out before the first write. A store may ignore a header that it does not know. */
#include "base/log.h"
#include "volume/s3/upload.h"

/* Two would do, but a job that prunes may remove the object in between. */
enum { MAX_WRITES = 4 };

struct trial {
    struct sf_s3 *volume;
    struct sf_s3_key key;
    bool exists;
};

static sf_status put_if_absent(struct trial *trial, enum sf_s3_checksum kind, bool corrupt)
{
    struct sf_s3_sum sum = sf_s3_sum_of(trial->volume, kind, (const uint8_t *)"0", 1);
    struct sf_s3_request request = {.method = "PUT",
                                    .key = trial->key.text,
                                    .headers = {{sum.header, sum.text}},
                                    .if_absent = true,
                                    .body = (const uint8_t *)(corrupt ? "1" : "0"),
                                    .body_bytes = 1,
                                    .corrupt = corrupt};
    sf_status status = sf_s3_send(&trial->volume->client, &request, &(struct sf_s3_reply){0});
    trial->exists |= status == SF_OK || status == SF_EXISTS;
    return status;
}

/* CRC-32 is far faster than MD5, but only MD5 has always been part of S3. */
static sf_status choose_checksum(struct trial *trial, bool may_have_crc, enum sf_s3_checksum *kind)
{
    sf_status status = may_have_crc ? put_if_absent(trial, SF_S3_CRC32, true) : SF_OK;
    *kind = status == SF_DAMAGED ? SF_S3_CRC32 : SF_S3_MD5;
    return status == SF_UNREACHABLE || status == SF_DENIED ? status : SF_OK;
}

static sf_status check_fencing(struct trial *trial, enum sf_s3_checksum kind)
{
    sf_status status = SF_OK;
    for (int writes = 0; status == SF_OK && writes < MAX_WRITES; writes++)
        status = put_if_absent(trial, kind, false);
    if (status != SF_OK && status != SF_UNSUPPORTED)
        return status == SF_EXISTS ? SF_OK : status;
    return sf_fail(SF_UNSUPPORTED,
                   "the store does not enforce conditional writes (If-None-Match), so two jobs "
                   "could take one run. Upgrade it, or name another location");
}

/* Without these rights all would go well until a kill, and then the next job could not begin. */
static sf_status check_resuming(const struct trial *trial)
{
    struct sf_s3_request get = {.method = "GET", .key = trial->key.text};
    struct sf_s3_reply reply;
    sf_status status = sf_s3_send(&trial->volume->client, &get, &reply);
    if (status != SF_NOT_FOUND)
        SF_TRY(status);
    /* Only a read tells, since R2 names a version for each write and keeps none. */
    if (reply.versioned)
        sf_warn_once("the bucket of %s keeps versions, so snapshots that are pruned go on costing "
                     "money. Give it a lifecycle rule that expires noncurrent versions",
                     trial->volume->base.location);
    struct sf_listing ids = {0};
    status = sf_s3_list_uploads(trial->volume, trial->key.text, false, &ids);
    sf_listing_free(&ids);
    SF_TRY(status);
    status = sf_s3_abort(trial->volume, trial->key.text, "none", false);
    return status == SF_DENIED || status == SF_UNREACHABLE ? status : SF_OK;
}

static sf_status probe(struct sf_s3 *self)
{
    struct trial trial = {.volume = self};
    enum sf_s3_checksum kind;
    char name[SF_SEGMENT_NAME_BYTES];
    snprintf(name, sizeof name, SF_TRIAL_PREFIX "%" PRIu32 "-%08" PRIx32 ".0.0.data",
             (uint32_t)sf_random(), (uint32_t)sf_random());
    trial.key = sf_s3_key_of(self, name, false);
    struct sf_error error = {0};
    sf_error_keep(&error,
                  choose_checksum(&trial, self->client.endpoint.dialect == &sf_s3_amazon, &kind));
    if (error.status == SF_OK)
        sf_error_keep(&error, check_fencing(&trial, kind));
    if (error.status == SF_OK)
        sf_error_keep(&error, check_resuming(&trial));
    /* Keys that may not delete could never prune, so that is refused too. */
    if (trial.exists)
        sf_error_keep(&error, sf_s3_delete(self, trial.key.text, error.status == SF_UNREACHABLE));
    SF_TRY(sf_error_raise(&error));
    self->checksum = kind;
    return SF_OK;
}

sf_status sf_s3_probe(struct sf_s3 *self)
{
    pthread_mutex_lock(&self->probing);
    sf_status status = self->checksum == SF_S3_UNPROBED ? probe(self) : SF_OK;
    pthread_mutex_unlock(&self->probing);
    return sf_in_context(status, "cannot write to %s", self->base.location);
}
