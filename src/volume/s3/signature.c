/*
 * Writes a request's URL and headers, and signs them with AWS's Signature Version 4. libcurl can
 * sign too, but 7.88 sends the date twice if it is given one, as a skewed clock needs.
 */
#include "base/util.h"
#include "volume/s3/request.h"

#include <openssl/hmac.h>
#include <openssl/sha.h>

/* A checksum guards the body, at a fraction of the cost of SHA-256. */
#define PAYLOAD "UNSIGNED-PAYLOAD"
enum { MAX_HEADERS = SF_S3_PAIRS + 7 };

struct header {
    char name[48];
    const char *value;
};

struct signing {
    const struct sf_s3_signer *signer;
    char host[SF_S3_BUCKET_BYTES + SF_S3_HOST_BYTES], time[sizeof "YYYYmmddTHHMMSSZ"];
    struct sf_encoder path, query, names;
    struct header headers[MAX_HEADERS];
    size_t header_count;
};

struct hex {
    char text[2 * SHA256_DIGEST_LENGTH + 1];
};

static struct hex hex_of(const uint8_t digest[SHA256_DIGEST_LENGTH])
{
    struct hex out;
    for (size_t i = 0; i < SHA256_DIGEST_LENGTH; i++)
        snprintf(out.text + 2 * i, 3, "%02x", digest[i]);
    return out;
}

static void put_escaped(const struct signing *self, struct sf_encoder *out, const char *text)
{
    char *escaped = self->signer->module->escape(text);
    out->failed |= !escaped;
    sf_put_format(out, "%s", escaped ? escaped : "");
    free(escaped);
}

static void write_target(struct signing *self, const struct sf_s3_request *request)
{
    const struct sf_s3_endpoint *endpoint = self->signer->endpoint;
    const char *bucket = self->signer->bucket;
    bool in_host = endpoint->virtual_host;
    snprintf(self->host, sizeof self->host, "%s%s%s", in_host ? bucket : "", in_host ? "." : "",
             endpoint->host);
    sf_put_format(&self->path, "%s%s%s", endpoint->root, in_host && request->key ? "" : "/",
                  in_host ? "" : bucket);
    char key[SF_S3_KEY_BYTES];
    snprintf(key, sizeof key, "%s", request->key ? request->key : "");
    for (char *rest = request->key ? key : NULL; rest;) {
        sf_put_format(&self->path, "/");
        put_escaped(self, &self->path, strsep(&rest, "/"));
    }
    sf_put_format(&self->query, "%s", "");
    for (const struct sf_s3_pair *at = request->query; at < request->query + SF_S3_PAIRS; at++) {
        if (!at->value)
            continue;
        sf_put_format(&self->query, "%s%s=", self->query.size > 0 ? "&" : "", at->name);
        put_escaped(self, &self->query, at->value);
    }
}

static void add_header(struct signing *self, const char *family, const char *name,
                       const char *value)
{
    if (!value || !*value)
        return;
    struct header *header = &self->headers[self->header_count++];
    snprintf(header->name, sizeof header->name, "%s%s", family, name);
    header->value = value;
}

static int header_order(const void *a, const void *b)
{
    return strcmp(((const struct header *)a)->name, ((const struct header *)b)->name);
}

static void choose_headers(struct signing *self, const struct sf_s3_request *request)
{
    const struct sf_s3_dialect *dialect = self->signer->endpoint->dialect;
    for (size_t i = 0; i < SF_S3_PAIRS; i++)
        add_header(self, "", request->headers[i].name, request->headers[i].value);
    add_header(self, "", "host", self->host);
    add_header(self, "", "content-type", request->body ? "application/octet-stream" : NULL);
    add_header(self, "", dialect->if_absent, request->if_absent ? dialect->if_absent_value : NULL);
    add_header(self, dialect->family, "content-sha256", PAYLOAD);
    add_header(self, dialect->family, "date", self->time);
    add_header(self, dialect->family, "meta-stillframe", request->label);
    add_header(self, dialect->family, "security-token", self->signer->keys->token);
    sf_sort(self->headers, self->header_count, sizeof *self->headers, header_order);
    for (size_t i = 0; i < self->header_count; i++)
        sf_put_format(&self->names, "%s%s", i > 0 ? ";" : "", self->headers[i].name);
}

static bool digest_request(const struct signing *self, const char *method, struct hex *hex)
{
    struct sf_encoder out = {0};
    uint8_t digest[SHA256_DIGEST_LENGTH] = {0};
    sf_put_format(&out, "%s\n%s\n%s\n", method, self->path.data, self->query.data);
    for (size_t i = 0; i < self->header_count; i++)
        sf_put_format(&out, "%s:%s\n", self->headers[i].name, self->headers[i].value);
    sf_put_format(&out, "\n%s\n" PAYLOAD, self->names.data);
    bool done = !out.failed && SHA256(out.data, out.size, digest);
    free(out.data);
    *hex = hex_of(digest);
    return done;
}

static void authorize(const struct signing *self, const char *method, struct sf_encoder *out)
{
    const struct sf_s3_signer *signer = self->signer;
    const struct sf_s3_dialect *dialect = signer->endpoint->dialect;
    char day[sizeof "YYYYmmdd"], scope[2 * SF_S3_REGION_BYTES], statement[2 * sizeof scope];
    char key[2 * SF_S3_SECRET_BYTES];
    struct hex digest;
    out->failed |= !digest_request(self, method, &digest);
    snprintf(day, sizeof day, "%.8s", self->time);
    snprintf(scope, sizeof scope, "%s/%s/%s/%s", day, signer->endpoint->region, dialect->service,
             dialect->scope_end);
    snprintf(statement, sizeof statement, "%s\n%s\n%s\n%s", dialect->algorithm, self->time, scope,
             digest.text);
    const char *steps[] = {day, signer->endpoint->region, dialect->service, dialect->scope_end,
                           statement};
    int key_bytes = snprintf(key, sizeof key, "%s%s", dialect->key_start, signer->keys->secret);
    uint8_t code[SHA256_DIGEST_LENGTH] = {0};
    for (size_t i = 0; i < SF_COUNT(steps); i++) {
        out->failed |= !HMAC(EVP_sha256(), key, key_bytes, (const uint8_t *)steps[i],
                             strlen(steps[i]), code, NULL);
        memcpy(key, code, sizeof code);
        key_bytes = sizeof code;
    }
    explicit_bzero(key, sizeof key);
    sf_put_format(out, "authorization: %s Credential=%s/%s, SignedHeaders=%s, Signature=%s%c",
                  dialect->algorithm, signer->keys->id, scope, self->names.data, hex_of(code).text,
                  '\0');
}

sf_status sf_s3_sign(const struct sf_s3_signer *signer, const struct sf_s3_request *request,
                     struct sf_s3_signed *result)
{
    struct signing self = {.signer = signer};
    struct tm calendar;
    gmtime_r(&(time_t){signer->time_ms / 1000}, &calendar);
    strftime(self.time, sizeof self.time, "%Y%m%dT%H%M%SZ", &calendar);
    write_target(&self, request);
    choose_headers(&self, request);
    *result = (struct sf_s3_signed){0};
    bool failed = self.path.failed || self.query.failed || self.names.failed;
    if (!failed) {
        sf_put_format(&result->url, "http%s://%s%s%s%s", signer->endpoint->secure ? "s" : "",
                      self.host, self.path.data, self.query.size > 0 ? "?" : "", self.query.data);
        for (size_t i = 0; i < self.header_count; i++)
            sf_put_format(&result->headers, "%s: %s%c", self.headers[i].name, self.headers[i].value,
                          '\0');
        authorize(&self, request->method, &result->headers);
    }
    free(self.path.data);
    free(self.query.data);
    free(self.names.data);
    return failed || result->url.failed || result->headers.failed ? sf_fail_memory() : SF_OK;
}

void sf_s3_signed_free(struct sf_s3_signed *result)
{
    free(result->url.data);
    free(result->headers.data);
}
