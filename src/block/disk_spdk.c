/* A disk through the SPDK module: in place where the drive reaches the memory, else by a copy. */
#include "base/log.h"
#include "base/module.h"
#include "base/system.h"
#include "base/util.h"
#include "block/disk.h"
#include "block/spdk_module.h"

struct command {
    struct sf_spdk_request request;
    struct spdk_disk *disk;
    struct sf_io *io;
    bool bounced;
};

struct spdk_disk {
    struct sf_disk base;
    struct sf_spdk_drive *drive;
    struct sf_disk *holder; /* the kernel's disk, open only to hold a path; NULL for a controller */
    atomic_bool refused_memory;

    struct sf_monitor monitor;
    struct command commands[SF_SPDK_MAX_REQUESTS], *idle[SF_SPDK_MAX_REQUESTS];
    uint8_t *buffers[SF_SPDK_BOUNCE_BUFFERS];
    size_t idle_count, buffer_count;
};

static struct spdk_disk *self_of(struct sf_disk *disk)
{
    return (struct spdk_disk *)disk;
}

/* ---- The module ---- */

static const struct sf_spdk_ops *spdk;

static const void *start_module(sf_module_entry entry)
{
    spdk = ((__typeof__(sf_spdk_module) *)entry)(SF_SPDK_MODULE_VERSION, sf_warn);
    if (!spdk)
        sf_error_set("the SPDK module is from another version of stillframe");
    return spdk;
}

static struct sf_module module = {.title = "SPDK",
                                  .variable = "STILLFRAME_SPDK_MODULE",
                                  .file = "libstillframe-spdk.so",
                                  .symbol = "sf_spdk_module",
                                  .start = start_module};

static sf_status load_module(void)
{
    sf_status status = sf_module_load(&module);
    if (status != SF_OK && !sf_module_is_inherited(&module))
        sf_error_append(". Build stillframe where pkg-config finds SPDK, or name the module in %s",
                        module.variable);
    return status;
}

/* ---- Registered memory ---- */

struct registration {
    struct sf_attachment base;
    size_t size;
    int refusal;            /* an errno, or 0 */
    atomic_uint checked_at; /* `controllers_opened` when the mapping was last seen to be there */
};

static atomic_uint controllers_opened;

static void release(struct sf_attachment *attachment)
{
    struct registration *self = (struct registration *)attachment;
    /* A child shares its parent's IOMMU mappings. */
    if (!self->refusal && !sf_module_is_inherited(&module))
        spdk->withdraw(attachment->data, self->size);
    free(self);
}

static sf_status make_registration(const struct sf_region *region, struct sf_attachment wanted,
                                   struct sf_attachment **made)
{
    struct registration *self = malloc(sizeof *self);
    SF_CHECK_MEMORY(self);
    *self = (struct registration){.base = wanted,
                                  .size = region->size,
                                  .refusal = spdk->register_memory(region->data, region->size)};
    *made = &self->base;
    return SF_OK;
}

/* Returns 0 if the drive reaches the region, or else an errno. */
static int reach(const struct spdk_disk *self, struct sf_region *region)
{
    struct sf_attachment wanted = {.owner = &module, .data = region->data, .release = release};
    struct sf_attachment *attachment;
    if (sf_region_attach(region, wanted, make_registration, &attachment) != SF_OK)
        return ENOMEM;
    struct registration *registration = (struct registration *)attachment;
    unsigned opened = atomic_load(&controllers_opened);
    if (registration->refusal || self->holder || atomic_load(&registration->checked_at) == opened)
        return registration->refusal;
    int error = spdk->check_mapping(region->data);
    if (!error)
        atomic_store(&registration->checked_at, opened);
    return error;
}

static bool needs_bounce(struct spdk_disk *self, const struct sf_io *io)
{
    if (!io->region)
        return true;
    int error = reach(self, io->region);
    if (error && !atomic_exchange(&self->refused_memory, true)) {
        char text[128];
        sf_warn("%s cannot reach %s of memory (%s); copying through a buffer, which is slower. Set "
                "`ulimit -l` to unlimited, and check that the IOMMU has 48 address bits",
                self->base.name, sf_format_bytes(io->region->size).text,
                strerror_r(error, text, sizeof text));
    }
    return error != 0;
}

/* ---- Commands ---- */

static sf_status explain(const struct command *command, int error, const char *detail)
{
    static const char *const verbs[] = {[SF_SPDK_READ] = "read",
                                        [SF_SPDK_WRITE] = "write",
                                        [SF_SPDK_FLUSH] = "flush",
                                        [SF_SPDK_TRIM] = "trim"};
    enum sf_spdk_action action = command->request.action;
    const char *name = command->disk->base.name;
    if (error == 0 || (action == SF_SPDK_TRIM && error == EOPNOTSUPP))
        return SF_OK;
    sf_status status = detail ? sf_fail(SF_IO, "cannot %s %s: NVMe status %s. Check the drive",
                                        verbs[action], name, detail)
                              : sf_fail_errno(error, "cannot %s %s", verbs[action], name);
    bool media = error == EIO || error == EBADMSG || error == EUCLEAN || error == ENODATA;
    return action == SF_SPDK_READ && media ? SF_DAMAGED : status;
}

static void finish(struct sf_spdk_request *request, int error, const char *detail)
{
    struct command *command = (struct command *)request;
    struct spdk_disk *self = command->disk;
    struct sf_io *io = command->io;
    sf_status status = explain(command, error, detail);
    if (command->bounced && !io->write && status == SF_OK)
        memcpy(io->data, request->data, io->size);
    sf_lock(&self->monitor);
    if (command->bounced)
        self->buffers[self->buffer_count++] = request->data;
    self->idle[self->idle_count++] = command;
    sf_notify_and_unlock(&self->monitor);
    io->done(io, status);
}

static void issue(struct spdk_disk *self, enum sf_spdk_action action, struct sf_io *io, bool bounce)
{
    sf_lock(&self->monitor);
    while (self->idle_count == 0 || (bounce && self->buffer_count == 0))
        sf_await(&self->monitor);
    struct command *command = self->idle[--self->idle_count];
    uint8_t *data = bounce ? self->buffers[--self->buffer_count] : io->data;
    sf_unlock(&self->monitor);
    if (bounce && io->write)
        memcpy(data, io->data, io->size);
    *command = (struct command){.request = {.drive = self->drive,
                                            .action = action,
                                            .data = data,
                                            .offset = io->offset,
                                            .size = io->size,
                                            .done = finish},
                                .disk = self,
                                .io = io,
                                .bounced = bounce};
    spdk->submit(&command->request);
}

static void submit(struct sf_disk *disk, struct sf_io *io)
{
    if (io->offset > disk->size_bytes || io->size > disk->size_bytes - io->offset) {
        io->done(io, sf_fail(io->write ? SF_NO_SPACE : SF_DAMAGED, "%s is cut short", disk->name));
        return;
    }
    bool bounce = needs_bounce(self_of(disk), io);
    struct sf_io_parts *parts = sf_io_split(io, sf_divide_up(io->size, SF_SPDK_MAX_TRANSFER_BYTES));
    if (!parts)
        return;
    for (size_t at = 0; at < io->size; at += SF_SPDK_MAX_TRANSFER_BYTES) {
        size_t size = sf_min(io->size - at, SF_SPDK_MAX_TRANSFER_BYTES);
        issue(self_of(disk), io->write ? SF_SPDK_WRITE : SF_SPDK_READ,
              sf_io_next_part(parts, at, size, io->offset + at), bounce);
    }
    sf_io_join(parts);
}

static void submit_flush(void *self, struct sf_io *io)
{
    issue(self, SF_SPDK_FLUSH, io, false);
}

static sf_status flush(struct sf_disk *disk)
{
    return sf_io_run(submit_flush, disk, (struct sf_io){.size = disk->size_bytes});
}

static void submit_trim(void *self, struct sf_io *io)
{
    issue(self, SF_SPDK_TRIM, io, false);
}

static sf_status trim(struct sf_disk *disk, uint64_t offset, uint64_t size)
{
    return sf_io_run(submit_trim, disk, (struct sf_io){.offset = offset, .size = size});
}

static const char *describe(struct sf_disk *disk)
{
    if (atomic_load(&self_of(disk)->refused_memory))
        return self_of(disk)->holder ? "SPDK aio, copied" : "SPDK NVMe, copied";
    return self_of(disk)->holder ? "SPDK aio, in place" : "SPDK NVMe, in place";
}

/* ---- Opening and closing ---- */

static void close_disk(struct sf_disk *disk)
{
    struct spdk_disk *self = self_of(disk);
    if (self->drive)
        spdk->close(self->drive);
    if (self->holder)
        self->holder->ops->close(self->holder);
    sf_monitor_destroy(&self->monitor);
    free(disk->name);
    free(self);
}

static const struct sf_disk_ops spdk_ops = {submit, flush, trim, describe, close_disk};

/* Hexadecimal digits, and the character that must follow them. */
static bool take_field(const char **text, char end, unsigned long most, unsigned long *value)
{
    size_t digits = strspn(*text, "0123456789abcdefABCDEF");
    char *after;
    *value = strtoul(*text, &after, 16);
    if (digits == 0 || after != *text + digits || *after != end || *value > most)
        return false;
    *text = after + 1;
    return true;
}

static sf_status name_controller(struct spdk_disk *self, const char *address)
{
    unsigned long domain = 0, bus, device, function;
    const char *at = address;
    bool has_domain = strchr(address, ':') != strrchr(address, ':');
    if ((has_domain && !take_field(&at, ':', UINT32_MAX, &domain)) ||
        !take_field(&at, ':', 0xff, &bus) || !take_field(&at, '.', 0x1f, &device) ||
        !take_field(&at, '\0', 7, &function))
        return sf_fail(SF_INVALID,
                       SF_SPDK_SCHEME "%s names no drive. Give a PCI address, as in " SF_SPDK_SCHEME
                                      "0000:01:00.0, or an absolute path",
                       address);
    /* The top bit keeps it apart from the kernel's device numbers. */
    self->base.hardware = UINT64_C(1) << 63 | domain << 16 | bus << 8 | device << 3 | function;
    char *name;
    if (asprintf(&name, SF_SPDK_SCHEME "%04lx:%02lx:%02lx.%lx", domain, bus, device, function) < 0)
        return sf_fail_memory();
    self->base.name = name;
    return SF_OK;
}

static sf_status hold_path(struct spdk_disk *self, const char *path)
{
    SF_TRY(sf_disk_open_kernel(path, &self->holder));
    self->base.hardware = self->holder->hardware;
    char *name;
    if (asprintf(&name, SF_SPDK_SCHEME "%s", self->holder->name) < 0)
        return sf_fail_memory();
    self->base.name = name;
    return SF_OK;
}

static sf_status open_drive(struct spdk_disk *self)
{
    SF_TRY(load_module());
    struct sf_error error = {0};
    spdk->open(self->base.name + strlen(SF_SPDK_SCHEME), &self->drive, &error);
    SF_TRY(sf_error_raise(&error));
    if (!self->holder)
        atomic_fetch_add(&controllers_opened, 1);
    self->base.size_bytes = self->drive->size_bytes;
    for (size_t i = 0; i < SF_SPDK_MAX_REQUESTS; i++)
        self->idle[self->idle_count++] = &self->commands[i];
    for (size_t i = 0; i < SF_SPDK_BOUNCE_BUFFERS; i++)
        self->buffers[self->buffer_count++] = self->drive->bounce + i * SF_SPDK_MAX_TRANSFER_BYTES;
    return SF_OK;
}

static sf_status start(struct spdk_disk *self, const char *address)
{
    SF_TRY(address[0] == '/' ? hold_path(self, address) : name_controller(self, address));
    sf_status status = open_drive(self);
    return sf_in_context(status, "cannot open %s", self->base.name);
}

sf_status sf_disk_open_spdk(const char *address, struct sf_disk **disk)
{
    struct spdk_disk *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    self->base.ops = &spdk_ops;
    sf_monitor_init(&self->monitor);
    sf_status status = start(self, address);
    if (status == SF_OK)
        *disk = &self->base;
    else
        close_disk(&self->base);
    return status;
}
