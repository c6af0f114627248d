/* The kinds of volume, and which one a location names. A new kind is one more row of `kinds`. */
#include "base/environment.h"
#include "base/log.h"
#include "volume/directory/directory.h"
#include "volume/directory/misnamed.h"
#include "volume/directory/typed.h"
#include "volume/mirror/mirror.h"
#include "volume/raw/raw.h"
#include "volume/remote/remote.h"
#include "volume/runs.h"
#include "volume/s3/s3.h"
#include "volume/watchdog/watchdog.h"

struct kind {
    bool (*matches)(const char *location);
    sf_status (*open)(const char *location, const struct sf_volume_options *options,
                      struct sf_volume **volume);
    sf_status (*find_runs)(const char *location, struct sf_run_search *search);
    bool has_members; /* so it can keep several copies */
};

static sf_status open_server(const char *location, const struct sf_volume_options *options,
                             struct sf_volume **volume)
{
    return sf_remote_open(location, options->mode, SF_TRANSPORT_AUTO, volume);
}

static sf_status open_bucket(const char *location, const struct sf_volume_options *options,
                             struct sf_volume **volume)
{
    (void)options;
    return sf_s3_open(location, volume);
}

/* Leaves `volume` NULL for a raw drive. It runs under the watchdog, since even telling the two
 * apart may hang. */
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

static sf_status open_path(const char *location, const struct sf_volume_options *options,
                           struct sf_volume **volume)
{
    enum sf_volume_mode mode = options->mode;
    struct sf_volume *directory = NULL;
    /* A server needs no watchdog, since its clients time its drives. */
    SF_TRY(mode & SF_VOLUME_SERVE ? open_directory(location, mode, &directory)
                                  : sf_watchdog_open(location, mode, open_directory, &directory));
    if (!directory)
        return sf_raw_open(location, mode, volume);
    *volume = directory;
    return SF_OK;
}

static sf_status find_at_path(const char *location, struct sf_run_search *search)
{
    return (sf_is_raw(location) ? sf_raw_find_runs : sf_directory_find_runs)(location, search);
}

/* Any member may be the only one that has a run, so all are asked. */
static sf_status find_on_members(const char *location, struct sf_run_search *search)
{
    struct sf_locations members;
    struct sf_error absence = {0};
    size_t present = 0;
    sf_status status = sf_locations_parse(location, &members);
    for (size_t i = 0; status == SF_OK && i < members.count; i++) {
        sf_status found = sf_runs_find(members.all[i], search);
        sf_error_keep(&absence, found);
        present += found == SF_OK;
    }
    sf_locations_free(&members);
    if (status != SF_OK || present == 0)
        return status != SF_OK ? status : sf_error_raise(&absence);
    if (absence.status != SF_OK && (search->count > 0 || sf_is_whole_server(location))) {
        sf_warn("runs and copies on one member are left out: %s", absence.message);
        search->incomplete = true;
    }
    return SF_OK;
}

/* The first row that matches is taken, and the last takes any location. */
static const struct kind kinds[] = {
    {sf_is_mirror, sf_mirror_open, find_on_members, .has_members = true},
    {sf_is_remote, open_server, sf_remote_find_runs, .has_members = false},
    {sf_is_s3, open_bucket, sf_s3_find_runs, .has_members = false},
    {NULL, open_path, find_at_path, .has_members = false},
};

static sf_status find_kind(const char *location, bool may_have_members, const struct kind **found)
{
    if (!location || !*location)
        return sf_fail(SF_INVALID, "the location is empty. Name a directory");
    const struct kind *kind = kinds;
    while (kind->matches && !((may_have_members || !kind->has_members) && kind->matches(location)))
        kind++;
    *found = kind;
    return SF_OK;
}

sf_status sf_volume_open_one(const char *location, enum sf_volume_mode mode,
                             struct sf_volume **volume)
{
    const struct kind *kind;
    SF_TRY(find_kind(location, false, &kind));
    return kind->open(location, &(struct sf_volume_options){.mode = mode}, volume);
}

sf_status sf_volume_open_with(const char *location, const struct sf_volume_options *options,
                              struct sf_volume **volume)
{
    const struct kind *kind;
    sf_warn_of_mistyped_variables();
    if (options->copies > SF_MAX_MEMBERS)
        return sf_fail(SF_INVALID, "copies is over %d. Ask for fewer", SF_MAX_MEMBERS);
    SF_TRY(find_kind(location, true, &kind));
    if (!kind->has_members && (options->copies > 1 || options->replace))
        return sf_fail(
            SF_INVALID,
            "%s is one place, and %s several. Name a list of paths, " SF_MIRROR_SCHEME
            "A,B or sf://A,B/RUN. A server's own copies are set by `stillframe serve --copies`",
            location, options->replace ? "--replace is for" : "copies need");
    sf_status status = kind->open(location, options, volume);
    if (status == SF_NOT_FOUND && !kind->has_members && strchr(location, ',') &&
        !sf_is_address(location))
        sf_error_append(". For several directories, put " SF_MIRROR_SCHEME " first");
    return status;
}

sf_status sf_volume_open(const char *location, enum sf_volume_mode mode, struct sf_volume **volume)
{
    return sf_volume_open_with(location, &(struct sf_volume_options){.mode = mode}, volume);
}

sf_status sf_runs_find(const char *location, struct sf_run_search *search)
{
    const struct kind *kind;
    SF_TRY(find_kind(location, true, &kind));
    SF_TRY(kind->find_runs(location, search));
    sf_runs_merge(search);
    return SF_OK;
}

static char *join_path(const char *folder, const char *name)
{
    return sf_join(folder, sf_has_suffix(folder, "/") ? "" : "/", name);
}

char *sf_runs_location(const char *location, const char *name)
{
    if (!sf_is_mirror(location) || sf_is_remote(location))
        return join_path(location, name);
    struct sf_locations members;
    bool whole = sf_locations_parse(location, &members) == SF_OK;
    for (size_t i = 0; whole && i < members.count; i++) {
        char *member = join_path(members.all[i], name);
        free(members.all[i]);
        members.all[i] = member;
        whole = member != NULL;
    }
    char *joined =
        whole ? sf_locations_join((const char *const *)members.all, members.count) : NULL;
    sf_locations_free(&members);
    return joined;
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
