/* Parses s3://BUCKET/PREFIX, and refuses what was not meant as typed. */
#include "volume/s3/location.h"

#include "base/util.h"
#include "volume/directory/typed.h"

bool sf_is_s3(const char *location)
{
    return strncasecmp(location, SF_S3_SCHEME, strlen(SF_S3_SCHEME)) == 0;
}

static sf_status check_bucket(const char *bucket)
{
    SF_TRY(sf_check_typed_name(bucket));
    if (!*bucket)
        return sf_fail(SF_INVALID, "it names no bucket. Give s3://BUCKET/PREFIX");
    if (strchr(bucket, ':') || strstr(bucket, ".amazonaws.com"))
        return sf_fail(SF_INVALID,
                       "%s is no bucket's name. Give s3://BUCKET/PREFIX, and put a "
                       "server's address in AWS_ENDPOINT_URL",
                       bucket);
    if (!sf_is_plain_name(bucket))
        return sf_fail(SF_INVALID, "a bucket's name has only letters, digits, dots and hyphens. "
                                   "Check its spelling");
    if (sf_has_suffix(bucket, "--x-s3"))
        return sf_fail(SF_UNSUPPORTED, "it is a directory bucket, of S3 Express. Name a "
                                       "general-purpose bucket");
    return SF_OK;
}

static sf_status add_folder(struct sf_s3_location *location, const char *name)
{
    size_t used = strlen(location->prefix), room = sizeof location->prefix - used;
    if (!*name || strcmp(name, ".") == 0)
        return SF_OK;
    if (strcmp(name, "..") == 0)
        return sf_fail(SF_INVALID, "a bucket has no folder above another. Write it without ..");
    SF_TRY(sf_check_typed_name(name));
    if (name[0] == ' ' || sf_has_suffix(name, " "))
        return sf_fail(SF_INVALID, "it has a stray space at the edge of a name. Remove that");
    if ((size_t)snprintf(location->prefix + used, room, "%s/", name) >= room)
        return sf_fail(SF_INVALID, "the prefix is over %d bytes long. Shorten it",
                       SF_S3_PREFIX_BYTES - 2);
    return SF_OK;
}

static sf_status read_names(char *rest, struct sf_s3_location *location)
{
    const char *bucket = strsep(&rest, "/");
    if (snprintf(location->bucket, sizeof location->bucket, "%s", bucket) >= SF_S3_BUCKET_BYTES)
        return sf_fail(SF_INVALID, "the bucket's name is over %d bytes long. Check it",
                       SF_S3_BUCKET_BYTES - 1);
    SF_TRY(check_bucket(location->bucket));
    while (rest)
        SF_TRY(add_folder(location, strsep(&rest, "/")));
    return SF_OK;
}

sf_status sf_s3_location_parse(const char *text, struct sf_s3_location *location)
{
    const char *path = text + strlen(SF_S3_SCHEME);
    *location = (struct sf_s3_location){0};
    /* A secret key may hold a slash, so the @ may come anywhere. */
    if (path[strcspn(path, ":/")] == ':' && strchr(path, '@'))
        return sf_fail(SF_INVALID, "cannot use an s3:// location that holds keys. Put them in "
                                   "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    char *names = strdup(path);
    SF_CHECK_MEMORY(names);
    sf_status status = read_names(names, location);
    free(names);
    if (status != SF_OK)
        sf_name_in_failure("use", text);
    return status;
}
