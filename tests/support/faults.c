#include "support/faults.h"

#include "base/cpu_load.h"
#include "base/util.h"
#include "save/packer.h"
#include "server/state.h"
#include "store/name.h"
#include "support/simulator.h"
#include "support/wrap.h"
#include "volume/directory/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct faults faults;

void faults_reset(void)
{
    memset(&faults, 0, sizeof faults);
}

void faults_arm(long call, enum fault_kind kind, int error_number)
{
    faults.struck = false;
    faults.kind = (int)kind;
    faults.number = error_number;
    faults.countdown = call;
}

static bool refuse(bool refused, int number)
{
    if (refused)
        errno = number;
    return refused;
}

static bool struck(void)
{
    bool now = faults.countdown > 0 && atomic_fetch_sub(&faults.countdown, 1) == 1;
    if (now)
        faults.struck = true;
    if (now && faults.kind == DIE)
        kill(getpid(), SIGKILL);
    if (faults.kind == HANG) {
        faults.hanging |= now;
        for (faults.hung_calls++; faults.hanging;)
            usleep(1000);
        faults.hung_calls--;
        return false;
    }
    return refuse(now || (faults.struck && faults.kind == FAIL_FROM_THEN_ON), faults.number);
}

static bool fails(int fd, const char *path)
{
    return struck() || simulator_strikes(fd, path, false);
}

static bool direct_io_refused(int fd)
{
    return refuse(faults.no_direct_io && fcntl(fd, F_GETFL) & O_DIRECT, EINVAL);
}

static size_t shortened(size_t size)
{
    return faults.short_transfers && size > 8192 ? 8192 : size;
}

/* Publishing or removing a segment is safe only once all before it is durable. */
static int change_directory(bool safe, int result)
{
    faults.unsafe_steps += !safe || faults.directory_dirty;
    faults.directory_dirty |= result == 0;
    return result;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
WRAP(int, openat, int directory, const char *path, int flags, mode_t mode)
{
    int fd = fails(directory, path) ? -1 : __real_openat(directory, path, flags, mode);
    if (fd >= 0 && flags & O_CREAT)
        simulator_created(directory, path);
    return fd;
}

WRAP(int, mkdir, const char *path, mode_t mode)
{
    if (fails(AT_FDCWD, path) || __real_mkdir(path, mode) != 0)
        return -1;
    faults.directory_dirty = true;
    simulator_created(AT_FDCWD, path);
    return 0;
}

WRAP(DIR *, fdopendir, int fd)
{
    faults.listings++;
    return fails(fd, NULL) ? NULL : __real_fdopendir(fd);
}

WRAP(int, fallocate, int fd, int mode, off_t offset, off_t size)
{
    if (fails(fd, NULL) || refuse(faults.no_fallocate, EOPNOTSUPP) ||
        __real_fallocate(fd, mode, offset, size) != 0)
        return -1;
    if (mode & FALLOC_FL_PUNCH_HOLE)
        simulator_wrote(fd, NULL, (size_t)size, offset);
    else
        simulator_resized(fd, offset + size);
    return 0;
}

/* Shared memory and the tests' own files are grown with it, which is no step of storing. */
WRAP(int, ftruncate, int fd, off_t size)
{
    struct stat about;
    bool cuts = fstat(fd, &about) == 0 && size < about.st_size;
    if ((cuts && fails(fd, NULL)) || __real_ftruncate(fd, size) != 0)
        return -1;
    if (cuts)
        simulator_cut(fd, size);
    return 0;
}

WRAP(ssize_t, pwrite, int fd, const void *data, size_t size, off_t offset)
{
    faults.data_dirty = true;
    if (size > 2 * SF_MIB) {
        faults.long_writes++;
        faults.long_writes_off_grain += offset % SF_WRITE_GRAIN != 0;
    }
    ssize_t written = fails(fd, NULL) || direct_io_refused(fd) ||
                              refuse(faults.seek_error && offset > 0, faults.seek_error)
                          ? -1
                          : __real_pwrite(fd, data, shortened(size), offset);
    if (written > 0)
        simulator_wrote(fd, data, (size_t)written, offset);
    return written;
}

WRAP(ssize_t, pread, int fd, void *data, size_t size, off_t offset)
{
    ssize_t count = fails(fd, NULL) || direct_io_refused(fd)
                        ? -1
                        : __real_pread(fd, data, shortened(size), offset);
    faults.read_bytes += count > 0 ? (unsigned long)count : 0;
    return count;
}

WRAP(struct sf_cpu_sample, sf_cpu_sample_under, const char *root)
{
    static _Thread_local struct sf_cpu_sample sample;
    sample.at += 1;
    sample.idle_seconds += faults.idle_cores;
    return faults.idle_cores ? sample : __real_sf_cpu_sample_under(root);
}

static int flush(int fd, atomic_bool *dirty, int (*real)(int))
{
    if (struck() || simulator_strikes(fd, NULL, true))
        return -1;
    *dirty = false;
    if (simulator.on)
        simulator_flushed(fd);
    return simulator.on ? 0 : real(fd);
}

WRAP(int, fdatasync, int fd)
{
    faults.data_syncs++;
    return flush(fd, &faults.data_dirty, __real_fdatasync);
}

WRAP(int, fsync, int fd)
{
    faults.directory_syncs++;
    faults.kind_being_removed = 0;
    return flush(fd, &faults.directory_dirty, __real_fsync);
}

WRAP(int, renameat2, int from_fd, const char *from, int to_fd, const char *to, unsigned flags)
{
    if (fails(from_fd, from) || refuse(faults.no_exclusive_rename && flags, EINVAL) ||
        refuse(faults.rename_error && !flags, faults.rename_error) ||
        change_directory(!faults.data_dirty, __real_renameat2(from_fd, from, to_fd, to, flags)) !=
            0)
        return -1;
    simulator_renamed(to_fd, from, to);
    return 0;
}

WRAP(int, linkat, int from_fd, const char *from, int to_fd, const char *to, int flags)
{
    if (struck() || refuse(faults.link_error, faults.link_error))
        return -1;
    return change_directory(!faults.data_dirty, __real_linkat(from_fd, from, to_fd, to, flags));
}

WRAP(int, utimensat, int directory, const char *path, const struct timespec *times, int flags)
{
    return refuse(faults.times_error, faults.times_error)
               ? -1
               : __real_utimensat(directory, path, times, flags);
}

WRAP(int, unlinkat, int directory, const char *path, int flags)
{
    int result = fails(directory, path) ? -1 : __real_unlinkat(directory, path, flags);
    if (result == 0)
        simulator_unlinked(directory, path);
    if (strstr(path, ".part"))
        return result;
    /* Files of one kind may go in any order. */
    struct sf_name name;
    char text[SF_SEGMENT_NAME_BYTES];
    int kind = sf_segment_of_file(path, true, text) && sf_name_parse(text, &name)
                   ? 1 + (int)name.kind
                   : -1;
    if (atomic_exchange(&faults.kind_being_removed, kind) == kind && faults.directory_dirty)
        return result;
    return change_directory(true, result);
}

WRAP(sf_status, sf_serve_control, struct sf_connection *connection, struct sf_frame *request)
{
    faults.requests++;
    return __real_sf_serve_control(connection, request);
}

WRAP(int, io_uring_queue_init, unsigned depth, struct io_uring *ring, unsigned flags)
{
    return faults.no_uring ? -EPERM : __real_io_uring_queue_init(depth, ring, flags);
}

/* Spoils the request, so that the failure comes back from the kernel through the ring. */
WRAP(int, io_uring_submit, struct io_uring *ring)
{
    if (faults.broken_uring)
        return -EPERM;
    if (faults.busy_submits > 0 && faults.busy_submits-- > 0)
        return -EAGAIN;
    struct io_uring_sqe *entry = &ring->sq.sqes[(ring->sq.sqe_tail - 1) & *ring->sq.kring_mask];
    faults.data_dirty |= entry->opcode == IORING_OP_WRITE;
    entry->len = (unsigned)shortened(entry->len);
    if (direct_io_refused(entry->fd))
        entry->ioprio = UINT16_MAX;
    if (struck())
        entry->fd = -1;
    return __real_io_uring_submit(ring);
}
/* NOLINTEND(bugprone-reserved-identifier) */
