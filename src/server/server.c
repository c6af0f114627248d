/* Starts, drains and stops a server. */
#include "base/log.h"
#include "base/memory.h"
#include "server/privacy.h"
#include "server/state.h"
#include "volume/remote/remote.h"
#include "volume/s3/s3.h"

#include <sys/resource.h>

/* After its commit a client still lists and prunes, with no longer pause than this. */
#define QUIET_SECONDS 0.5
/* A drain keeps all other clients waiting, so it waits little for one that has stopped. */
#define STALLED_SECONDS 5.0
enum { RECEIVERS_PER_CPU = 2, MIN_SLOTS = 2, MAX_STRANGERS = 512, OWN_DESCRIPTORS = 128 };

static sf_status resolve(const char *text, union sf_address *address)
{
    struct sf_host host;
    union sf_address found[SF_MAX_RESOLVED];
    size_t count;
    SF_TRY(sf_host_parse(text, strlen(text), &host));
    SF_TRY(sf_host_resolve(&host, found, &count));
    *address = found[0];
    return SF_OK;
}

static sf_status choose_addresses(struct sf_server *server)
{
    const struct sf_server_options *options = &server->options;
    SF_TRY(resolve(options->listen, &server->facts.address));
    if (options->metrics)
        SF_TRY(resolve(options->metrics, &server->facts.metrics));
    if (sf_has_keys(server) ||
        (sf_address_is_loopback(&server->facts.address) &&
         (!options->metrics || sf_address_is_loopback(&server->facts.metrics))))
        return SF_OK;
    return sf_fail(SF_INVALID, "with no keys, a server listens on loopback only. Make one with "
                               "`stillframe keygen TENANT`, and pass --keys FILE");
}

static sf_status check_pool(const struct sf_server *server)
{
    uint64_t bytes = server->options.pool_bytes;
    if (bytes < MIN_SLOTS * SF_SLOT_BYTES)
        return sf_fail(SF_INVALID, "a pool of %s is too small. Give --pool 16M or more",
                       sf_format_bytes(bytes).text);
    uint64_t available = sf_memory_available();
    if (bytes > available)
        return sf_fail(SF_NO_MEMORY,
                       "the pool is %s, and only %s of memory is free, within the cgroup's limit. "
                       "Give a smaller --pool",
                       sf_format_bytes(bytes).text, sf_format_bytes(available).text);
    return SF_OK;
}

static sf_status open_pool(struct sf_server *server)
{
    /* Encrypted RDMA gives each slot a second buffer. */
    size_t buffers = server->facts.rdma_count > 0 && !server->options.plain_data ? 2 : 1;
    size_t count = sf_max(server->options.pool_bytes / SF_SLOT_BYTES / buffers, MIN_SLOTS);
    server->facts.registered_bytes = count * SF_SLOT_BYTES;
    server->fair_queue = (struct sf_fair_queue){.lock = PTHREAD_MUTEX_INITIALIZER,
                                                .count = RECEIVERS_PER_CPU * sf_cpu_count()};
    return sf_slots_open(&server->slots, count, sf_tenant_share(&server->tenants, count));
}

static sf_status note_label(void *found, const char *name, bool sealed)
{
    *(bool *)found |= sealed && sf_is_label(name);
    return SF_OK;
}

/* Leaves no store if the drive turns out to be a mirror's. */
static sf_status open_lone_drive(struct sf_server *server)
{
    const char *drive = server->options.drives[0];
    sf_status status = sf_volume_open_one(drive, SF_VOLUME_SERVE, &server->store);
    bool missing = status == SF_NOT_FOUND, labelled = false;
    SF_TRY(missing ? sf_volume_open_one(drive, SF_VOLUME_CREATE_AND_SERVE, &server->store)
                   : status);
    if (missing)
        sf_warn(
            "%s is a new, empty store. If it should hold runs, stop the server and mount its drive",
            server->store->location);
    SF_TRY(server->store->ops->list(server->store, note_label, &labelled));
    if (labelled) {
        sf_volume_close(server->store);
        server->store = NULL;
    }
    return SF_OK;
}

static sf_status open_drives(struct sf_server *server)
{
    const struct sf_server_options *options = &server->options;
    if (options->memory)
        server->store = sf_volume_share(options->memory);
    for (size_t i = 0; i < options->drive_count; i++)
        if (!*options->drives[i] || sf_is_remote(options->drives[i]) ||
            sf_is_s3(options->drives[i]) || sf_is_mirror(options->drives[i]))
            return sf_fail(SF_INVALID,
                           "--drive is %s. Give it once for each directory or raw drive",
                           *options->drives[i] ? "another server, a bucket or a list" : "empty");
    if (options->drive_count == 1 && options->mirror.copies <= 1)
        SF_TRY(open_lone_drive(server));
    if (server->store)
        return SF_OK;
    struct sf_volume_options mirror = options->mirror;
    mirror.mode = SF_VOLUME_CREATE_AND_SERVE;
    mirror.repairing = true;
    char *location = sf_locations_join(options->drives, options->drive_count);
    sf_status status =
        location ? sf_volume_open_with(location, &mirror, &server->store) : sf_fail_memory();
    free(location);
    return status;
}

static uint64_t identify_host(const char *name)
{
    return name ? sf_digest_of(name, strlen(name)).low : sf_machine_id();
}

static void share_out_descriptors(struct sf_server *server)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    uint64_t usable = limit.rlim_cur - sf_min(limit.rlim_cur / 2, OWN_DESCRIPTORS);
    server->max_strangers = sf_min(usable / 4, MAX_STRANGERS);
    server->max_descriptors = sf_min(usable - server->max_strangers, server->options.max_open);
    server->descriptors_of_handle =
        server->options.drive_count * sf_volume_census(server->store).copies;
}

static sf_status start(struct sf_server *server)
{
    SF_TRY(choose_addresses(server));
    SF_TRY(server->options.key ? sf_tenants_of_key(&server->tenants, server->options.key)
                               : sf_tenants_load(&server->tenants, server->options.keys));
    SF_TRY(check_pool(server));
    SF_TRY(open_drives(server));
    for (size_t i = 0; i < server->options.drive_count; i++)
        sf_make_drive_private(server->options.drives[i], &server->tenants);
    server->facts.drive = server->store->location;
    server->hardware = identify_host(server->options.host);
    share_out_descriptors(server);
    SF_TRY(sf_rdma_start(server));
    SF_TRY(open_pool(server));
    SF_TRY(sf_listen(&server->facts.address, &server->listen_fd));
    if (server->options.metrics)
        SF_TRY(sf_listen(&server->facts.metrics, &server->metrics_fd));
    SF_TRY(sf_thread_start(&server->acceptor, "sf-door", sf_acceptor_run, server));
    server->acceptor_started = true;
    return server->options.memory
               ? SF_OK
               : sf_scrub_start(server->store, &server->options, &server->metrics, &server->scrub);
}

sf_status sf_server_start(const struct sf_server_options *options, struct sf_server **started)
{
    struct sf_server *server = sf_allocate(1, sizeof *server);
    SF_CHECK_MEMORY(server);
    server->options = *options;
    /* On loopback, between one user's processes, encrypting would only cost time. */
    server->options.plain_data |= !sf_has_keys(server);
    server->timeout_seconds = (double)options->timeout_seconds;
    server->listen_fd = server->metrics_fd = -1;
    sf_monitor_init(&server->monitor);
    sf_writers_init(&server->writers);
    sf_status status = start(server);
    if (status == SF_OK)
        *started = server;
    else
        sf_server_stop(server);
    return status;
}

const struct sf_server_facts *sf_server_facts(const struct sf_server *server)
{
    return &server->facts;
}

bool sf_server_drain(struct sf_server *server)
{
    server->draining = true;
    bool busy = false;
    sf_lock(&server->monitor);
    for (struct sf_connection *at = server->connections; at; at = at->next) {
        if (!at->session)
            continue;
        double patience = at->in_request || at->session->saving ? STALLED_SECONDS : QUIET_SECONDS;
        busy |= sf_is_at_work(at) || sf_now_seconds() - at->session->active_at < patience;
    }
    sf_unlock(&server->monitor);
    return !busy;
}

void sf_server_stop(struct sf_server *server)
{
    server->stopping = true;
    if (server->acceptor_started)
        pthread_join(server->acceptor, NULL);
    sf_scrub_stop(server->scrub);
    sf_rdma_stop(server);
    const int descriptors[] = {server->listen_fd, server->metrics_fd};
    for (size_t i = 0; i < SF_COUNT(descriptors); i++)
        if (descriptors[i] >= 0)
            close(descriptors[i]);
    sf_slots_close(&server->slots);
    sf_volume_close(server->store);
    sf_tenants_free(&server->tenants);
    sf_monitor_destroy(&server->monitor);
    free(server);
}
