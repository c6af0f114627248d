/* A disk through the kernel: a block device, or a file that stands for one. */
#include "base/log.h"
#include "base/system.h"
#include "base/util.h"
#include "block/disk.h"
#include "block/engine.h"

#include <linux/fs.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#define CLAIM_PAUSE_SECONDS 0.02
enum { CLAIM_TRIES = 25 };

struct kernel_disk {
    struct sf_disk base;
    struct sf_file file;
    struct sf_engine *engine;
    atomic_bool direct;
    bool is_device;
};

static struct kernel_disk *self_of(struct sf_disk *disk)
{
    return (struct kernel_disk *)disk;
}

static void submit(struct sf_disk *disk, struct sf_io *io)
{
    sf_engine_submit(self_of(disk)->engine, &self_of(disk)->file, io);
}

static sf_status flush(struct sf_disk *disk)
{
    return fdatasync(self_of(disk)->file.descriptor.fd) == 0
               ? SF_OK
               : sf_fail_errno(errno, "cannot flush %s", disk->name);
}

static sf_status trim(struct sf_disk *disk, uint64_t offset, uint64_t size)
{
    int fd = self_of(disk)->file.descriptor.fd;
    int result =
        self_of(disk)->is_device
            ? ioctl(fd, BLKDISCARD, (uint64_t[]){offset, size})
            : fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size);
    return result == 0 || errno == EOPNOTSUPP ? SF_OK
                                              : sf_fail_errno(errno, "cannot trim %s", disk->name);
}

static const char *describe(struct sf_disk *disk)
{
    return sf_engine_describe(self_of(disk)->engine, atomic_load(&self_of(disk)->direct));
}

static void close_disk(struct sf_disk *disk)
{
    struct kernel_disk *self = self_of(disk);
    if (self->engine)
        self->engine->destroy(self->engine);
    if (self->file.direct)
        sf_descriptor_close(&self->file.descriptor);
    free(disk->name);
    free(self);
}

static const struct sf_disk_ops kernel_ops = {submit, flush, trim, describe, close_disk};

static sf_status fail_in_use(const char *path)
{
    return sf_fail(SF_EXISTS,
                   "%s is in use: it is mounted, or another process has it. A raw drive serves one "
                   "process, so share it through `stillframe serve`",
                   path);
}

/* O_EXCL keeps a device from all who claim it, as a mount does; the lock is for a file. */
static int claim(const char *path, bool is_device)
{
    int flags = O_CLOEXEC | (is_device ? O_EXCL : 0);
    int fd = openat(AT_FDCWD, path, flags | O_RDWR);
    if (fd < 0 && (errno == EROFS || errno == EACCES) &&
        (fd = openat(AT_FDCWD, path, flags | O_RDONLY)) >= 0)
        sf_warn("%s can only be read. Check the owner, and whether it is set read-only", path);
    if (fd < 0 || is_device || flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
        return fd;
    close(fd);
    errno = EBUSY;
    return -1;
}

static sf_status start(struct kernel_disk *self, const char *path)
{
    struct stat about;
    if (!(self->base.name = realpath(path, NULL)) || stat(path, &about) != 0)
        return sf_fail_errno(errno, "cannot open %s", path);
    self->is_device = S_ISBLK(about.st_mode);
    if (!self->is_device && !S_ISREG(about.st_mode))
        return sf_fail(SF_INVALID, "%s is not a block device. Name one, such as /dev/nvme1n1",
                       path);
    int fd = claim(path, self->is_device);
    /* io_uring lets go of a killed process's files a moment after it has ended. */
    for (int tries = 0; fd < 0 && errno == EBUSY && tries < CLAIM_TRIES; tries++) {
        sf_sleep(CLAIM_PAUSE_SECONDS);
        fd = claim(path, self->is_device);
    }
    if (fd < 0)
        return errno == EBUSY ? fail_in_use(path) : sf_fail_errno(errno, "cannot open %s", path);
    self->file = (struct sf_file){
        .name = self->base.name, .location = self->base.name, .direct = &self->direct};
    sf_descriptor_adopt(&self->file.descriptor, fd);
    off_t size = lseek(fd, 0, SEEK_END);
    if (size < 0)
        return sf_fail_errno(errno, "cannot measure %s", path);
    self->base.size_bytes = (uint64_t)size;
    self->base.hardware = sf_hardware_of(self->is_device ? about.st_rdev : about.st_dev);
    sf_file_try_direct(&self->file);
    return sf_engine_open(&self->engine);
}

sf_status sf_disk_open_kernel(const char *path, struct sf_disk **disk)
{
    struct kernel_disk *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    self->base.ops = &kernel_ops;
    atomic_init(&self->direct, true);
    sf_status status = start(self, path);
    if (status == SF_OK)
        *disk = &self->base;
    else
        close_disk(&self->base);
    return status;
}
