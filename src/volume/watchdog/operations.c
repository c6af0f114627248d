/* Runs each volume operation as a call that can be given up. */
#include "base/util.h"
#include "volume/batch.h"
#include "volume/listing.h"
#include "volume/watchdog/calls.h"
#include "volume/watchdog/watchdog.h"

#include <sys/sysmacros.h>

struct watched {
    struct sf_volume base;
    struct sf_volume *inner;
    struct sf_calls *calls;
    struct request *closing; /* made ahead, since closing cannot fail */
};

struct watched_segment {
    struct sf_segment base;
    struct sf_segment *inner;
    struct request *closing;
    /* A write that was abandoned may store whatever its buffer has come to hold. */
    atomic_bool spoiled;
};

/* The arguments and results of any call but a transfer. */
struct request {
    struct sf_mount_call base;
    struct sf_volume *volume;
    struct sf_segment *segment;
    char name[SF_SEGMENT_NAME_BYTES];
    uint64_t number;
    int64_t time_ms;
    bool flag;
    struct sf_listing listing;
    struct sf_segment *opened;
};

struct removal {
    struct sf_mount_call base;
    struct sf_volume *volume;
    size_t count;
    struct sf_name_text names[];
};

static struct watched *watched_of(struct sf_volume *volume)
{
    return (struct watched *)volume;
}

static struct watched_segment *segment_of(struct sf_segment *segment)
{
    return (struct watched_segment *)segment;
}

static struct request *request_of(struct sf_mount_call *call)
{
    return (struct request *)call;
}

static void release_request(struct sf_mount_call *call)
{
    sf_listing_free(&request_of(call)->listing);
    sf_segment_close(request_of(call)->opened);
}

static struct request request_for(enum sf_mount_call_kind kind,
                                  sf_status (*run)(struct sf_mount_call *), const char *name)
{
    struct request request = {.base = {.kind = kind, .run = run, .release = release_request}};
    snprintf(request.name, sizeof request.name, "%s", name);
    return request;
}

/* A mount that hangs already is waited for as a server is, unless a mirror can do without it. */
static sf_status await_mount(struct watched *self, enum sf_mount_call_kind kind)
{
    sf_status status = sf_calls_check(self->calls, false);
    if (status == SF_OK || kind == SF_MOUNT_QUESTION ||
        (self->base.may_give_up && self->base.may_give_up(self->base.holder)))
        return status;
    return sf_calls_check(self->calls, true);
}

/* Runs a copy of the request. Unless that is abandoned, its results come back in `request`. */
static sf_status ask(struct sf_volume *volume, struct request *request)
{
    struct watched *self = watched_of(volume);
    SF_TRY(await_mount(self, request->base.kind));
    request->volume = self->inner;
    struct request *copy = sf_duplicate(request, 1, sizeof *request);
    SF_CHECK_MEMORY(copy);
    bool kept;
    sf_status status = sf_call_run(self->calls, &copy->base, &kept);
    if (kept) {
        *request = *copy;
        free(copy);
    }
    return status;
}

static void clean_up(struct sf_calls *calls, struct request *request)
{
    bool kept;
    (void)sf_call_run(calls, &request->base, &kept);
    if (kept)
        free(request);
}

/* ---- Segments ---- */

static sf_status run_close(struct sf_mount_call *call)
{
    sf_segment_close(request_of(call)->segment);
    return SF_OK;
}

static sf_status hand_out(struct sf_volume *volume, struct request *request,
                          struct sf_segment **segment)
{
    struct watched_segment *self = sf_allocate(1, sizeof *self);
    struct request *closing = sf_allocate(1, sizeof *closing);
    sf_status status = self && closing ? ask(volume, request) : sf_fail_memory();
    if (status != SF_OK) {
        free(self);
        free(closing);
        return status;
    }
    self->inner = request->opened;
    self->base = *self->inner;
    self->base.volume = volume;
    self->closing = closing;
    *closing = request_for(SF_MOUNT_CLEANUP, run_close, "");
    closing->segment = self->inner;
    closing->base.bytes = request->base.bytes;
    *segment = &self->base;
    return SF_OK;
}

static void close_segment(struct sf_segment *segment)
{
    clean_up(watched_of(segment->volume)->calls, segment_of(segment)->closing);
    free(segment);
}

static sf_status run_create(struct sf_mount_call *call)
{
    struct request *it = request_of(call);
    return it->volume->ops->create(it->volume, it->name, call->bytes, &it->opened);
}

static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    struct request request = request_for(SF_MOUNT_WORK, run_create, name);
    request.base.bytes = size;
    return hand_out(volume, &request, segment);
}

static sf_status run_open(struct sf_mount_call *call)
{
    struct request *it = request_of(call);
    return it->volume->ops->open(it->volume, it->name, &it->opened);
}

static sf_status open_segment(struct sf_volume *volume, const char *name,
                              struct sf_segment **segment)
{
    struct request request = request_for(SF_MOUNT_WORK, run_open, name);
    return hand_out(volume, &request, segment);
}

static sf_status change(struct sf_segment *segment, enum sf_mount_call_kind kind,
                        sf_status (*run)(struct sf_mount_call *), uint64_t size)
{
    if (segment_of(segment)->spoiled)
        return sf_fail(SF_UNREACHABLE, "the file system of %s hung while %s was being written",
                       segment->volume->location, segment->name);
    struct request request = request_for(kind, run, "");
    request.segment = segment_of(segment)->inner;
    request.base.bytes = size;
    return ask(segment->volume, &request);
}

static sf_status run_shorten(struct sf_mount_call *call)
{
    struct request *it = request_of(call);
    return it->volume->ops->shorten(it->segment, call->bytes);
}

static sf_status shorten(struct sf_segment *segment, uint64_t size)
{
    SF_TRY(change(segment, SF_MOUNT_WORK, run_shorten, size));
    segment->size = size;
    return SF_OK;
}

static sf_status run_seal(struct sf_mount_call *call)
{
    return request_of(call)->volume->ops->seal(request_of(call)->segment);
}

static sf_status seal(struct sf_segment *segment)
{
    return change(segment, SF_MOUNT_SYNC, run_seal, segment->size);
}

static sf_status run_replace(struct sf_mount_call *call)
{
    return request_of(call)->volume->ops->replace(request_of(call)->segment);
}

static sf_status replace(struct sf_segment *segment)
{
    return change(segment, SF_MOUNT_SYNC, run_replace, segment->size);
}

/* ---- Transfers ---- */

struct transfer {
    struct sf_mount_call base;
    struct sf_io io;
    struct sf_segment *inner;
    uint8_t *copy;                   /* or NULL, if the kernel is given the owner's buffer */
    struct watched_segment *segment; /* lasts only until the owner is told */
};

static void deliver(struct sf_mount_call *call)
{
    const struct transfer *self = (struct transfer *)call;
    if (self->copy && !self->io.write)
        memcpy(call->io->data, self->copy, self->io.size);
}

static void end_transfer(struct sf_io *io, sf_status status)
{
    sf_call_end(io->owner, status, deliver);
}

static sf_status run_transfer(struct sf_mount_call *call)
{
    struct transfer *self = (struct transfer *)call;
    self->inner->volume->ops->submit(self->inner, &self->io);
    return SF_OK;
}

static void release_transfer(struct sf_mount_call *call)
{
    free(((struct transfer *)call)->copy);
}

/* A mirror reads another copy into the same buffer, which a late read would overwrite. */
static bool is_read_for_mirror(const struct sf_segment *segment, const struct sf_io *io)
{
    return !io->write && segment->volume->holder;
}

static bool let_go(struct sf_mount_call *call)
{
    struct transfer *self = (struct transfer *)call;
    if (self->io.write)
        self->segment->spoiled = true;
    if (self->copy)
        return true;
    if (is_read_for_mirror(&self->segment->base, &self->io))
        return false;
    call->io->region->abandoned = true;
    return true;
}

/* Payload lies in a region, which can be abandoned. The kernel times out a local drive's reads. */
static bool needs_copy(const struct sf_segment *segment, const struct sf_io *io)
{
    return !io->region ||
           (is_read_for_mirror(segment, io) && major(segment->volume->hardware) == 0);
}

static void submit(struct sf_segment *segment, struct sf_io *io)
{
    bool copies = needs_copy(segment, io);
    struct transfer *self = sf_allocate(1, sizeof *self);
    uint8_t *copy = copies ? aligned_alloc(SF_IO_ALIGN, sf_align_up(io->size, SF_IO_ALIGN)) : NULL;
    if (!self || (copies && !copy)) {
        free(self);
        free(copy);
        io->done(io, sf_fail_memory());
        return;
    }
    if (copy && io->write)
        memcpy(copy, io->data, io->size);
    *self = (struct transfer){.base = {.kind = SF_MOUNT_TRANSFER,
                                       .bytes = io->size,
                                       .run = run_transfer,
                                       .release = release_transfer,
                                       .let_go = let_go,
                                       .io = io},
                              .io = {.data = copy ? copy : io->data,
                                     .offset = io->offset,
                                     .size = io->size,
                                     .done = end_transfer,
                                     .owner = self,
                                     /* Files only ask whether there is one. */
                                     .region = copy ? NULL : io->region,
                                     .write = io->write},
                              .inner = segment_of(segment)->inner,
                              .copy = copy,
                              .segment = segment_of(segment)};
    sf_call_submit(watched_of(segment->volume)->calls, &self->base);
}

/* ---- The volume ---- */

static sf_status run_list(struct sf_mount_call *call)
{
    struct request *it = request_of(call);
    return it->volume->ops->list(it->volume, sf_listing_add, &it->listing);
}

static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    struct request request = request_for(SF_MOUNT_WORK, run_list, "");
    sf_status status = ask(volume, &request);
    if (status == SF_OK)
        status = sf_listing_visit(&request.listing, visit, context);
    sf_listing_free(&request.listing);
    return status;
}

static sf_status run_remove(struct sf_mount_call *call)
{
    struct request *it = request_of(call);
    return it->volume->ops->remove(it->volume, it->name, it->flag);
}

static sf_status remove_segment(struct sf_volume *volume, const char *name, bool sealed)
{
    struct request request = request_for(SF_MOUNT_WORK, run_remove, name);
    request.flag = sealed;
    return ask(volume, &request);
}

static sf_status run_remove_many(struct sf_mount_call *call)
{
    struct removal *it = (struct removal *)call;
    return sf_volume_remove_many(it->volume, it->names, it->count);
}

static sf_status remove_many(struct sf_volume *volume, const struct sf_name_text *names,
                             size_t count)
{
    struct watched *self = watched_of(volume);
    SF_TRY(await_mount(self, SF_MOUNT_WORK));
    struct removal *removal = sf_allocate(1, sizeof *removal + count * sizeof *names);
    SF_CHECK_MEMORY(removal);
    /* On a mount that answers, each file is given as long as a write of this size. */
    *removal =
        (struct removal){{.kind = SF_MOUNT_WORK, .bytes = count * SF_MIB, .run = run_remove_many},
                         self->inner,
                         count};
    memcpy(removal->names, names, count * sizeof *names);
    bool kept;
    sf_status status = sf_call_run(self->calls, &removal->base, &kept);
    if (kept)
        free(removal);
    return status;
}

static sf_status run_measure(struct sf_mount_call *call)
{
    struct request *it = request_of(call);
    it->number =
        (it->flag ? it->volume->ops->room_bytes : it->volume->ops->capacity_bytes)(it->volume);
    return SF_OK;
}

static uint64_t capacity_bytes(struct sf_volume *volume)
{
    struct request request = request_for(SF_MOUNT_QUESTION, run_measure, "");
    return ask(volume, &request) == SF_OK ? request.number : 0;
}

static uint64_t room_bytes(struct sf_volume *volume)
{
    struct request request = request_for(SF_MOUNT_QUESTION, run_measure, "");
    request.flag = true;
    return ask(volume, &request) == SF_OK ? request.number : UINT64_MAX;
}

static sf_status run_stamp(struct sf_mount_call *call)
{
    struct request *it = request_of(call);
    return it->volume->ops->stamp(it->volume, it->name, it->flag, &it->time_ms);
}

static sf_status stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms)
{
    struct request request = request_for(SF_MOUNT_QUESTION, run_stamp, name);
    request.flag = renew;
    SF_TRY(ask(volume, &request));
    *time_ms = request.time_ms;
    return SF_OK;
}

static const char *describe(struct sf_volume *volume)
{
    struct sf_volume *inner = watched_of(volume)->inner;
    return inner->ops->describe(inner);
}

static bool answers(struct sf_volume *volume)
{
    return sf_calls_check(watched_of(volume)->calls, false) == SF_OK;
}

static sf_status run_destroy(struct sf_mount_call *call)
{
    sf_volume_close(request_of(call)->volume);
    return SF_OK;
}

static void destroy(struct sf_volume *volume)
{
    struct watched *self = watched_of(volume);
    self->closing->volume = self->inner;
    clean_up(self->calls, self->closing);
    sf_calls_close(self->calls);
    free(self);
}

static const struct sf_volume_ops watched_ops = {
    .create = create,
    .open = open_segment,
    .submit = submit,
    .shorten = shorten,
    .seal = seal,
    .replace = replace,
    .close = close_segment,
    .list = list,
    .remove = remove_segment,
    .remove_many = remove_many,
    .capacity_bytes = capacity_bytes,
    .room_bytes = room_bytes,
    .stamp = stamp,
    .describe = describe,
    .destroy = destroy,
    .answers = answers,
};

/* ---- Opening ---- */

/* Each try at a path that hangs would leave threads behind, and a mirror tries often. */
enum { MAX_HUNG_PATHS = 256 };
#define RETURN_SECONDS 1.0
static atomic_uint_fast64_t hung_paths[MAX_HUNG_PATHS];

struct opening {
    struct sf_mount_call base;
    sf_volume_opener open;
    enum sf_volume_mode mode;
    struct sf_volume *opened;
    uint64_t key;
    char path[];
};

/* A forked child has none of its parent's calls. */
static uint64_t key_of(const char *path)
{
    return (sf_digest_of(path, strlen(path)).low + (uint64_t)getpid()) | 1;
}

static atomic_uint_fast64_t *entry_of(uint64_t key)
{
    return &hung_paths[key / 2 % MAX_HUNG_PATHS];
}

static sf_status run_opening(struct sf_mount_call *call)
{
    struct opening *self = (struct opening *)call;
    return self->open(self->path, self->mode, &self->opened);
}

static bool note_hung_path(struct sf_mount_call *call)
{
    *entry_of(((struct opening *)call)->key) = ((struct opening *)call)->key;
    return true;
}

static void release_opening(struct sf_mount_call *call)
{
    struct opening *self = (struct opening *)call;
    uint_fast64_t key = self->key;
    sf_volume_close(self->opened);
    atomic_compare_exchange_strong(entry_of(key), &key, 0);
}

static sf_status check_not_hung(const char *path, uint64_t key)
{
    if (*entry_of(key) == key)
        sf_sleep(RETURN_SECONDS);
    return *entry_of(key) != key
               ? SF_OK
               : sf_fail(SF_UNREACHABLE,
                         "the file system of %s still hangs. Check its mount and the server or "
                         "drive behind it",
                         path);
}

static sf_status open_inner(struct watched *self, const char *path, enum sf_volume_mode mode,
                            sf_volume_opener open)
{
    struct opening *opening = sf_allocate(1, sizeof *opening + strlen(path) + 1);
    SF_CHECK_MEMORY(opening);
    *opening = (struct opening){
        .base = {.run = run_opening, .release = release_opening, .let_go = note_hung_path},
        .open = open,
        .mode = mode,
        .key = key_of(path)};
    memcpy(opening->path, path, strlen(path) + 1);
    bool kept;
    sf_status status = sf_call_run(self->calls, &opening->base, &kept);
    if (kept) {
        self->inner = opening->opened;
        free(opening);
    }
    return status;
}

sf_status sf_watchdog_open(const char *path, enum sf_volume_mode mode, sf_volume_opener open,
                           struct sf_volume **volume)
{
    SF_TRY(check_not_hung(path, key_of(path)));
    struct watched *self = sf_allocate(1, sizeof *self);
    struct request *closing = sf_allocate(1, sizeof *closing);
    sf_status status = self && closing ? sf_calls_open(path, &self->calls) : sf_fail_memory();
    if (status == SF_OK && ((status = open_inner(self, path, mode, open)) != SF_OK || !self->inner))
        sf_calls_close(self->calls);
    if (status != SF_OK || !self->inner) {
        free(self);
        free(closing);
        return status;
    }
    self->base = (struct sf_volume){.ops = &watched_ops,
                                    .location = self->inner->location,
                                    .hardware = self->inner->hardware,
                                    .local = self->inner->local,
                                    .grain_bytes = self->inner->grain_bytes};
    self->closing = closing;
    *closing = request_for(SF_MOUNT_CLEANUP, run_destroy, "");
    sf_calls_move(self->calls, self->base.location);
    *volume = &self->base;
    return SF_OK;
}
