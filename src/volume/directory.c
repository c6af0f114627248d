#include "volume/directory.h"

#include "base/system.h"
#include "base/util.h"
#include "block/engine.h"
#include "volume/path.h"
#include "volume/room.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { MAX_ENGINES = 8 };

struct directory {
    struct sf_volume base;
    int fd;
    struct sf_engine *engine;
    /* Its own. A server's drive has several, and lends them to its folders in turn. */
    struct sf_engine *engines[MAX_ENGINES];
    size_t engine_count;
    atomic_size_t folders_opened;
    atomic_bool direct;
};

static struct directory *directory_of(struct sf_volume *volume)
{
    return (struct directory *)volume;
}

struct file_segment {
    struct sf_segment base;
    struct sf_file file;
    bool unsealed;
};

static struct file_segment *file_of(struct sf_segment *segment)
{
    return (struct file_segment *)segment;
}

static const char *suffix(bool sealed)
{
    return sealed ? ".sf" : ".sf.part";
}

struct file_name {
    char text[SF_SEGMENT_NAME_BYTES + sizeof ".sf.part"];
};

static struct file_name file_name(const char *name, bool sealed)
{
    struct file_name out;
    snprintf(out.text, sizeof out.text, "%s%s", name, suffix(sealed));
    return out;
}

/*
 * A server's clients may hold one part open twice. The other holder would write past the end that
 * shorten() has set, and so past its quota. False only if another's lock is in the way.
 */
static bool lock_part(const struct file_segment *file, int command, short type)
{
    return !file->base.volume->served ||
           fcntl(file->file.descriptor.fd, command, &(struct flock){.l_type = type}) == 0 ||
           errno != EAGAIN;
}

static sf_status open_file(struct directory *self, const char *name, bool sealed, int flags,
                           struct file_segment **opened)
{
    struct file_segment *file = sf_allocate(1, sizeof *file);
    if (!file)
        return sf_fail_memory();
    int fd = openat(self->fd, file_name(name, sealed).text, flags | O_CLOEXEC, 0666);
    if (fd < 0) {
        int cause = errno;
        free(file);
        return sf_fail_errno(cause, "cannot %s %s", flags & O_CREAT ? "create" : "open", name);
    }
    file->base.volume = &self->base;
    snprintf(file->base.name, sizeof file->base.name, "%s", name);
    file->unsealed = !sealed;
    file->file = (struct sf_file){
        .name = file->base.name, .location = self->base.location, .direct = &self->direct};
    sf_descriptor_adopt(&file->file.descriptor, fd);
    if (!sealed)
        lock_part(file, F_OFD_SETLKW, F_RDLCK);
    *opened = file;
    return SF_OK;
}

static void leave(struct sf_segment *segment)
{
    /* A ring may hold the file for a moment longer. */
    if (file_of(segment)->unsealed)
        lock_part(file_of(segment), F_OFD_SETLK, F_UNLCK);
    sf_descriptor_close(&file_of(segment)->file.descriptor);
    free(segment);
}

/* Someone may have removed the part, and started another of that name. */
static bool has_its_name(struct sf_segment *segment)
{
    struct stat held, named;
    return fstat(file_of(segment)->file.descriptor.fd, &held) == 0 &&
           fstatat(directory_of(segment->volume)->fd, file_name(segment->name, false).text, &named,
                   0) == 0 &&
           held.st_ino == named.st_ino;
}

static void close_segment(struct sf_segment *segment)
{
    int directory = directory_of(segment->volume)->fd;
    struct file_name name = file_name(segment->name, false);
    bool unsealed = file_of(segment)->unsealed && has_its_name(segment);
    leave(segment);
    if (unsealed)
        unlinkat(directory, name.text, 0);
}

static sf_status reserve(int fd, const char *name, uint64_t size)
{
    int result;
    do
        result = size == 0 ? 0 : fallocate(fd, 0, 0, (off_t)size);
    while (result != 0 && errno == EINTR);
    if (result != 0 && (errno == EOPNOTSUPP || errno == ENOSYS))
        result = ftruncate(fd, (off_t)size);
    return result == 0 ? SF_OK : sf_fail_errno(errno, "cannot make room for %s", name);
}

static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    struct directory *self = directory_of(volume);
    struct file_segment *file;
    SF_TRY(open_file(self, name, false, O_RDWR | O_CREAT | O_EXCL, &file));
    sf_file_try_direct(&file->file);
    file->base.size = size;
    sf_status status = reserve(file->file.descriptor.fd, name, size);
    if (status == SF_OK) {
        *segment = &file->base;
        return SF_OK;
    }
    close_segment(&file->base);
    struct statvfs space;
    if (status == SF_NO_SPACE && fstatvfs(self->fd, &space) == 0)
        sf_error_append(" (needs %s, %s free)", sf_format_bytes(size).text,
                        sf_format_bytes((uint64_t)space.f_bavail * space.f_frsize).text);
    return status;
}

static sf_status open_existing(struct sf_volume *volume, const char *name, bool sealed,
                               struct sf_segment **segment)
{
    struct file_segment *file;
    /* O_NONBLOCK, or a FIFO under this name would hang the open. */
    SF_TRY(open_file(directory_of(volume), name, sealed, (sealed ? O_RDONLY : O_RDWR) | O_NONBLOCK,
                     &file));
    struct stat about;
    sf_status status = fstat(file->file.descriptor.fd, &about) != 0
                           ? sf_fail_errno(errno, "cannot stat %s", name)
                       : !S_ISREG(about.st_mode) ? sf_fail(SF_DAMAGED, "%s is not a file", name)
                                                 : SF_OK;
    if (status != SF_OK) {
        leave(&file->base);
        return status;
    }
    sf_file_try_direct(&file->file);
    file->base.size = (uint64_t)about.st_size;
    *segment = &file->base;
    return SF_OK;
}

static sf_status open_segment(struct sf_volume *volume, const char *name,
                              struct sf_segment **segment)
{
    return open_existing(volume, name, true, segment);
}

static sf_status resume(struct sf_volume *volume, const char *name, struct sf_segment **segment,
                        bool *sealed)
{
    sf_status status = open_existing(volume, name, false, segment);
    *sealed = status == SF_NOT_FOUND;
    if (!*sealed)
        return status;
    /* Whoever sealed it may have been killed before this. */
    SF_TRY(sf_path_sync(directory_of(volume)->fd, volume->location));
    return open_existing(volume, name, true, segment);
}

static void submit(struct sf_segment *segment, struct sf_io *io)
{
    sf_engine_submit(directory_of(segment->volume)->engine, &file_of(segment)->file, io);
}

static sf_status shorten(struct sf_segment *segment, uint64_t size)
{
    struct file_segment *file = file_of(segment);
    SF_TRY(sf_segment_check_shortening(segment, file->unsealed, size));
    if (!lock_part(file, F_OFD_SETLK, F_WRLCK))
        return sf_fail_open_twice(segment->name);
    int result;
    do
        result = ftruncate(file->file.descriptor.fd, (off_t)size);
    while (result != 0 && errno == EINTR);
    sf_status status =
        result == 0 ? SF_OK : sf_fail_errno(errno, "cannot shorten %s", segment->name);
    if (status == SF_OK)
        segment->size = size;
    lock_part(file, F_OFD_SETLK, F_RDLCK);
    return status;
}

static int rename_exclusive(int directory, const char *from, const char *to)
{
    int result = renameat2(directory, from, directory, to, RENAME_NOREPLACE);
    if (result == 0 || (errno != EINVAL && errno != ENOSYS))
        return result;
    /* NFS and Lustre lack the flag, but a link is exclusive too. */
    result = linkat(directory, from, directory, to, 0);
    if (result == 0)
        unlinkat(directory, from, 0);
    return result;
}

static int rename_over(int directory, const char *from, const char *to)
{
    return renameat2(directory, from, directory, to, 0);
}

static sf_status seal_by(struct sf_segment *segment,
                         int (*rename_part)(int, const char *, const char *))
{
    struct directory *self = directory_of(segment->volume);
    struct file_segment *file = file_of(segment);
    if (fdatasync(file->file.descriptor.fd) != 0)
        return sf_fail_errno(errno, "cannot sync %s", segment->name);
    if (!atomic_load(&self->direct))
        posix_fadvise(file->file.descriptor.fd, 0, 0, POSIX_FADV_DONTNEED);
    if (!has_its_name(segment))
        return sf_fail(SF_NOT_FOUND,
                       "cannot seal %s: it has been removed. Check what else uses the location, "
                       "and that its drive is mounted",
                       segment->name);
    if (rename_part(self->fd, file_name(segment->name, false).text,
                    file_name(segment->name, true).text) != 0)
        return sf_fail_errno(errno, "cannot seal %s", segment->name);
    file->unsealed = false;
    return sf_path_sync(self->fd, self->base.location);
}

static sf_status seal(struct sf_segment *segment)
{
    return seal_by(segment, rename_exclusive);
}

static sf_status replace(struct sf_segment *segment)
{
    return seal_by(segment, rename_over);
}

bool sf_segment_of_file(const char *file, bool sealed, char name[SF_SEGMENT_NAME_BYTES])
{
    size_t length = strlen(file), tail = strlen(suffix(sealed));
    if (length <= tail || length - tail >= SF_SEGMENT_NAME_BYTES ||
        strcmp(file + length - tail, suffix(sealed)) != 0)
        return false;
    snprintf(name, SF_SEGMENT_NAME_BYTES, "%.*s", (int)(length - tail), file);
    return true;
}

static sf_status visit_file(const char *file, sf_segment_visitor visit, void *context)
{
    char name[SF_SEGMENT_NAME_BYTES];
    bool sealed = sf_segment_of_file(file, true, name);
    return sealed || sf_segment_of_file(file, false, name) ? visit(context, name, sealed) : SF_OK;
}

static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    /* A descriptor of its own, since threads would share one position. */
    int fd = openat(directory_of(volume)->fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = fd < 0 ? NULL : fdopendir(fd);
    if (!stream) {
        sf_status failure = sf_fail_errno(errno, "cannot list %s", volume->location);
        if (fd >= 0)
            close(fd);
        return failure;
    }
    sf_status status = SF_OK;
    while (status == SF_OK) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        if (!entry) {
            status = errno ? sf_fail_errno(errno, "cannot list %s", volume->location) : SF_OK;
            break;
        }
        status = visit_file(entry->d_name, visit, context);
    }
    closedir(stream);
    return status;
}

static sf_status remove_segment(struct sf_volume *volume, const char *name, bool sealed)
{
    struct directory *self = directory_of(volume);
    if (unlinkat(self->fd, file_name(name, sealed).text, 0) != 0 && errno != ENOENT)
        return sf_fail_errno(errno, "cannot remove %s", name);
    return sf_path_sync(self->fd, volume->location);
}

static uint64_t capacity_bytes(struct sf_volume *volume)
{
    struct statvfs space;
    bool known = fstatvfs(directory_of(volume)->fd, &space) == 0;
    return known ? (uint64_t)space.f_blocks * space.f_frsize : 0;
}

static uint64_t room_bytes(struct sf_volume *volume)
{
    return sf_room_at(directory_of(volume)->fd);
}

static sf_status stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms)
{
    int fd = directory_of(volume)->fd;
    struct file_name file = file_name(name, true);
    /* With no times given, a file server uses its own clock. */
    if (renew && utimensat(fd, file.text, NULL, 0) != 0)
        return sf_fail_errno(errno, "cannot renew the time of %s", name);
    /* The flag goes past the attribute cache of a network file system. */
    struct statx about;
    if (statx(fd, file.text, AT_STATX_FORCE_SYNC, STATX_MTIME, &about) != 0)
        return sf_fail_errno(errno, "cannot read the time of %s", name);
    *time_ms =
        (int64_t)((uint64_t)about.stx_mtime.tv_sec * 1000 + about.stx_mtime.tv_nsec / 1000000);
    return SF_OK;
}

static const char *describe(struct sf_volume *volume)
{
    struct directory *self = directory_of(volume);
    return sf_engine_describe(self->engine, atomic_load(&self->direct));
}

static void destroy(struct sf_volume *volume)
{
    struct directory *self = directory_of(volume);
    for (size_t i = 0; i < self->engine_count; i++)
        self->engines[i]->destroy(self->engines[i]);
    if (self->fd >= 0)
        close(self->fd);
    free(self->base.location);
    free(self);
}

/* ---- As a server's drive ---- */

static sf_status survey(struct sf_volume *volume, const char *tenant, sf_stored_visitor visit,
                        void *context)
{
    return sf_directory_survey(directory_of(volume)->fd, volume->location, tenant, visit, context);
}

static sf_status examine(struct sf_volume *volume, uint64_t *free_bytes)
{
    int fd = directory_of(volume)->fd;
    struct stat held, named;
    struct statvfs space;
    if (fstat(fd, &held) != 0 || stat(volume->location, &named) != 0 ||
        held.st_dev != named.st_dev || held.st_ino != named.st_ino || fstatvfs(fd, &space) != 0)
        return sf_fail(SF_IO, "the server's drive has been unmounted, moved or replaced. Put it "
                              "back, and restart the server");
    *free_bytes = access(volume->location, W_OK) != 0 ? 0
                  : space.f_blocks == 0               ? INT64_MAX / 1024
                                                      : (uint64_t)space.f_bavail * space.f_frsize;
    return SF_OK;
}

static sf_status open_with(const char *path, enum sf_volume_mode mode, struct sf_engine *engine,
                           struct sf_volume **volume);

static sf_status open_folder(struct sf_volume *volume, const char *path, enum sf_volume_mode mode,
                             struct sf_volume **folder)
{
    struct directory *self = directory_of(volume);
    uint64_t unused;
    SF_TRY(examine(volume, &unused));
    char whole[2 * PATH_MAX];
    snprintf(whole, sizeof whole, "%s/%s", volume->location, path);
    return open_with(whole, mode, self->engines[self->folders_opened++ % self->engine_count],
                     folder);
}

static const struct sf_volume_ops directory_ops = {
    .create = create,
    .open = open_segment,
    .submit = submit,
    .shorten = shorten,
    .seal = seal,
    .replace = replace,
    .close = close_segment,
    .list = list,
    .remove = remove_segment,
    .capacity_bytes = capacity_bytes,
    .room_bytes = room_bytes,
    .stamp = stamp,
    .describe = describe,
    .destroy = destroy,
    .leave = leave,
    .resume = resume,
    .open_folder = open_folder,
    .survey = survey,
    .examine = examine,
};

static sf_status start(struct directory *self, const char *path, enum sf_volume_mode mode)
{
    struct stat about;
    SF_TRY(sf_path_open(path, mode, &self->base.location, &self->fd));
    if (self->engine)
        return SF_OK;
    if (fstat(self->fd, &about) == 0)
        self->base.hardware = sf_hardware_of(about.st_dev);
    bool served = self->base.served = mode & SF_VOLUME_SERVE;
    /* The kernel lets go of this at a kill, so nothing is left to clean up. */
    if (served && flock(self->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return sf_fail(SF_EXISTS, "another server uses %s. Stop it, or name another --drive",
                       self->base.location);
    for (size_t wanted = served ? sf_min(sf_cpu_count(), MAX_ENGINES) : 1;
         self->engine_count < wanted; self->engine_count++)
        SF_TRY(sf_engine_open(&self->engines[self->engine_count]));
    self->engine = self->engines[0];
    return SF_OK;
}

/* `engine` is borrowed. With NULL, the volume starts its own. */
static sf_status open_with(const char *path, enum sf_volume_mode mode, struct sf_engine *engine,
                           struct sf_volume **volume)
{
    struct directory *self = sf_allocate(1, sizeof *self);
    if (!self)
        return sf_fail_memory();
    self->base = (struct sf_volume){
        .ops = &directory_ops, .served = engine != NULL, .grain_bytes = SF_IO_ALIGN};
    self->fd = -1;
    self->engine = engine;
    atomic_init(&self->direct, true);
    sf_status status = start(self, path, mode);
    if (status == SF_OK)
        *volume = &self->base;
    else
        destroy(&self->base);
    return status;
}

sf_status sf_directory_open(const char *path, enum sf_volume_mode mode, struct sf_volume **volume)
{
    return open_with(path, mode, NULL, volume);
}
