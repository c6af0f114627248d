/* The volume operations on objects in a bucket. */
#include "base/util.h"
#include "volume/directory/network.h"
#include "volume/remote/settings.h"
#include "volume/s3/parts.h"
#include "volume/s3/upload.h"

static struct sf_s3_segment *object_of(struct sf_segment *segment)
{
    return (struct sf_s3_segment *)segment;
}

/* ---- Segments ---- */

static sf_status new_segment(struct sf_volume *volume, const char *name,
                             struct sf_s3_segment **segment)
{
    SF_CHECK_MEMORY(*segment = sf_allocate(1, sizeof **segment));
    (*segment)->base.volume = volume;
    snprintf((*segment)->base.name, sizeof(*segment)->base.name, "%s", name);
    return SF_OK;
}

/* Returns the link to the unsealed segment of that name, or the list's end. It needs the lock. */
static struct sf_s3_segment **find_unsealed(struct sf_s3 *self, const char *name)
{
    struct sf_s3_segment **link = &self->unsealed;
    while (*link && strcmp((*link)->base.name, name) != 0)
        link = &(*link)->next;
    return link;
}

static void forget_unsealed(struct sf_s3_segment *segment)
{
    struct sf_s3 *self = sf_s3_of(segment->base.volume);
    pthread_mutex_lock(&self->lock);
    if (segment->unsealed)
        *find_unsealed(self, segment->base.name) = segment->next;
    segment->unsealed = false;
    pthread_mutex_unlock(&self->lock);
}

static void close_segment(struct sf_segment *base)
{
    struct sf_s3_segment *segment = object_of(base);
    sf_s3_parts_close(segment->parts);
    forget_unsealed(segment);
    free(segment->tail);
    free(segment);
}

static sf_status hand_over(struct sf_s3_segment *segment, sf_status status,
                           struct sf_segment **result)
{
    if (status == SF_OK)
        *result = &segment->base;
    else
        sf_segment_close(&segment->base);
    return status;
}

/* Another process that has started the segment shows only at a write, or at the seal. */
static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **created)
{
    struct sf_s3 *self = sf_s3_of(volume);
    struct sf_s3_segment *segment;
    SF_TRY(sf_s3_probe(self));
    SF_TRY(new_segment(volume, name, &segment));
    segment->base.size = size;
    pthread_mutex_lock(&self->lock);
    struct sf_s3_segment **link = find_unsealed(self, name);
    segment->unsealed = !*link;
    *link = *link ? *link : segment;
    pthread_mutex_unlock(&self->lock);
    return hand_over(segment,
                     segment->unsealed
                         ? sf_s3_parts_open(segment)
                         : sf_fail(SF_EXISTS, "cannot create %s: it has been started before", name),
                     created);
}

static sf_status open_segment(struct sf_volume *volume, const char *name,
                              struct sf_segment **opened)
{
    struct sf_s3_segment *segment;
    SF_TRY(new_segment(volume, name, &segment));
    sf_status status = sf_s3_read_tail(segment);
    if (status == SF_NOT_FOUND)
        sf_error_set("there is no such object");
    return hand_over(segment, sf_in_context(status, "cannot open %s", name), opened);
}

static void submit(struct sf_segment *base, struct sf_io *io)
{
    struct sf_s3_segment *segment = object_of(base);
    sf_status status = sf_segment_check_range(base, io->write, io->offset, io->size);
    if (status == SF_OK && (io->write ? !segment->unsealed : segment->parts != NULL))
        status = sf_fail(SF_INVALID, "%s is not open for that", base->name);
    if (status != SF_OK)
        io->done(io, status);
    else if (io->write)
        sf_s3_parts_write(segment->parts, io);
    else
        sf_s3_read(segment, io);
}

static sf_status shorten(struct sf_segment *segment, uint64_t size)
{
    SF_TRY(sf_segment_check_shortening(segment, object_of(segment)->unsealed, size));
    sf_s3_parts_shorten(object_of(segment)->parts, size);
    return SF_OK;
}

static sf_status seal_by(struct sf_s3_segment *segment, bool replaces)
{
    if (!segment->unsealed)
        return sf_fail(SF_INVALID, "cannot seal %s: it is sealed", segment->base.name);
    SF_TRY(sf_s3_parts_seal(segment->parts, replaces));
    forget_unsealed(segment);
    return SF_OK;
}

static sf_status seal(struct sf_segment *segment)
{
    return seal_by(object_of(segment), false);
}

static sf_status replace(struct sf_segment *segment)
{
    return seal_by(object_of(segment), true);
}

/* ---- The prefix ---- */

/* The listing comes whole first, so that a break in it shows the visitor nothing. */
static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    struct sf_s3 *self = sf_s3_of(volume);
    struct sf_listing listing = {0};
    pthread_mutex_lock(&self->lock);
    for (const struct sf_s3_segment *at = self->unsealed; at; at = at->next)
        (void)sf_listing_add(&listing, at->base.name, false);
    pthread_mutex_unlock(&self->lock);
    sf_status status = sf_s3_list(self, &listing);
    sf_listing_tidy(&listing);
    status = status == SF_OK ? sf_listing_visit(&listing, visit, context)
                             : sf_in_context(status, "cannot list %s", volume->location);
    sf_listing_free(&listing);
    return status;
}

static sf_status remove_segment(struct sf_volume *volume, const char *name, bool sealed)
{
    struct sf_s3 *self = sf_s3_of(volume);
    sf_status status = sealed ? sf_s3_delete(self, sf_s3_key_of(self, name, true).text, false)
                              : sf_s3_remove_unsealed(self, name, false);
    return sf_in_context(status, "cannot remove %s", name);
}

/* A bucket has no size. This is the default write budget, as for a cluster's file system. */
static uint64_t capacity_bytes(struct sf_volume *volume)
{
    (void)volume;
    return SF_NETWORK_SHARE_BYTES;
}

static const char *describe(struct sf_volume *volume)
{
    (void)volume;
    return "object store";
}

static void describe_route(struct sf_volume *volume, struct sf_stats *stats)
{
    struct sf_s3 *self = sf_s3_of(volume);
    struct sf_s3_client *client = &self->client;
    stats->transport = "s3";
    stats->requests = client->requests;
    stats->retried_requests = client->retries;
    sf_lock(&client->monitor);
    snprintf(stats->route, sizeof stats->route, "%s to %s in %s, over up to %zu connections%s",
             client->endpoint.secure ? "HTTPS" : "plain HTTP", client->endpoint.host,
             client->endpoint.region, self->workers.most,
             self->checksum == SF_S3_CRC32 ? ", with CRC-32"
             : self->checksum == SF_S3_MD5 ? ", with MD5, since the store checks no CRC-32"
                                           : "");
    sf_unlock(&client->monitor);
}

static bool answers(struct sf_volume *volume)
{
    return sf_s3_look(sf_s3_of(volume), true) != SF_UNREACHABLE;
}

static void destroy(struct sf_volume *volume)
{
    struct sf_s3 *self = sf_s3_of(volume);
    sf_s3_workers_close(&self->workers);
    sf_s3_client_close(&self->client);
    pthread_mutex_destroy(&self->probing);
    pthread_mutex_destroy(&self->lock);
    free(self->base.location);
    free(self);
}

static const struct sf_volume_ops s3_ops = {
    .create = create,
    .open = open_segment,
    .submit = submit,
    .shorten = shorten,
    .seal = seal,
    .replace = replace,
    .close = close_segment,
    .list = list,
    .remove = remove_segment,
    .remove_many = sf_s3_delete_many,
    .capacity_bytes = capacity_bytes,
    .stamp = sf_s3_stamp,
    .describe = describe,
    .destroy = destroy,
    .answers = answers,
    .describe_route = describe_route,
};

static sf_status start(struct sf_s3 *self)
{
    struct sf_s3_client *client = &self->client;
    SF_TRY(sf_s3_client_open(client));
    SF_CHECK_MEMORY(self->base.location);
    self->base.hardware = sf_digest_of(client->endpoint.host, strlen(client->endpoint.host)).low;
    self->deletes_singly = client->endpoint.dialect == &sf_s3_google;
    sf_status status = sf_s3_look(self, false);
    if (status == SF_UNREACHABLE)
        sf_error_append(". Check the network, and AWS_ENDPOINT_URL");
    return status;
}

sf_status sf_s3_open(const char *location, struct sf_volume **volume)
{
    struct sf_s3_location parsed;
    struct sf_remote_settings settings;
    uint64_t streams = SF_S3_MAX_WORKERS;
    SF_TRY(sf_s3_location_parse(location, &parsed));
    SF_TRY(sf_remote_settings_read_patience(&settings));
    SF_TRY(sf_number_from_environment("STILLFRAME_STREAMS", 1, SF_S3_MAX_WORKERS, &streams));
    struct sf_s3 *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    self->base = (struct sf_volume){.ops = &s3_ops,
                                    .location = strdup(location),
                                    .in_bucket = true,
                                    .readers = sf_divide_up(streams, SF_S3_RANGES_IN_READ)};
    self->client.volume = &self->base;
    self->client.location = parsed;
    self->client.patience_seconds = settings.patience_seconds;
    self->client.silence_seconds = settings.silence_seconds;
    pthread_mutex_init(&self->probing, NULL);
    pthread_mutex_init(&self->lock, NULL);
    sf_s3_workers_open(&self->workers, streams);
    sf_status status = start(self);
    if (status == SF_OK)
        *volume = &self->base;
    else
        sf_volume_close(&self->base);
    return sf_in_context(status, "cannot %s %.1200s", status == SF_UNREACHABLE ? "reach" : "use",
                         location);
}
