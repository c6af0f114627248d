/* The doctor's checks of a location. */
#include "base/memory.h"
#include "block/engine.h"
#include "cli/checks.h"
#include "volume/mirror/mirror.h"
#include "volume/raw/raw.h"
#include "volume/record.h"
#include "volume/remote/remote.h"
#include "volume/s3/s3.h"

#include <limits.h>

#define OWN_RUN "doctor"

static void check_uring(struct findings *findings)
{
    struct sf_engine *engine;
    if (sf_engine_open_uring(&engine) != SF_OK) {
        find(findings, "io_uring", VERDICT_WARN,
             "sysctl kernel.io_uring_disabled=0; under Docker, --security-opt seccomp=unconfined",
             "%s; a thread pool stands in", sf_error_message());
        return;
    }
    engine->destroy(engine);
    find(findings, "io_uring", VERDICT_OK, NULL, "available");
}

static sf_status round_trip(struct sf_volume *volume)
{
    struct sf_name_text trial = sf_name_for_trial(sf_random());
    const char *name = trial.text;
    SF_TRY(sf_record_write(volume, name, name, strlen(name)));
    uint8_t *data = NULL;
    size_t size;
    struct sf_error error = {0};
    sf_error_keep(&error, sf_record_read(volume, name, sizeof trial, &data, &size));
    sf_error_keep(&error, volume->ops->remove(volume, name, true));
    free(data);
    return sf_error_raise(&error);
}

/* A missing run is not created: its parent directory, or a run of our own, stands in. */
static sf_status open_nearby(const char *location, struct sf_volume **volume)
{
    char other[PATH_MAX];
    if (sf_is_remote(location)) {
        size_t server = strlen("sf://") + strcspn(location + strlen("sf://"), "/");
        bool named = location[server + strspn(location + server, "/")];
        sf_status status =
            named ? sf_volume_open(location, SF_VOLUME_EXISTING, volume) : SF_NOT_FOUND;
        snprintf(other, sizeof other, "%.*s/" OWN_RUN, (int)sf_min(server, PATH_MAX / 2), location);
        return status == SF_NOT_FOUND ? sf_volume_open(other, SF_VOLUME_CREATE, volume) : status;
    }
    snprintf(other, sizeof other, "%s", location);
    sf_status status = sf_volume_open(location, SF_VOLUME_EXISTING, volume);
    while (status == SF_NOT_FOUND && strcmp(other, ".") != 0) {
        char *slash = strrchr(other, '/');
        if (slash)
            slash[slash == other] = '\0';
        else
            snprintf(other, sizeof other, ".");
        status = sf_volume_open(other, SF_VOLUME_EXISTING, volume);
    }
    return status;
}

static bool looks_like_a_server(const char *location)
{
    struct sf_host host;
    size_t length = strcspn(location, "/");
    return memchr(location, ':', length) && sf_host_parse(location, length, &host) == SF_OK;
}

static void check_route(struct findings *findings, struct sf_volume *volume, struct sf_device *gpu)
{
    struct sf_region region = {0};
    bool direct = !gpu || (sf_region_open_device(&region, SF_HUGE_PAGE_BYTES, gpu) == SF_OK &&
                           sf_volume_reaches(volume, &region));
    sf_region_close(&region);
    struct sf_stats stats;
    sf_volume_describe_route(volume, &stats);
    bool rdma = strcmp(stats.transport, "rdma") == 0;
    find(findings, "route",
         !rdma    ? VERDICT_ABSENT
         : direct ? VERDICT_OK
                  : VERDICT_WARN,
         !rdma ? "for RDMA, run `stillframe doctor` on the server too"
         : strstr(stats.route, "--plain-data")
             ? "for GPUDirect, on a network that you trust: stillframe serve --plain-data"
             : "modprobe nvidia-peermem",
         "%s", stats.route);
    find(findings, "o_direct", VERDICT_ABSENT, NULL,
         "run `stillframe doctor DRIVE` on the server to check its drive");
}

/* Each failure of a bucket has its remedy in its message. */
static void check_bucket(struct findings *findings, const char *location)
{
    struct sf_volume *volume = NULL;
    sf_status status = sf_volume_open(location, SF_VOLUME_CREATE, &volume);
    if (status == SF_OK)
        status = round_trip(volume);
    if (status == SF_OK)
        find(findings, "location", VERDICT_OK, NULL,
             "wrote to %s, and read it back; it enforces conditional writes", location);
    else
        find(findings, "location", VERDICT_FAIL, NULL, "%s", sf_error_message());
    if (volume) {
        struct sf_stats stats;
        sf_volume_describe_route(volume, &stats);
        find(findings, "route", VERDICT_OK, NULL, "%s", stats.route);
    }
    sf_volume_close(volume);
}

static void check_member(struct findings *findings, const char *location, struct sf_device *gpu)
{
    if (sf_is_s3(location)) {
        check_bucket(findings, location);
        return;
    }
    bool remote = sf_is_remote(location);
    struct sf_volume *volume = NULL;
    sf_status status = open_nearby(location, &volume);
    if (status == SF_OK)
        status = round_trip(volume);
    if (volume && status == SF_DENIED)
        find(findings, "location", VERDICT_ABSENT, "to save, use a key that is not read-only",
             "%s answers, but %s", volume->location, sf_error_message());
    else if (status == SF_OK && !remote && looks_like_a_server(location))
        find(findings, "location", VERDICT_WARN, "put sf:// before a server's address",
             "%s is taken for a directory of this machine", location);
    else if (status == SF_OK)
        find(findings, "location", VERDICT_OK, NULL, "wrote to %s, and read it back",
             volume->location);
    else
        find(findings, "location", VERDICT_FAIL,
             status == SF_DENIED ? "export STILLFRAME_KEY=TENANT:HEX-KEY"
             : status == SF_UNREACHABLE
                 ? "on that host: stillframe serve --listen 0.0.0.0:7411 --drive DIR --keys FILE"
             : remote ? NULL
                      : "ls -ld DIR; df -h DIR",
             "%s", sf_error_message());
    if (volume && remote)
        check_route(findings, volume, gpu);
    else if (status == SF_OK && !sf_is_raw(location))
        find(findings, "o_direct",
             strstr(volume->ops->describe(volume), "direct") ? VERDICT_OK : VERDICT_WARN,
             "use a directory on ext4 or XFS", "files are written by %s",
             volume->ops->describe(volume));
    sf_volume_close(volume);
}

/* Each alone may look well, with an empty directory where a drive belongs. */
static void check_mirror(struct findings *findings, const char *location)
{
    struct sf_volume *volume = NULL;
    sf_status status = sf_volume_open(location, SF_VOLUME_EXISTING, &volume);
    const char *fix = "bring back what is absent, or run `stillframe repair --replace`";
    if (status == SF_OK) {
        struct sf_census census = sf_volume_census(volume);
        find(findings, "mirror",
             census.members - census.absent < census.copies ? VERDICT_FAIL
             : census.absent > 0                            ? VERDICT_WARN
                                                            : VERDICT_OK,
             fix, "%zu of %zu members are there, for %u copies", census.members - census.absent,
             census.members, census.copies);
    } else if (status != SF_NOT_FOUND) {
        find(findings, "mirror", VERDICT_FAIL, NULL, "%s", sf_error_message());
    }
    sf_volume_close(volume);
}

void check_store(struct findings *findings, const char *location, struct sf_device *gpu)
{
    check_uring(findings);
    if (!sf_is_mirror(location)) {
        check_member(findings, location, gpu);
        return;
    }
    struct sf_locations members;
    check_mirror(findings, location);
    (void)sf_locations_parse(location, &members);
    for (size_t i = 0; i < members.count; i++)
        check_member(findings, members.all[i], gpu);
    sf_locations_free(&members);
}
