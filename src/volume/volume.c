#include "volume/volume.h"

#include "base/environment.h"
#include "base/system.h"
#include "volume/directory/directory.h"
#include "volume/directory/misnamed.h"
#include "volume/directory/typed.h"
#include "volume/mirror/mirror.h"
#include "volume/raw/raw.h"
#include "volume/remote/remote.h"
#include "volume/watchdog/watchdog.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A close often follows a failure, and may fail itself. */
static struct sf_error callers_failure(void)
{
    struct sf_error error = {0};
    sf_error_keep(&error, SF_IO);
    return error;
}

/* Leaves `volume` NULL for a raw drive. Even telling which it is may hang. */
static sf_status open_directory(const char *location, enum sf_volume_mode mode,
                                struct sf_volume **volume)
{
    if (sf_is_raw(location))
        return SF_OK;
    SF_TRY(sf_check_typed_location(location, mode));
    sf_status status = sf_directory_open(location, mode, volume);
    if (status == SF_NOT_FOUND || status == SF_INVALID)
        sf_suggest_directory(location);
    return status;
}

sf_status sf_volume_open_one(const char *location, enum sf_volume_mode mode,
                             struct sf_volume **volume)
{
    if (!location || !*location)
        return sf_fail(SF_INVALID, "the location is empty. Name a directory");
    if (sf_is_remote(location))
        return sf_remote_open(location, mode, SF_TRANSPORT_AUTO, volume);
    struct sf_volume *directory = NULL;
    /* A server's clients time its drives themselves. */
    SF_TRY(mode & SF_VOLUME_SERVE ? open_directory(location, mode, &directory)
                                  : sf_watchdog_open(location, mode, open_directory, &directory));
    if (!directory)
        return sf_raw_open(location, mode, volume);
    *volume = directory;
    return SF_OK;
}

static sf_status look_at_path(const char *path, enum sf_volume_mode mode, struct sf_volume **volume)
{
    (void)mode, (void)volume;
    free(realpath(path, NULL));
    return SF_OK;
}

bool sf_path_answers(const char *path)
{
    struct sf_volume *none;
    return sf_watchdog_open(path, SF_VOLUME_EXISTING, look_at_path, &none) != SF_UNREACHABLE;
}

sf_status sf_volume_open_with(const char *location, const struct sf_mirror_options *options,
                              struct sf_volume **volume)
{
    sf_warn_of_mistyped_variables();
    if (options->copies > SF_MAX_MEMBERS)
        return sf_fail(SF_INVALID, "copies is over %d. Ask for fewer", SF_MAX_MEMBERS);
    if (location && sf_is_mirror(location))
        return sf_mirror_open(location, options, volume);
    if (location && (options->copies > 1 || options->replace))
        return sf_fail(
            SF_INVALID,
            "%s is one place, and %s several. Name a list of paths, " SF_MIRROR_SCHEME
            "A,B or sf://A,B/RUN. A server's own copies are set by `stillframe serve --copies`",
            location, options->replace ? "--replace is for" : "copies need");
    sf_status status = sf_volume_open_one(location, options->mode, volume);
    if (status == SF_NOT_FOUND && location && strchr(location, ',') && !sf_is_address(location))
        sf_error_append(". For several directories, put " SF_MIRROR_SCHEME " first");
    return status;
}

sf_status sf_volume_open(const char *location, enum sf_volume_mode mode, struct sf_volume **volume)
{
    return sf_volume_open_with(location, &(struct sf_mirror_options){.mode = mode}, volume);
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
    snprintf(stats->route, sizeof stats->route, "a directory of this machine");
    if (volume->ops->describe_route)
        volume->ops->describe_route(volume, stats);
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
