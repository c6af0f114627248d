/* Writing, stamping and deleting whole objects. */
#include "base/log.h"
#include "base/overlap.h"
#include "base/util.h"
#include "volume/directory/directory.h"
#include "volume/s3/bucket.h"

#include <endian.h>
#include <openssl/evp.h>

#define RENEWED "renewed-"
enum { MAX_KEYS_IN_DELETE = 1000 };

struct sf_s3_key sf_s3_key_of(const struct sf_s3 *self, const char *name, bool sealed)
{
    struct sf_s3_key key;
    snprintf(key.text, sizeof key.text, "%s%.127s%s", self->client.location.prefix, name,
             sf_file_suffix(sealed));
    return key;
}

struct sf_s3_sum sf_s3_sum_of(const struct sf_s3 *self, enum sf_s3_checksum kind,
                              const uint8_t *data, size_t size)
{
    struct sf_s3_sum sum = {.header = kind == SF_S3_CRC32 ? "x-amz-checksum-crc32" : "content-md5"};
    uint8_t digest[EVP_MAX_MD_SIZE] = {0};
    size_t length = sizeof(uint32_t);
    if (kind == SF_S3_CRC32)
        memcpy(digest, &(uint32_t){htobe32(self->client.module->crc32(data, size))}, length);
    else /* A system in FIPS mode has MD5 only when it is asked so. */
        EVP_Q_digest(NULL, "MD5", "-fips", data, size, digest, &length);
    EVP_EncodeBlock((uint8_t *)sum.text, digest, (int)length);
    return sum;
}

struct sf_s3_label sf_s3_new_label(void)
{
    struct sf_s3_label label;
    snprintf(label.text, sizeof label.text, "%016" PRIx64 "%016" PRIx64, sf_random(), sf_random());
    return label;
}

sf_status sf_s3_check_label(struct sf_s3 *self, const char *key, const char *label,
                            sf_status otherwise)
{
    struct sf_error refusal = {0};
    struct sf_s3_reply reply;
    sf_error_keep(&refusal, otherwise);
    sf_status status =
        sf_s3_send(&self->client, &(struct sf_s3_request){.method = "HEAD", .key = key}, &reply);
    if (status != SF_NOT_FOUND)
        SF_TRY(status);
    return status == SF_OK && strcmp(reply.label, label) == 0 ? SF_OK : sf_error_raise(&refusal);
}

static sf_status put(struct sf_s3 *self, struct sf_s3_request request)
{
    struct sf_s3_reply reply;
    request.method = "PUT";
    request.body = request.body ? request.body : (const uint8_t *)"";
    struct sf_s3_sum sum = sf_s3_sum_of(self, self->checksum, request.body, request.body_bytes);
    request.headers[0] = (struct sf_s3_pair){sum.header, sum.text};
    return sf_s3_send(&self->client, &request, &reply);
}

sf_status sf_s3_put(struct sf_s3 *self, const char *key, const uint8_t *data, size_t size,
                    bool replaces)
{
    struct sf_s3_label label = sf_s3_new_label();
    sf_status status = put(self, (struct sf_s3_request){.key = key,
                                                        .label = label.text,
                                                        .if_absent = !replaces,
                                                        .body = data,
                                                        .body_bytes = size});
    /* What is in the way may be this very write, if its reply was lost. libcurl may have repeated
     * it unseen, so the count of tries does not tell. */
    return status == SF_EXISTS ? sf_s3_check_label(self, key, label.text, status) : status;
}

/* The store's own times are in whole seconds, so a renewal also puts its time in the label. */
sf_status sf_s3_stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms)
{
    struct sf_s3 *self = sf_s3_of(volume);
    struct sf_s3_key key = sf_s3_key_of(self, name, true);
    struct sf_s3_request request = {.method = "HEAD", .key = key.text, .brief = true};
    struct sf_s3_reply reply;
    sf_status status = sf_s3_send(&self->client, &request, &reply);
    SF_TRY(sf_in_context(status, "cannot read the time of %s", name));
    uint64_t renewed_ms;
    bool renewed = strncmp(reply.label, RENEWED, strlen(RENEWED)) == 0 &&
                   sf_parse_number(reply.label + strlen(RENEWED), 0, INT64_MAX, &renewed_ms);
    *time_ms = renewed ? (int64_t)renewed_ms : reply.modified_ms;
    if (!renew)
        return SF_OK;
    if (reply.whole_bytes > 0)
        return sf_fail(SF_UNSUPPORTED,
                       "cannot renew the time of %s: it would have to be written "
                       "again",
                       name);
    SF_TRY(sf_s3_probe(self));
    struct sf_s3_label label;
    *time_ms = sf_s3_time_ms(&self->client);
    snprintf(label.text, sizeof label.text, RENEWED "%" PRId64, *time_ms);
    request.label = label.text;
    status = put(self, request);
    return sf_in_context(status, "cannot renew the time of %s", name);
}

sf_status sf_s3_delete(struct sf_s3 *self, const char *key, bool brief)
{
    struct sf_s3_reply reply;
    sf_status status =
        sf_s3_send(&self->client,
                   &(struct sf_s3_request){.method = "DELETE", .key = key, .brief = brief}, &reply);
    return status == SF_NOT_FOUND ? SF_OK : status;
}

/* ---- Many at once ---- */

static void note_failure(void *failed, const char *path, const char *text)
{
    (void)text;
    *(bool *)failed |= strcmp(path, "DeleteResult/Error") == 0;
}

/* SF_PENDING means that some may be left. */
static sf_status delete_together(struct sf_s3 *self, const struct sf_name_text *names, size_t count)
{
    struct sf_encoder body = {0};
    sf_put_format(&body, "<Delete><Quiet>true</Quiet>");
    for (size_t i = 0; i < count; i++) {
        sf_put_format(&body, "<Object><Key>");
        sf_s3_put_xml_text(&body, sf_s3_key_of(self, names[i].text, true).text);
        sf_put_format(&body, "</Key></Object>");
    }
    sf_put_format(&body, "</Delete>");
    struct sf_s3_sum sum = sf_s3_sum_of(self, SF_S3_MD5, body.data, body.size);
    struct sf_s3_request request = {.method = "POST",
                                    .query = {{"delete", ""}},
                                    .headers = {{sum.header, sum.text}},
                                    .body = body.data,
                                    .body_bytes = body.size,
                                    .root = "DeleteResult"};
    struct sf_s3_reply reply = {0};
    sf_status status = body.failed ? sf_fail_memory() : sf_s3_send(&self->client, &request, &reply);
    bool failed = false;
    self->client.module->parse_xml(reply.xml.data, reply.xml.size, note_failure, &failed);
    free(reply.xml.data);
    free(body.data);
    if (status != SF_UNSUPPORTED && !(status == SF_IO && reply.status == 400))
        return status == SF_OK && failed ? SF_PENDING : status;
    self->deletes_singly = true;
    sf_note("%s takes one request for each file that is removed: %s", self->base.location,
            sf_error_message());
    return SF_PENDING;
}

struct deletion {
    struct sf_volume *volume;
    const struct sf_name_text *names;
};

static sf_status delete_one(void *context, size_t number)
{
    const struct deletion *it = context;
    return it->volume->ops->remove(it->volume, it->names[number].text, true);
}

sf_status sf_s3_delete_many(struct sf_volume *volume, const struct sf_name_text *names,
                            size_t count)
{
    struct sf_s3 *self = sf_s3_of(volume);
    for (size_t first = 0; first < count; first += MAX_KEYS_IN_DELETE) {
        size_t end = sf_min(count, first + MAX_KEYS_IN_DELETE);
        sf_status status = end - first > 1 && !self->deletes_singly
                               ? delete_together(self, names + first, end - first)
                               : SF_PENDING;
        if (status != SF_PENDING)
            SF_TRY(sf_in_context(status, "cannot remove %s", names[first].text));
        /* Alone, each is tried again if it can be, or else fails with its own cause. */
        if (status == SF_PENDING)
            SF_TRY(sf_overlap(end - first, volume->readers, delete_one,
                              &(struct deletion){volume, names + first}));
    }
    return SF_OK;
}

void sf_s3_put_xml_text(struct sf_encoder *out, const char *text)
{
    for (size_t plain; *text; text += plain + (text[plain] != '\0')) {
        plain = strcspn(text, "&<>");
        sf_put_bytes(out, text, plain);
        if (text[plain])
            sf_put_format(out, "&#%d;", text[plain]);
    }
}
