/* The volume operations on files in a directory. */
#include "volume/directory/directory.h"

#include "base/log.h"
#include "base/overlap.h"
#include "base/system.h"
#include "base/util.h"
#include "block/engine.h"
#include "volume/directory/free_space.h"
#include "volume/directory/network.h"
#include "volume/directory/path.h"
#include "volume/directory/refusal.h"

#include <dirent.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

enum { MAX_ENGINES = 8 };

struct directory {
    struct sf_volume base;
    int fd;
    bool on_network;
    struct sf_engine *engine;
    /* These are its own. A server's drive has several, and lends them to its folders in turn. */
    struct sf_engine *engines[MAX_ENGINES];
    size_t engine_count;
    atomic_size_t folders_opened;
    atomic_bool direct;
    atomic_bool tried_writing;
    atomic_bool synced; /* since it was opened, and since its last sync that failed */
};

static struct directory *directory_of(struct sf_volume *volume)
{
    return (struct directory *)volume;
}

static sf_status sync_names(struct directory *self)
{
    sf_status status = sf_path_sync(self->fd, self->base.location);
    self->synced = status == SF_OK;
    return status;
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

struct file_name {
    char text[SF_SEGMENT_NAME_BYTES + sizeof ".sf.part"];
};

static struct file_name file_name(const char *name, bool sealed)
{
    struct file_name out;
    snprintf(out.text, sizeof out.text, "%s%s", name, sf_file_suffix(sealed));
    return out;
}

/* For a call that has just failed. `ability` is what it needs of the file system. */
static sf_status refuse(const struct sf_volume *volume, const char *verb, const char *name,
                        const char *ability)
{
    sf_status status = sf_explain_refusal(volume->location, errno, ability);
    sf_error_prefix("cannot %s %s", verb, name);
    return sf_never_ok(status);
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
    SF_CHECK_MEMORY(file);
    int fd = openat(self->fd, file_name(name, sealed).text, flags | O_CLOEXEC,
                    sf_is_private(name) ? 0600 : 0666);
    if (fd < 0) {
        sf_status status = flags & O_CREAT ? refuse(&self->base, "create", name,
                                                    "make files that can be written and read")
                                           : sf_fail_errno(errno, "cannot open %s", name);
        free(file);
        return status;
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

static sf_status reserve(struct file_segment *file, uint64_t size)
{
    int fd = file->file.descriptor.fd;
    int result;
    do
        result = size == 0 ? 0 : fallocate(fd, 0, 0, (off_t)size);
    while (result != 0 && errno == EINTR);
    if (result != 0 && sf_means_lacking(errno))
        result = ftruncate(fd, (off_t)size);
    return result == 0
               ? SF_OK
               : refuse(file->base.volume, "make room for", file->base.name, "resize files");
}

/*
 * A job's first file is an empty marker, which even a mount that only streams will take. So the
 * marker is first put through what data needs. A full drive is no answer: room may yet be made.
 */
static sf_status try_writing(struct file_segment *file)
{
    int fd = file->file.descriptor.fd;
    const char *name = file->base.name;
    sf_status status = reserve(file, (uint64_t)2 * SF_IO_ALIGN);
    if (status == SF_OK && (pwrite(fd, "", 1, SF_IO_ALIGN) < 0 || pwrite(fd, "", 1, 0) < 0))
        status = refuse(file->base.volume, "write", name, "take writes out of order");
    if (status == SF_NO_SPACE)
        sf_warn("%s is full for now: %s", file->base.volume->location, sf_error_message());
    else
        SF_TRY(status);
    if (ftruncate(fd, 0) != 0)
        return refuse(file->base.volume, "shorten", name, "resize files");
    directory_of(file->base.volume)->tried_writing = status == SF_OK;
    return SF_OK;
}

static sf_status create(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    struct directory *self = directory_of(volume);
    struct file_segment *file;
    SF_TRY(open_file(self, name, false, O_RDWR | O_CREAT | O_EXCL, &file));
    file->base.size = size;
    sf_status status = size == 0 && !self->tried_writing ? try_writing(file) : reserve(file, size);
    if (status == SF_OK) {
        sf_file_try_direct(&file->file);
        *segment = &file->base;
        return SF_OK;
    }
    close_segment(&file->base);
    uint64_t room = status == SF_NO_SPACE ? sf_room_at(self->fd) : UINT64_MAX;
    if (room != UINT64_MAX)
        sf_error_append(" (needs %s, %s free)", sf_format_bytes(size).text,
                        sf_format_bytes(room).text);
    return status;
}

static sf_status open_existing(struct sf_volume *volume, const char *name, bool sealed,
                               struct sf_segment **segment)
{
    struct file_segment *file;
    /* Without O_NONBLOCK, a FIFO under this name would hang the open. */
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
    sf_status status = open_existing(volume, name, true, segment);
    if (status != SF_NOT_FOUND || !directory_of(volume)->on_network)
        return status;
    /* NFS goes on saying that a name is missing for 30 s after another machine has made it. */
    sf_revalidate(directory_of(volume)->fd);
    return open_existing(volume, name, true, segment);
}

static sf_status resume(struct sf_volume *volume, const char *name, struct sf_segment **segment,
                        bool *sealed)
{
    sf_status status = open_existing(volume, name, false, segment);
    *sealed = status == SF_NOT_FOUND;
    if (!*sealed)
        return status;
    /* Whoever sealed it may have been killed before syncing the directory. */
    SF_TRY(sync_names(directory_of(volume)));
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
        result == 0 ? SF_OK : refuse(segment->volume, "shorten", segment->name, "resize files");
    if (status == SF_OK)
        segment->size = size;
    lock_part(file, F_OFD_SETLK, F_RDLCK);
    return status;
}

static int rename_over(const struct directory *self, const char *from, const char *to)
{
    return renameat2(self->fd, from, self->fd, to, 0);
}

/* Whoever else would seal this name must first make the part, which O_EXCL gave to us alone. */
static int rename_if_free(const struct directory *self, const char *from, const char *to)
{
    struct statx unused;
    if (statx(self->fd, to, AT_SYMLINK_NOFOLLOW | AT_STATX_FORCE_SYNC, 0, &unused) == 0)
        errno = EEXIST;
    if (errno != ENOENT || rename_over(self, from, to) != 0)
        return -1;
    sf_warn_once("the file system of %s has neither hard links nor renames that never replace; "
                 "whether two machines can create one file at once is up to it",
                 self->base.location);
    return 0;
}

static int rename_exclusive(const struct directory *self, const char *from, const char *to)
{
    int directory = self->fd;
    int result = renameat2(directory, from, directory, to, RENAME_NOREPLACE);
    if (result == 0 || !sf_means_lacking(errno))
        return result;
    /* NFS and Lustre lack the flag, but a link is exclusive too. */
    result = linkat(directory, from, directory, to, 0);
    if (result == 0)
        unlinkat(directory, from, 0);
    return result != 0 && (sf_means_lacking(errno) || errno == EMLINK)
               ? rename_if_free(self, from, to)
               : result;
}

static sf_status seal_by(struct sf_segment *segment,
                         int (*rename_part)(const struct directory *, const char *, const char *))
{
    struct directory *self = directory_of(segment->volume);
    struct file_segment *file = file_of(segment);
    if (fdatasync(file->file.descriptor.fd) != 0)
        return refuse(segment->volume, "sync", segment->name, "sync files");
    if (!atomic_load(&self->direct))
        posix_fadvise(file->file.descriptor.fd, 0, 0, POSIX_FADV_DONTNEED);
    if (!has_its_name(segment))
        return sf_fail(SF_NOT_FOUND,
                       "cannot seal %s: it has been removed. Check what else uses the location, "
                       "and that its drive is mounted",
                       segment->name);
    if (rename_part(self, file_name(segment->name, false).text,
                    file_name(segment->name, true).text) != 0)
        return refuse(segment->volume, "seal", segment->name, "rename files");
    file->unsealed = false;
    return sync_names(self);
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
    size_t length = strlen(file), tail = strlen(sf_file_suffix(sealed));
    if (length <= tail || length - tail >= SF_SEGMENT_NAME_BYTES ||
        strcmp(file + length - tail, sf_file_suffix(sealed)) != 0)
        return false;
    snprintf(name, SF_SEGMENT_NAME_BYTES, "%.*s", (int)(length - tail), file);
    return true;
}

sf_status sf_visit_file(const char *file, sf_segment_visitor visit, void *context)
{
    char name[SF_SEGMENT_NAME_BYTES];
    bool sealed = sf_segment_of_file(file, true, name);
    return sealed || sf_segment_of_file(file, false, name) ? visit(context, name, sealed) : SF_OK;
}

static sf_status list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    /* The listing has a descriptor of its own, since threads would share one position. */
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
        status = sf_visit_file(entry->d_name, visit, context);
    }
    closedir(stream);
    return status;
}

static sf_status unlink_segment(struct sf_volume *volume, const char *name, bool sealed)
{
    return unlinkat(directory_of(volume)->fd, file_name(name, sealed).text, 0) == 0 ||
                   errno == ENOENT
               ? SF_OK
               : refuse(volume, "remove", name, "let this user remove it");
}

/*
 * A writer that died, or whose sync failed, may have left a name that shows and is not durable.
 * A power cut must not take that, and the older file that is removed in its favour too.
 */
static sf_status secure_names(struct directory *self)
{
    return self->synced ? SF_OK : sync_names(self);
}

static sf_status remove_segment(struct sf_volume *volume, const char *name, bool sealed)
{
    if (sealed)
        SF_TRY(secure_names(directory_of(volume)));
    SF_TRY(unlink_segment(volume, name, sealed));
    return sync_names(directory_of(volume));
}

struct removal {
    struct sf_volume *volume;
    const struct sf_name_text *names;
};

static sf_status unlink_one(void *context, size_t number)
{
    const struct removal *removal = context;
    return unlink_segment(removal->volume, removal->names[number].text, true);
}

/* The kernel takes one name at a time from a directory, but frees the files' blocks at once. */
static sf_status remove_many(struct sf_volume *volume, const struct sf_name_text *names,
                             size_t count)
{
    SF_TRY(secure_names(directory_of(volume)));
    SF_TRY(
        sf_overlap(count, sf_width_for_brief(count), unlink_one, &(struct removal){volume, names}));
    return sync_names(directory_of(volume));
}

static uint64_t capacity_bytes(struct sf_volume *volume)
{
    struct statvfs space;
    bool known = fstatvfs(directory_of(volume)->fd, &space) == 0;
    uint64_t bytes = known ? (uint64_t)space.f_blocks * space.f_frsize : 0;
    return directory_of(volume)->on_network ? sf_min(bytes, SF_NETWORK_SHARE_BYTES) : bytes;
}

static uint64_t room_bytes(struct sf_volume *volume)
{
    return sf_room_at(directory_of(volume)->fd);
}

/* Where times cannot be set, emptying a marker that is empty renews it all the same. */
static sf_status renew_by_other_means(struct directory *self, const char *name)
{
    struct stat about;
    struct file_name file = file_name(name, true);
    if (fstatat(self->fd, file.text, &about, 0) != 0)
        return sf_fail_errno(errno, "cannot renew the time of %s", name);
    if (about.st_size > 0) {
        sf_warn_once("the file system of %s cannot set the times of files, so a purge by age may "
                     "take some that snapshots need",
                     self->base.location);
        return SF_OK;
    }
    int fd = openat(self->fd, file.text, O_WRONLY | O_TRUNC | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return refuse(&self->base, "renew the time of", name, "set the times of files");
    close(fd);
    return SF_OK;
}

static sf_status stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms)
{
    int fd = directory_of(volume)->fd;
    struct file_name file = file_name(name, true);
    /* With no times given, a file server uses its own clock. */
    if (renew && utimensat(fd, file.text, NULL, 0) != 0)
        SF_TRY(sf_means_lacking(errno) ? renew_by_other_means(directory_of(volume), name)
                                       : sf_fail_errno(errno, "cannot renew the time of %s", name));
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
    .remove_many = remove_many,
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
    self->on_network = sf_is_on_network(self->fd);
    self->base.local = !self->on_network;
    if (self->engine)
        return SF_OK;
    if (fstat(self->fd, &about) == 0)
        self->base.hardware = sf_hardware_of(about.st_dev);
    bool served = self->base.served = mode & SF_VOLUME_SERVE;
    /* The kernel lets go of this at a kill, so nothing is left to clean up. */
    if (served && flock(self->fd, LOCK_EX | LOCK_NB) != 0) {
        if (errno == EWOULDBLOCK)
            return sf_fail(SF_EXISTS, "another server uses %s. Stop it, or name another --drive",
                           self->base.location);
        sf_warn("the file system of %s has no locks, so nothing keeps a second server off it",
                self->base.location);
    }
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
    SF_CHECK_MEMORY(self);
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
