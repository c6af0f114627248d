/* A drive is a bdev and a thread of its own, so that one that blocks holds up no other. */
#include "base/util.h"
#include "block/spdk/backend.h"
#include "block/spdk/complaints.h"
#include "block/spdk/environment.h"
#include "block/spdk/memory.h"

#include <spdk/bdev.h>
#include <spdk/env.h>
#include <spdk/nvme.h>
#include <spdk/thread.h>

enum { ALIGNMENT = 4096 };

struct drive {
    struct sf_spdk_drive base;
    const struct sf_backend *backend;
    char address[PATH_MAX], label[SF_BDEV_NAME_BYTES], bdev[SF_BDEV_NAME_BYTES];
    size_t place;
    struct sf_loop loop;
    struct spdk_bdev_desc *descriptor;
    struct spdk_io_channel *channel;
    bool removed;
};

/* ---- Requests, on the drive's thread ---- */

static struct drive *drive_of(const struct sf_spdk_request *request)
{
    return (struct drive *)request->drive;
}

static void finish(struct spdk_bdev_io *io, bool success, void *context)
{
    struct sf_spdk_request *request = context;
    const char *detail = NULL;
    int result = 0;
    if (!success && drive_of(request)->backend == &sf_nvme_backend) {
        int type, code;
        spdk_bdev_io_get_nvme_status(io, &(uint32_t){0}, &type, &code);
        struct spdk_nvme_status status = {.sct = (unsigned)type & 0x7, .sc = (uint8_t)code};
        detail = spdk_nvme_cpl_get_status_string(&status);
        result = type == SPDK_NVME_SCT_MEDIA_ERROR ? -ENODATA : -EIO;
    } else if (!success) {
        spdk_bdev_io_get_aio_status(io, &result);
    }
    spdk_bdev_free_io(io);
    drive_of(request)->loop.in_flight--;
    request->done(request, -result, detail);
}

static int issue(struct drive *self, struct sf_spdk_request *request)
{
    switch (request->action) {
    case SF_SPDK_READ:
        return spdk_bdev_read(self->descriptor, self->channel, request->data, request->offset,
                              request->size, finish, request);
    case SF_SPDK_WRITE:
        return spdk_bdev_write(self->descriptor, self->channel, request->data, request->offset,
                               request->size, finish, request);
    case SF_SPDK_FLUSH:
        return spdk_bdev_flush(self->descriptor, self->channel, 0, self->base.size_bytes, finish,
                               request);
    case SF_SPDK_TRIM:
        return spdk_bdev_unmap(self->descriptor, self->channel, request->offset, request->size,
                               finish, request);
    }
    return -EINVAL;
}

static bool is_needless(const struct drive *self, enum sf_spdk_action action)
{
    struct spdk_bdev *bdev = spdk_bdev_desc_get_bdev(self->descriptor);
    return (action == SF_SPDK_FLUSH && !spdk_bdev_has_write_cache(bdev)) ||
           (action == SF_SPDK_TRIM && !spdk_bdev_io_type_supported(bdev, SPDK_BDEV_IO_TYPE_UNMAP));
}

static void start_request(struct sf_spdk_task *task)
{
    struct sf_spdk_request *request = (struct sf_spdk_request *)task;
    struct drive *self = drive_of(request);
    if (self->removed || is_needless(self, request->action)) {
        request->done(request, self->removed ? ENODEV : 0, NULL);
        return;
    }
    self->loop.in_flight++;
    int result = issue(self, request);
    if (result != 0) {
        self->loop.in_flight--;
        request->done(request, -result, NULL);
    }
}

static void submit(struct sf_spdk_request *request)
{
    request->task.run = start_request;
    sf_loop_post(&drive_of(request)->loop, &request->task);
}

/* ---- The channel, on the drive's thread ---- */

static void hear_event(enum spdk_bdev_event_type type, struct spdk_bdev *bdev, void *context)
{
    (void)bdev;
    ((struct drive *)context)->removed |= type == SPDK_BDEV_EVENT_REMOVE;
}

static sf_status open_channel(void *context)
{
    struct drive *self = context;
    sf_spdk_collect_complaints(true);
    SF_TRY(sf_loop_enter_spdk(self->label));
    int result = spdk_bdev_open_ext(self->bdev, true, hear_event, self, &self->descriptor);
    if (result != 0)
        return sf_spdk_fail(result, "SPDK cannot open its bdev");
    const struct spdk_bdev *bdev = spdk_bdev_desc_get_bdev(self->descriptor);
    uint32_t block_bytes = spdk_bdev_get_block_size(bdev);
    if (ALIGNMENT % block_bytes != 0 || spdk_bdev_get_md_size(bdev) > 0 || spdk_bdev_is_zoned(bdev))
        return sf_fail(SF_UNSUPPORTED,
                       "it has zones, metadata or blocks above %d bytes. Give it plain blocks "
                       "with `nvme format`",
                       ALIGNMENT);
    self->base.size_bytes = spdk_bdev_get_num_blocks(bdev) * block_bytes;
    if (!(self->channel = spdk_bdev_get_io_channel(self->descriptor)))
        return sf_spdk_fail(-ENOMEM, "SPDK cannot make a queue for it");
    self->base.bounce = spdk_dma_malloc((size_t)SF_SPDK_BOUNCE_BUFFERS * SF_SPDK_MAX_TRANSFER_BYTES,
                                        ALIGNMENT, NULL);
    if (!self->base.bounce)
        return sf_fail(SF_NO_MEMORY, "SPDK's heap is full. Open fewer drives in one process");
    sf_spdk_collect_complaints(false);
    return SF_OK;
}

static sf_status close_channel(void *context)
{
    struct drive *self = context;
    spdk_dma_free(self->base.bounce);
    if (self->channel)
        spdk_put_io_channel(self->channel);
    if (self->descriptor)
        spdk_bdev_close(self->descriptor);
    return SF_OK;
}

/* ---- The bdev, on SPDK's main thread ---- */

static struct drive *attached[SF_SPDK_MAX_DRIVES];

static sf_status attach(void *context)
{
    static uint64_t labels;
    struct drive *self = context;
    self->place = SF_SPDK_MAX_DRIVES;
    for (size_t i = 0; i < SF_SPDK_MAX_DRIVES; i++) {
        if (!attached[i])
            self->place = i;
        else if (strcmp(attached[i]->address, self->address) == 0)
            return sf_fail(SF_EXISTS, "it is in use by this process. Close it first");
    }
    if (self->place == SF_SPDK_MAX_DRIVES)
        return sf_fail(SF_UNSUPPORTED, "SPDK has %d drives open already. Use another process",
                       SF_SPDK_MAX_DRIVES);
    snprintf(self->label, sizeof self->label, "drive%" PRIu64, labels++);
    SF_TRY(self->backend->attach(self->address, self->label, self->bdev));
    attached[self->place] = self;
    return SF_OK;
}

static sf_status detach(void *context)
{
    struct drive *self = context;
    self->backend->detach(self->label);
    attached[self->place] = NULL;
    return SF_OK;
}

/* ---- On the caller's thread ---- */

static void stop_thread(struct drive *self)
{
    (void)sf_loop_call(&self->loop, close_channel, self);
    sf_loop_stop(&self->loop);
}

static sf_status start_thread(struct drive *self)
{
    SF_TRY(sf_loop_start(&self->loop, "sf-spdk-drive"));
    sf_status status = sf_loop_call(&self->loop, open_channel, self);
    if (status != SF_OK)
        stop_thread(self);
    return status;
}

static sf_status start(struct drive *self, const char *address)
{
    snprintf(self->address, sizeof self->address, "%s", address);
    self->backend = address[0] == '/' ? &sf_aio_backend : &sf_nvme_backend;
    SF_TRY(sf_spdk_manage(attach, self));
    sf_status status = start_thread(self);
    if (status != SF_OK)
        (void)sf_spdk_manage(detach, self);
    return status;
}

static void open_drive(const char *address, struct sf_spdk_drive **drive, struct sf_error *error)
{
    struct drive *self = sf_allocate(1, sizeof *self);
    sf_status status = self ? start(self, address) : sf_fail_memory();
    sf_error_keep(error, status);
    if (status == SF_OK)
        *drive = &self->base;
    else
        free(self);
}

static void close_drive(struct sf_spdk_drive *drive)
{
    struct drive *self = (struct drive *)drive;
    stop_thread(self);
    (void)sf_spdk_manage(detach, self);
    free(self);
}

const struct sf_spdk_ops *sf_spdk_module(int version, sf_spdk_warner warn)
{
    static const struct sf_spdk_ops ops = {
        open_drive, submit, close_drive, sf_spdk_register, sf_spdk_check_mapping, sf_spdk_withdraw};
    if (version != SF_SPDK_MODULE_VERSION)
        return NULL;
    sf_spdk_take_logs(warn);
    return &ops;
}
