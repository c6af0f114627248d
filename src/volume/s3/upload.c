/* The requests that begin, fill, complete and abort a multipart upload. */
#include "volume/s3/upload.h"

static void take_id(void *context, const char *path, const char *text)
{
    char **id = context;
    if (!*id && *text && strcmp(path, "InitiateMultipartUploadResult/UploadId") == 0)
        *id = strdup(text);
}

static sf_status ask_for_id(struct sf_s3_upload *self)
{
    struct sf_s3 *volume = self->volume;
    struct sf_s3_key key = sf_s3_key_of(volume, self->name, true);
    self->checksum = volume->checksum;
    struct sf_s3_request request = {
        .method = "POST",
        .key = key.text,
        .query = {{"uploads", ""}},
        .headers = {{"x-amz-checksum-algorithm", self->checksum == SF_S3_CRC32 ? "CRC32" : NULL}},
        .label = self->label.text,
        .body = (const uint8_t *)"",
        .root = "InitiateMultipartUploadResult"};
    struct sf_s3_reply reply;
    sf_status status = sf_s3_send(&volume->client, &request, &reply);
    volume->client.module->parse_xml(reply.xml.data, reply.xml.size, take_id, &self->id);
    free(reply.xml.data);
    self->repeated = reply.tries > 1 || reply.reconnected || !self->id;
    return status;
}

sf_status sf_s3_upload_begin(struct sf_s3_upload *self)
{
    struct sf_s3 *volume = self->volume;
    sf_status status =
        sf_s3_put(volume, sf_s3_key_of(volume, self->name, false).text, NULL, 0, false);
    if (status == SF_EXISTS)
        return sf_fail(status, "it has been started before. Check what else uses the location");
    SF_TRY(status);
    self->marked = true;
    self->label = sf_s3_new_label();
    status = ask_for_id(self);
    /* A store may check the CRC-32 of an object and not of a part. R2 promises only MD5 there. */
    if (status == SF_UNSUPPORTED && self->checksum == SF_S3_CRC32) {
        volume->checksum = SF_S3_MD5;
        status = ask_for_id(self);
    }
    SF_TRY(status);
    return self->id ? SF_OK : sf_fail(SF_IO, "the store gave its upload no id. Upgrade the store");
}

sf_status sf_s3_upload_send(const struct sf_s3_upload *self, size_t part, const uint8_t *data,
                            size_t size, const atomic_bool *stopped, struct sf_s3_ticket *ticket)
{
    struct sf_s3 *volume = self->volume;
    struct sf_s3_key key = sf_s3_key_of(volume, self->name, true);
    char number[24];
    snprintf(number, sizeof number, "%zu", part + 1);
    ticket->sum = sf_s3_sum_of(volume, self->checksum, data, size);
    struct sf_s3_request request = {.method = "PUT",
                                    .key = key.text,
                                    .query = {{"partNumber", number}, {"uploadId", self->id}},
                                    .headers = {{ticket->sum.header, ticket->sum.text}},
                                    .body = data,
                                    .body_bytes = size,
                                    .stopped = stopped};
    struct sf_s3_reply reply;
    SF_TRY(sf_s3_send(&volume->client, &request, &reply));
    memcpy(ticket->etag, reply.etag, sizeof ticket->etag);
    return SF_OK;
}

static void list_parts(const struct sf_s3_upload *self, const struct sf_s3_ticket *tickets,
                       size_t count, struct sf_encoder *out)
{
    sf_put_format(out, "<CompleteMultipartUpload>");
    for (size_t i = 0; i < count; i++) {
        sf_put_format(out, "<Part><PartNumber>%zu</PartNumber><ETag>", i + 1);
        sf_s3_put_xml_text(out, tickets[i].etag);
        sf_put_format(out, "</ETag>");
        if (self->checksum == SF_S3_CRC32)
            sf_put_format(out, "<ChecksumCRC32>%s</ChecksumCRC32>", tickets[i].sum.text);
        sf_put_format(out, "</Part>");
    }
    sf_put_format(out, "</CompleteMultipartUpload>");
}

/* Nothing that fences is this large, so the condition is left out where a store will not have it.
 */
static sf_status send_completion(struct sf_s3 *volume, struct sf_s3_request *request)
{
    struct sf_s3_reply reply;
    request->if_absent &= volume->client.endpoint.dialect == &sf_s3_amazon;
    sf_status status = sf_s3_send(&volume->client, request, &reply);
    if (status == SF_UNSUPPORTED && request->if_absent) {
        request->if_absent = false;
        status = sf_s3_send(&volume->client, request, &reply);
    }
    free(reply.xml.data);
    return status;
}

sf_status sf_s3_upload_complete(struct sf_s3_upload *self, const struct sf_s3_ticket *tickets,
                                size_t count, bool replaces)
{
    struct sf_s3_key key = sf_s3_key_of(self->volume, self->name, true);
    struct sf_encoder body = {0};
    list_parts(self, tickets, count, &body);
    struct sf_s3_request request = {.method = "POST",
                                    .key = key.text,
                                    .query = {{"uploadId", self->id}},
                                    .if_absent = !replaces,
                                    .body = body.data,
                                    .body_bytes = body.size,
                                    .root = "CompleteMultipartUploadResult",
                                    .completes = true};
    sf_status status = body.failed ? sf_fail_memory() : send_completion(self->volume, &request);
    free(body.data);
    /* To repeat a completion whose reply was lost gives either of these. */
    if (status == SF_EXISTS || status == SF_LOST)
        status = sf_s3_check_label(self->volume, key.text, self->label.text, status);
    SF_TRY(status);
    free(self->id);
    self->id = NULL;
    return SF_OK;
}

sf_status sf_s3_abort(struct sf_s3 *volume, const char *key, const char *id, bool brief)
{
    struct sf_s3_request request = {
        .method = "DELETE", .key = key, .query = {{"uploadId", id}}, .brief = brief};
    sf_status status = sf_s3_send(&volume->client, &request, &(struct sf_s3_reply){0});
    return status == SF_LOST || status == SF_NOT_FOUND ? SF_OK : status;
}

/* The marker goes last, so that an upload which is left can always be found. */
sf_status sf_s3_remove_unsealed(struct sf_s3 *volume, const char *name, bool brief)
{
    struct sf_s3_key key = sf_s3_key_of(volume, name, true);
    struct sf_listing ids = {0};
    sf_status status = sf_s3_list_uploads(volume, key.text, brief, &ids);
    for (size_t i = 0; status == SF_OK && i < ids.count; i++)
        status = sf_s3_abort(volume, key.text, ids.all[i].name, brief);
    sf_listing_free(&ids);
    SF_TRY(status);
    return sf_s3_delete(volume, sf_s3_key_of(volume, name, false).text, brief);
}

/* After a failure here the marker stays, and the run's holder clears it away like any leftover. */
void sf_s3_upload_end(struct sf_s3_upload *self)
{
    struct sf_s3 *volume = self->volume;
    if (self->marked && self->repeated)
        (void)sf_s3_remove_unsealed(volume, self->name, true);
    else if (self->marked &&
             (!self->id || sf_s3_abort(volume, sf_s3_key_of(volume, self->name, true).text,
                                       self->id, true) == SF_OK))
        (void)sf_s3_delete(volume, sf_s3_key_of(volume, self->name, false).text, true);
    free(self->id);
}
