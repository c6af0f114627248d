/* Helpers that work on any volume or segment. */
#include "volume/volume.h"

#define BUCKET_LEAST_SECONDS 0.1
#define BUCKET_MOST_SECONDS 5.0

/* A close often follows a failure, and may fail itself. */
static struct sf_error callers_failure(void)
{
    struct sf_error error = {0};
    sf_error_keep(&error, SF_IO);
    return error;
}

void sf_volume_close(struct sf_volume *volume)
{
    if (!volume || volume->sharers-- > 0)
        return;
    struct sf_error callers = callers_failure();
    volume->ops->destroy(volume);
    sf_error_raise(&callers);
}

void sf_volume_describe_route(struct sf_volume *volume, struct sf_stats *stats)
{
    stats->io = volume->ops->describe(volume);
    stats->transport = "local";
    stats->requests = stats->retried_requests = 0;
    snprintf(stats->route, sizeof stats->route, "a directory of this machine");
    if (volume->ops->describe_route)
        volume->ops->describe_route(volume, stats);
}

double sf_volume_pause_seconds(const struct sf_volume *volume, double usual_seconds,
                               double waited_seconds)
{
    double least = sf_later(BUCKET_LEAST_SECONDS, waited_seconds / 4);
    return sf_later(usual_seconds, volume->in_bucket ? sf_earlier(least, BUCKET_MOST_SECONDS) : 0);
}

static void let_go(struct sf_segment *segment, bool discard)
{
    if (!segment)
        return;
    const struct sf_volume_ops *ops = segment->volume->ops;
    struct sf_error callers = callers_failure();
    (discard || !ops->leave ? ops->close : ops->leave)(segment);
    sf_error_raise(&callers);
}

void sf_segment_close(struct sf_segment *segment)
{
    let_go(segment, true);
}

void sf_segment_leave(struct sf_segment *segment)
{
    let_go(segment, false);
}

sf_status sf_volume_look_for(struct sf_volume *volume, const char *name)
{
    struct sf_segment *segment = NULL;
    sf_status status = volume->ops->open(volume, name, &segment);
    sf_segment_close(segment);
    return status;
}

sf_status sf_segment_check_range(const struct sf_segment *segment, bool write, uint64_t offset,
                                 uint64_t size)
{
    if (offset <= segment->size && size <= segment->size - offset)
        return SF_OK;
    return write ? sf_fail(SF_INVALID, "a write lies outside %s", segment->name)
                 : sf_fail(SF_DAMAGED, "%s is cut short", segment->name);
}

sf_status sf_segment_check_shortening(const struct sf_segment *segment, bool unsealed,
                                      uint64_t size)
{
    if (!unsealed)
        return sf_fail(SF_INVALID, "cannot shorten %s: it is sealed", segment->name);
    if (size == 0 || size > segment->size || size % SF_IO_ALIGN != 0)
        return sf_fail(SF_INVALID,
                       "cannot shorten %s to %" PRIu64 " bytes. Name a multiple of %d, from that "
                       "up to its %" PRIu64,
                       segment->name, size, SF_IO_ALIGN, segment->size);
    return SF_OK;
}

static void submit_to(void *target, struct sf_io *io)
{
    struct sf_segment *segment = target;
    segment->volume->ops->submit(segment, io);
}

sf_status sf_segment_transfer(struct sf_segment *segment, struct sf_io io)
{
    return sf_io_run(submit_to, segment, io);
}

sf_status sf_segment_read(struct sf_segment *segment, uint64_t offset, uint8_t *data, size_t size)
{
    return sf_segment_transfer(
        segment, (struct sf_io){.data = data, .offset = offset, .size = size, .verified = true});
}

sf_status sf_segment_write(struct sf_segment *segment, uint64_t offset, uint8_t *data, size_t size)
{
    return sf_segment_transfer(
        segment, (struct sf_io){.write = true, .data = data, .offset = offset, .size = size});
}
