/* The clients that `stillframe bench` and the doctor run against a location. */
#include "cli/load.h"
#include "cli/cli.h"

#include "base/memory.h"
#include "base/system.h"
#include "net/wire.h"
#include "store/name.h"

/* Piece N of every segment is part N % WINDOW of one source. */
#define READ_BUFFERS_BYTES SF_GIB
enum { WINDOW = 12 };

struct source {
    struct sf_region host, gpu;
    struct sf_digest digests[WINDOW][SF_MAX_SPANS];
};

struct client {
    const struct load *load;
    struct source *source;
    struct sf_volume *volume;
    struct sf_segment *segment;
    char name[SF_SEGMENT_NAME_BYTES];
    struct sf_region landing;
    pthread_t thread;

    struct sf_monitor monitor;
    struct sf_io ios[WINDOW]; /* in use while they have an owner */
    struct sf_error error;
};

static void on_done(struct sf_io *io, sf_status status)
{
    struct client *client = io->owner;
    sf_lock(&client->monitor);
    sf_error_keep(&client->error, status);
    io->owner = NULL;
    sf_notify_and_unlock(&client->monitor);
}

static sf_status move_all(struct client *client, bool write, struct sf_region *region)
{
    uint64_t size = client->load->bytes_each;
    size_t depth = region->size / SF_SLOT_BYTES;
    sf_status status = SF_OK;
    for (size_t piece = 0; piece < sf_divide_up(size, SF_SLOT_BYTES) + depth; piece++) {
        struct sf_io *io = &client->ios[piece % depth];
        sf_lock(&client->monitor);
        while (io->owner)
            sf_await(&client->monitor);
        status = deferred_signal ? sf_fail(SF_IO, "interrupted") : sf_error_raise(&client->error);
        sf_unlock(&client->monitor);
        if (status != SF_OK || piece * SF_SLOT_BYTES >= size)
            continue;
        *io = (struct sf_io){.write = write,
                             .data = region->data + piece % depth * SF_SLOT_BYTES,
                             .offset = piece * SF_SLOT_BYTES,
                             .size = sf_min(SF_SLOT_BYTES, size - piece * SF_SLOT_BYTES),
                             .region = region,
                             .digests =
                                 region->on_device ? client->source->digests[piece % depth] : NULL,
                             .done = on_done,
                             .owner = client};
        client->volume->ops->submit(client->segment, io);
    }
    return status;
}

static sf_status save(struct client *client)
{
    const struct sf_volume_ops *ops = client->volume->ops;
    SF_TRY(ops->create(client->volume, client->name, client->load->bytes_each, &client->segment));
    SF_TRY(
        move_all(client, true, client->load->gpu ? &client->source->gpu : &client->source->host));
    return ops->seal(client->segment);
}

static sf_status restore(struct client *client)
{
    sf_segment_close(client->segment);
    client->segment = NULL;
    SF_TRY(client->volume->ops->open(client->volume, client->name, &client->segment));
    return move_all(client, false, &client->landing);
}

static void *run_save(void *client)
{
    sf_error_keep(&((struct client *)client)->error, save(client));
    return NULL;
}

static void *run_restore(void *client)
{
    sf_error_keep(&((struct client *)client)->error, restore(client));
    return NULL;
}

static sf_status time_all(struct client *clients, size_t count, void *(*run)(void *),
                          double *seconds)
{
    double start = sf_now_seconds();
    struct sf_error error = {0};
    size_t started = 0;
    for (; started < count; started++) {
        sf_error_keep(&error, sf_thread_start_small(&clients[started].thread, "sf-load", run,
                                                    &clients[started]));
        if (error.status != SF_OK)
            break;
    }
    for (size_t i = 0; i < started; i++) {
        pthread_join(clients[i].thread, NULL);
        sf_error_keep(&error, sf_error_raise(&clients[i].error));
    }
    *seconds = sf_now_seconds() - start;
    return sf_error_raise(&error);
}

/* Digests guard every piece on the way. This compares the ones that are still in memory. */
static sf_status compare(const struct client *client, uint8_t *scratch)
{
    for (const struct sf_io *io = client->ios; io < client->ios + WINDOW; io++) {
        if (io->write || io->size == 0)
            continue;
        if (client->load->gpu) {
            SF_TRY(client->load->gpu->ops->flush_nic_writes(client->load->gpu));
            SF_TRY(sf_device_copy(client->load->gpu, SF_TO_HOST, scratch, io->data, io->size));
        }
        if (memcmp(client->load->gpu ? scratch : io->data,
                   client->source->host.data + io->offset % client->source->host.size,
                   io->size) != 0)
            return sf_fail(
                SF_DAMAGED,
                "other bytes came back than were written. Check the drive, the NIC and the GPU");
    }
    return SF_OK;
}

static sf_status open_memory(const struct load *load, struct sf_region *region, size_t size)
{
    return load->gpu ? sf_region_open_device(region, size, load->gpu)
                     : sf_region_open_host(region, size, NULL);
}

static sf_status make_source(const struct load *load, struct source *source)
{
    size_t size = sf_min(WINDOW * SF_SLOT_BYTES, sf_align_up(load->bytes_each, SF_SLOT_BYTES));
    SF_TRY(sf_region_open_host(&source->host, size, NULL));
    uint64_t value = sf_random() | 1;
    for (size_t at = 0; at < size;
         at += sizeof value, value = value * UINT64_C(6364136223846793005) + 1)
        memcpy(source->host.data + at, &value, sizeof value);
    if (!load->gpu)
        return SF_OK;
    for (size_t i = 0; i < size / SF_SPAN_BYTES; i++)
        source->digests[i / SF_MAX_SPANS][i % SF_MAX_SPANS] =
            sf_digest_of(source->host.data + i * SF_SPAN_BYTES, SF_SPAN_BYTES);
    SF_TRY(open_memory(load, &source->gpu, size));
    return sf_device_copy(load->gpu, SF_TO_DEVICE, source->gpu.data, source->host.data, size);
}

static sf_status clear_away(const struct client *client)
{
    SF_TRY(client->volume->ops->remove(client->volume, client->name, false));
    return client->volume->ops->remove(client->volume, client->name, true);
}

static sf_status open_client(struct load *load, struct client *client)
{
    memcpy(client->name, sf_name_for_trial(sf_random()).text, sizeof client->name);
    struct sf_volume_options options = {.mode = SF_VOLUME_CREATE, .copies = load->copies};
    SF_TRY(is_one_server(load->location) && load->copies <= 1
               ? sf_remote_open(load->location, SF_VOLUME_CREATE, load->transport, &client->volume)
               : sf_volume_open_with(load->location, &options, &client->volume));
    size_t room = sf_min(READ_BUFFERS_BYTES, sf_memory_available() / 4) / load->clients;
    SF_TRY(open_memory(
        load, &client->landing,
        sf_min(client->source->host.size, sf_max(room / SF_SLOT_BYTES, 1) * SF_SLOT_BYTES)));
    if (load->gpu && !(sf_volume_reaches(client->volume, &client->source->gpu) &&
                       sf_volume_reaches(client->volume, &client->landing))) {
        sf_volume_describe_route(client->volume, &load->route);
        return sf_fail(SF_UNSUPPORTED, "there is no GPUDirect on this route: %s",
                       load->route.route);
    }
    return SF_OK;
}

static sf_status measure(struct load *load, struct client *clients, uint8_t *scratch)
{
    for (size_t i = 0; i < load->clients; i++)
        SF_TRY(open_client(load, &clients[i]));
    SF_TRY(time_all(clients, load->clients, run_save, &load->save_seconds));
    SF_TRY(time_all(clients, load->clients, run_restore, &load->restore_seconds));
    for (size_t i = 0; i < load->clients; i++) {
        SF_TRY(compare(&clients[i], scratch));
        sf_volume_describe_route(clients[i].volume, &load->route);
        if (load->gpu && !strstr(load->route.route, "with GPUDirect"))
            return sf_fail(SF_UNSUPPORTED, "GPUDirect did not hold: %s", load->route.route);
    }
    return SF_OK;
}

sf_status run_load(struct load *load)
{
    /* After a signal it removes its files, and fails. */
    defer_signals();
    struct source source = {0};
    struct client *clients = sf_allocate(load->clients, sizeof *clients);
    uint8_t *scratch = malloc(SF_SLOT_BYTES);
    for (size_t i = 0; clients && i < load->clients; i++) {
        clients[i] = (struct client){.load = load, .source = &source};
        sf_monitor_init(&clients[i].monitor);
    }
    struct sf_error error = {0};
    sf_status status = clients && scratch ? make_source(load, &source) : sf_fail_memory();
    sf_error_keep(&error, status == SF_OK ? measure(load, clients, scratch) : status);
    for (size_t i = 0; clients && i < load->clients; i++) {
        sf_segment_close(clients[i].segment);
        if (clients[i].segment && error.status != SF_UNREACHABLE)
            sf_error_keep(&error, clear_away(&clients[i]));
        sf_volume_close(clients[i].volume);
        sf_region_close(&clients[i].landing);
        sf_monitor_destroy(&clients[i].monitor);
    }
    sf_region_close(&source.host);
    sf_region_close(&source.gpu);
    free(scratch);
    free(clients);
    return sf_error_raise(&error);
}
