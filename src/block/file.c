/* Reads and writes that go on after a short count, and fall back from O_DIRECT. */
#include "block/file.h"

#include "base/log.h"

#include <sys/sysmacros.h>

/* So that a program which forks without pause cannot hold a read up. Digests catch the rest. */
enum { MAX_REREADS = 8 };

uint64_t sf_hardware_of(dev_t device)
{
    char path[64], line[32] = "";
    snprintf(path, sizeof path, "/sys/dev/block/%u:%u/partition", major(device), minor(device));
    if (access(path, F_OK) != 0)
        return device;
    snprintf(path, sizeof path, "/sys/dev/block/%u:%u/../dev", major(device), minor(device));
    FILE *above = fopen(path, "re");
    if (!above)
        return device;
    char *end = fgets(line, sizeof line, above);
    fclose(above);
    unsigned long drive = strtoul(line, &end, 10);
    return *end == ':' ? makedev((unsigned)drive, (unsigned)strtoul(end + 1, NULL, 10)) : device;
}

static void give_up_direct(struct sf_file *file)
{
    atomic_store(file->direct, false);
    sf_warn_once("the file system of %s refuses O_DIRECT; using the page cache, which is slower",
                 file->location);
}

void sf_file_try_direct(struct sf_file *file)
{
    if (fcntl(file->descriptor.fd, F_SETFL, atomic_load(file->direct) ? O_DIRECT : 0) != 0)
        give_up_direct(file);
}

static atomic_uint forks_begun, forks_ended;

static void begin_fork(void)
{
    forks_begun++;
}

static void end_fork(void)
{
    forks_ended++;
}

static void in_child(void)
{
    forks_ended = forks_begun;
}

__attribute__((constructor)) static void count_forks(void)
{
    pthread_atfork(begin_fork, end_fork, in_child);
}

/* See open(2): after a fork, a direct read into private memory may fill only the child's pages. */
static bool may_have_missed(const struct sf_io *io)
{
    return !io->write && !io->region && io->forks_before != forks_begun;
}

void sf_file_begin(struct sf_file *file, struct sf_io *io)
{
    io->target = file;
    io->transferred = 0;
    io->retried_buffered = false;
    io->forks_before = forks_ended;
    io->rereads = 0;
}

static ssize_t attempt(struct sf_io *io)
{
    int fd = sf_file_of(io)->descriptor.fd;
    uint8_t *data = io->data + io->transferred;
    size_t size = io->size - io->transferred;
    off_t offset = (off_t)(io->offset + io->transferred);
    ssize_t result = io->write ? pwrite(fd, data, size, offset) : pread(fd, data, size, offset);
    return result < 0 ? -errno : result;
}

static sf_status explain(const struct sf_io *io, ssize_t result)
{
    const char *name = sf_file_of(io)->name;
    if (io->write)
        return sf_fail_errno(result == 0 ? EIO : (int)-result, "cannot write %s", name);
    if (result == 0)
        return sf_fail(SF_DAMAGED, "%s is cut short", name);
    sf_status status = sf_fail_errno((int)-result, "cannot read %s", name);
    bool media = result == -EIO || result == -EBADMSG || result == -EUCLEAN || result == -ENODATA;
    return media ? SF_DAMAGED : status;
}

void sf_file_finish(struct sf_io *io, ssize_t result)
{
    struct sf_file *file = sf_file_of(io);
    for (;; result = attempt(io)) {
        if (result > 0) {
            io->transferred += (size_t)result;
            if (may_have_missed(io) && io->rereads++ < MAX_REREADS) {
                io->transferred = 0;
                io->forks_before = forks_ended;
            } else if (io->transferred == io->size) {
                io->done(io, SF_OK);
                return;
            }
        } else if (result == -EINVAL && !io->retried_buffered) {
            /* Some file systems accept the flag, and then refuse the I/O. */
            io->retried_buffered = true;
            give_up_direct(file);
            fcntl(file->descriptor.fd, F_SETFL, 0);
        } else if (result != -EINTR && result != -EAGAIN) {
            io->done(io, explain(io, result));
            return;
        }
    }
}

void sf_file_transfer(struct sf_io *io)
{
    sf_file_finish(io, attempt(io));
}
