/* Reads an endpoint's URL, and finds the certificates and the proxy for it. */
#include "volume/s3/endpoint.h"

#include "base/util.h"

#include <fnmatch.h>

#define FIRST_REGION "us-east-1"

const struct sf_s3_dialect sf_s3_amazon = {
    "AWS4-HMAC-SHA256", "s3", "aws4_request", "AWS4", "x-amz-", "if-none-match", "*"};
const struct sf_s3_dialect sf_s3_google = {
    "GOOG4-HMAC-SHA256",          "storage", "goog4_request", "GOOG4", "x-goog-",
    "x-goog-if-generation-match", "0"};

static bool is_region(const char *text)
{
    return *text && strlen(text) < SF_S3_REGION_BYTES && sf_is_plain_name(text) &&
           !strchr(text, '.');
}

static sf_status read_url(const char *url, struct sf_s3_endpoint *self)
{
    if (strchr(url, '@'))
        return sf_fail(SF_INVALID, "the endpoint's URL holds keys. Put them in AWS_ACCESS_KEY_ID "
                                   "and AWS_SECRET_ACCESS_KEY");
    self->secure = strncasecmp(url, "https://", strlen("https://")) == 0;
    if (!self->secure && strncasecmp(url, "http://", strlen("http://")) != 0)
        return sf_fail(SF_INVALID, "the endpoint is \"%.200s\". Start it with https:// or http://",
                       url);
    const char *host = strchr(url, '/') + 2, *root = host + strcspn(host, "/");
    size_t host_length = (size_t)(root - host), root_length = strlen(root);
    while (root_length > 0 && root[root_length - 1] == '/')
        root_length--;
    if (host_length == 0 || host_length >= sizeof self->host - SF_S3_REGION_BYTES ||
        root_length >= sizeof self->root || host[strspn(host, SF_PLAIN_LETTERS ":[]/")])
        return sf_fail(SF_INVALID, "the endpoint is \"%.200s\". Give one like https://HOST:PORT",
                       url);
    snprintf(self->host, sizeof self->host, "%.*s", (int)host_length, host);
    snprintf(self->root, sizeof self->root, "%.*s", (int)root_length, root);
    return SF_OK;
}

/* A wheel's libcurl was built on another system, so the place that it knows may not exist here. */
static sf_status find_ca_bundle(const struct sf_s3_account *account, char path[PATH_MAX])
{
    static const char *const variables[] = {"REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"};
    static const char *const places[] = {"/etc/ssl/certs/ca-certificates.crt",
                                         "/etc/pki/tls/certs/ca-bundle.crt",
                                         "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};
    const char *found = account->ca_bundle;
    for (size_t i = 0; !*found && i < SF_COUNT(variables); i++)
        found = sf_variable_in(account->environment, variables[i]);
    for (size_t i = 0; !*found && i < SF_COUNT(places); i++)
        found = access(places[i], R_OK) == 0 ? places[i] : "";
    if (!*found)
        return sf_fail(SF_INVALID, "this machine has no certificates to verify a store by. Install "
                                   "ca-certificates, or name a bundle in AWS_CA_BUNDLE");
    char given[PATH_MAX];
    SF_TRY(sf_expand_home(found, given));
    /* The path is made absolute, since the program may change its directory. */
    return realpath(given, path)
               ? SF_OK
               : sf_fail(SF_INVALID,
                         "cannot read the certificates in %.600s (%s). Check AWS_CA_BUNDLE", given,
                         strerror(errno));
}

/* Another name of that domain may be a user's own store, on EC2 or behind a load balancer. */
static bool is_amazon(const char *host)
{
    return fnmatch("s3[.-]*amazonaws.com*", host, 0) == 0 && !strstr(host, ".elb.");
}

/* This takes in its regional and its private endpoints. */
static bool is_google(const char *host)
{
    return fnmatch("storage*.googleapis.*", host, 0) == 0;
}

/* Over TLS, a dot in the bucket's name would not match AWS's certificate. */
static bool wants_virtual_host(const struct sf_s3_account *account,
                               const struct sf_s3_endpoint *self, const char *bucket)
{
    if (strcmp(account->addressing_style, "virtual") == 0)
        return true;
    return strcmp(account->addressing_style, "path") != 0 && is_amazon(self->host) &&
           !bucket[strspn(bucket, "abcdefghijklmnopqrstuvwxyz0123456789-")];
}

sf_status sf_s3_endpoint_find(const struct sf_s3_account *account, const char *bucket,
                              struct sf_s3_endpoint *self)
{
    bool global = !*account->region || strcmp(account->region, "aws-global") == 0;
    const char *region = global ? FIRST_REGION : account->region;
    *self = (struct sf_s3_endpoint){.secure = true};
    if (!is_region(region))
        return sf_fail(SF_INVALID, "the region is \"%s\". Give one like " FIRST_REGION, region);
    snprintf(self->region, sizeof self->region, "%s", region);
    if (*account->endpoint)
        SF_TRY(read_url(account->endpoint, self));
    /* The global name redirects for a day after a bucket is made, and a region's own does not. */
    if (!*self->host || (self->secure && strcmp(self->host, "s3.amazonaws.com") == 0))
        snprintf(self->host, sizeof self->host, "s3.%s.amazonaws.com%s", region,
                 strncmp(region, "cn-", strlen("cn-")) == 0 ? ".cn" : "");
    self->virtual_host = wants_virtual_host(account, self, bucket);
    self->dialect = is_google(self->host) ? &sf_s3_google : &sf_s3_amazon;
    self->proxy = self->secure ? sf_either_in(account->environment, "https_proxy", "HTTPS_PROXY")
                               : sf_either_in(account->environment, "http_proxy", "HTTP_PROXY");
    self->no_proxy = sf_either_in(account->environment, "no_proxy", "NO_PROXY");
    return self->secure ? find_ca_bundle(account, self->ca_bundle) : SF_OK;
}

bool sf_s3_endpoint_move(struct sf_s3_endpoint *self, const char *region)
{
    char label[SF_S3_REGION_BYTES + 2], host[SF_S3_HOST_BYTES];
    if (!is_region(region))
        return false;
    int length = snprintf(label, sizeof label, ".%s.", self->region);
    const char *at = strstr(self->host, label);
    if (at && snprintf(host, sizeof host, "%.*s.%s.%s", (int)(at - self->host), self->host, region,
                       at + length) < SF_S3_HOST_BYTES)
        memcpy(self->host, host, sizeof host);
    snprintf(self->region, sizeof self->region, "%s", region);
    return true;
}
