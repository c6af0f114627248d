/* Chooses between RDMA and TCP, and says which way the bytes go and why. */
#include "base/log.h"
#include "net/sysfs.h"
#include "volume/remote/client.h"

enum { USUAL_STREAMS = 8, STREAMS_FOR_THE_NEAREST = 3, GPU_FAILURES_TO_GIVE_UP = 3 };

static void measure_closeness(struct sf_remote *remote)
{
    for (size_t i = 0; remote->gpu && i < remote->routes.count; i++)
        remote->routes.all[i].closeness =
            sf_nic_closeness("", remote->routes.all[i].from.nic, remote->gpu->pci_address);
}

static sf_status find_routes(struct sf_remote *remote, const union sf_address *addresses,
                             size_t count, const char *why_none, struct sf_routes *routes)
{
    if (remote->settings.transport == SF_TRANSPORT_TCP)
        return sf_fail(SF_UNSUPPORTED, "TCP was asked for");
    if (count == 0)
        return sf_fail(SF_UNSUPPORTED, "the server has no RDMA: %s", why_none);
    struct sf_nic_address local[SF_MAX_NICS];
    size_t local_count;
    if (sf_nic_addresses(local, &local_count) != SF_OK)
        return sf_fail(SF_UNSUPPORTED, "this machine has no RDMA: %s", sf_error_message());
    sf_routes_pair(routes, local, local_count, addresses, count);
    return routes->count > 0 ? SF_OK
                             : sf_fail(SF_UNSUPPORTED,
                                       "one side's RDMA has only IPv4, and the other's only IPv6");
}

void sf_route_plan(struct sf_remote *remote, const struct sf_welcome *welcome,
                   const union sf_address *addresses, size_t count, const char *why_none)
{
    const struct sf_remote_settings *settings = &remote->settings;
    struct sf_routes routes = {.pause_seconds = settings->silence_seconds};
    sf_status status = find_routes(remote, addresses, count, why_none, &routes);
    sf_lock(&remote->monitor);
    /* These three are set once, since the streams use them without a lock. */
    if (remote->stream_limit == 0)
        remote->stream_limit = settings->streams
                                   ? settings->streams
                                   : sf_max(USUAL_STREAMS, routes.count + STREAMS_FOR_THE_NEAREST);
    if (status == SF_OK && !remote->nic)
        status = sf_nic_load(&remote->nic);
    if (status == SF_OK && !remote->bounce.data)
        status = sf_region_open_host(&remote->bounce, SF_BOUNCE_BYTES, NULL);
    if (status != SF_OK) {
        snprintf(remote->why_tcp, sizeof remote->why_tcp, "%s", sf_error_message());
        routes.count = 0;
    }
    sf_routes_inherit(&routes, &remote->routes);
    remote->routes = routes;
    remote->welcome = *welcome;
    remote->width = 1;
    remote->route_announced = false;
    measure_closeness(remote);
    sf_unlock(&remote->monitor);
}

void sf_route_blame(struct sf_stream *stream)
{
    struct sf_remote *remote = stream->remote;
    struct sf_route *route = stream->route;
    sf_lock(&remote->monitor);
    if (stream->generation == remote->welcome.generation) {
        snprintf(remote->why_tcp, sizeof remote->why_tcp, "RDMA from %s to %.46s failed: %.180s",
                 route->from.nic, sf_address_host(&route->to).text, sf_error_message());
        if (route->failures == 0 && remote->stream_count > 0)
            sf_warn("%s: %s", remote->base.location, remote->why_tcp);
        /* Its streams all fail together, which counts once. */
        if (route->failures == 0 || route->streams == 1)
            sf_route_failed(&remote->routes, route, sf_now_seconds());
        route->streams--;
        remote->route_announced = false;
    }
    sf_unlock(&remote->monitor);
    stream->route = NULL;
}

static bool uses_rdma(const struct sf_remote *remote)
{
    bool any_failed = false, any_at_work = false;
    for (const struct sf_route *at = remote->routes.all;
         at < remote->routes.all + remote->routes.count; at++) {
        any_failed |= at->failures > 0;
        any_at_work |= at->failures == 0 && at->streams > 0;
    }
    return any_at_work || (remote->routes.count > 0 && !any_failed) ||
           remote->settings.transport == SF_TRANSPORT_RDMA;
}

static void describe(const struct sf_remote *remote, struct sf_stats *stats)
{
    bool rdma = uses_rdma(remote);
    stats->transport = rdma ? "rdma" : "tcp";
    stats->route[0] = stats->route[sizeof stats->route - 1] = '\0';
    FILE *out = fmemopen(stats->route, sizeof stats->route - 1, "w");
    if (!out)
        return;
    if (rdma && !remote->welcome.plain_data)
        fputs("RDMA, encrypted, through host memory since GPUDirect needs a server with "
              "--plain-data,",
              out);
    else if (rdma)
        fprintf(out, "RDMA, not encrypted, %s,",
                remote->gpu_way[0] ? remote->gpu_way : "through host memory");
    else
        fprintf(out, "TCP, because %s. The payload is %s", remote->why_tcp,
                !remote->welcome.plain_data || remote->routes.count > 0 ? "encrypted"
                : remote->settings.key.keyless ? "not encrypted, as it stays on this machine"
                                               : "not encrypted, as the server has --plain-data");
    for (size_t i = 0; rdma && i < remote->routes.count; i++) {
        const struct sf_route *route = &remote->routes.all[i];
        fprintf(out, "%s from %s to %s%s", i > 0 ? " and" : "", route->from.nic,
                sf_address_host(&route->to).text, route->failures > 0 ? " (down)" : "");
    }
    fclose(out);
}

void sf_route_describe(struct sf_volume *volume, struct sf_stats *stats)
{
    struct sf_remote *remote = (struct sf_remote *)volume;
    sf_lock(&remote->monitor);
    describe(remote, stats);
    sf_unlock(&remote->monitor);
}

/* A process may open one server again and again, and says once how it goes. */
static void announce(const struct sf_remote *remote)
{
    static atomic_uint_fast64_t said;
    struct sf_stats stats;
    describe(remote, &stats);
    uint64_t digest = sf_digest_of(stats.route, strlen(stats.route)).low ^
                      sf_digest_of(&remote->settings.host, sizeof remote->settings.host).low;
    if (atomic_exchange(&said, digest) == digest)
        return;
    bool fell_back = !uses_rdma(remote) && remote->settings.transport == SF_TRANSPORT_AUTO &&
                     !sf_address_is_loopback(&remote->welcome.address);
    (fell_back ? sf_warn : sf_note)("%s goes by %s", remote->base.location, stats.route);
}

void sf_route_note_use(struct sf_stream *stream, const struct sf_region *region)
{
    struct sf_remote *remote = stream->remote;
    sf_lock(&remote->monitor);
    if (stream->route && stream->generation == remote->welcome.generation &&
        stream->route->failures > 0) {
        stream->route->failures = 0;
        remote->route_announced = false;
    }
    if (region && region->device && !remote->gpu) {
        remote->gpu = region->device;
        measure_closeness(remote);
    }
    if (region && !remote->route_announced && !remote->settings.in_background)
        announce(remote);
    remote->route_announced |= region != NULL;
    sf_unlock(&remote->monitor);
}

/* The callers of these two hold the monitor. */
static void set_gpu_way(struct sf_remote *remote, const char *way)
{
    remote->route_announced &= strcmp(way, remote->gpu_way) == 0;
    snprintf(remote->gpu_way, sizeof remote->gpu_way, "%s", way);
}

static void give_up_gpudirect(struct sf_remote *remote, uint64_t from_bytes, const char *verb,
                              const char *cause)
{
    if (remote->gpu_refused_bytes != 0 && remote->gpu_refused_bytes <= from_bytes)
        return;
    char way[SF_REASON_BYTES];
    snprintf(way, sizeof way, "through host memory since GPUDirect %s (%.250s)", verb, cause);
    sf_warn_once("RDMA goes %s. Run `stillframe doctor`", way);
    remote->gpu_refused_bytes = from_bytes;
    set_gpu_way(remote, way);
}

void sf_route_note_gpudirect(struct sf_remote *remote, const char *failure)
{
    sf_lock(&remote->monitor);
    remote->gpu_failures = failure ? remote->gpu_failures + 1 : 0;
    if (failure && remote->gpu_failures >= GPU_FAILURES_TO_GIVE_UP)
        give_up_gpudirect(remote, 1, "fails", failure);
    sf_unlock(&remote->monitor);
}

bool sf_route_reaches(struct sf_volume *volume, struct sf_region *region)
{
    struct sf_remote *remote = (struct sf_remote *)volume;
    sf_lock(&remote->monitor);
    /* A small BAR may take a small area, and refuse a large one. */
    bool refused = remote->gpu_refused_bytes != 0 && region->size >= remote->gpu_refused_bytes;
    /* The host does the encrypting. */
    const struct sf_nic_domain *domain =
        uses_rdma(remote) && remote->welcome.plain_data && !refused ? remote->domain : NULL;
    sf_unlock(&remote->monitor);
    if (!domain || !region->data)
        return domain;

    struct sf_nic_window window = {0};
    sf_status status = SF_OK;
    for (size_t at = 0; status == SF_OK && at < region->size; at += window.size)
        status = sf_nic_window(domain, region, region->data + at, &window);
    sf_lock(&remote->monitor);
    if (status != SF_OK) {
        give_up_gpudirect(remote, region->size, "is refused", sf_error_message());
    } else if (remote->gpu_refused_bytes == 0) {
        char way[SF_REASON_BYTES];
        snprintf(way, sizeof way, "with GPUDirect by %s", window.way);
        set_gpu_way(remote, way);
    }
    sf_unlock(&remote->monitor);
    return status == SF_OK;
}
