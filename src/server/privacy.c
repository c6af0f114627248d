/* Takes other users' access away from the store's files. */
#include "server/privacy.h"

#include "base/log.h"
#include "volume/directory/directory.h"
#include "volume/directory/path.h"
#include "volume/mirror/label.h"
#include "volume/raw/drive.h"

#include <dirent.h>
#include <sys/stat.h>

enum { NOT_THE_OWNERS = S_IRWXG | S_IRWXO };

struct sweep {
    const struct sf_tenants *tenants;
    bool changed;
    struct sf_error error;
};

sf_status sf_make_private(int fd, const char *name, bool *changed)
{
    struct stat about;
    if (fstat(fd, &about) != 0)
        return sf_fail_errno(errno, "cannot stat %s", name);
    if (!(about.st_mode & NOT_THE_OWNERS))
        return SF_OK;
    if (fchmod(fd, about.st_mode & ALLPERMS & ~(mode_t)NOT_THE_OWNERS) != 0 ||
        fstat(fd, &about) != 0)
        return sf_fail_errno(errno, "cannot change the mode of %s", name);
    if (about.st_mode & NOT_THE_OWNERS)
        return sf_fail(SF_UNSUPPORTED, "the file system of %s keeps no modes", name);
    *changed = true;
    return SF_OK;
}

/* Never a link or a device: whoever could write here might have pointed one at anything. */
static int open_entry(int parent, const char *name, mode_t kind)
{
    struct stat about;
    if (fstatat(parent, name, &about, AT_SYMLINK_NOFOLLOW) != 0 || (about.st_mode & S_IFMT) != kind)
        return -1;
    return openat(parent, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
}

static DIR *open_folder(int parent, const char *name)
{
    int fd = open_entry(parent, name, S_IFDIR);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder && fd >= 0)
        close(fd);
    return folder;
}

static const char *next_name(DIR *folder)
{
    const struct dirent *entry;
    while ((entry = readdir(folder)) &&
           (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0))
        continue;
    return entry ? entry->d_name : NULL;
}

static bool holds_nothing(int parent, const char *name)
{
    DIR *folder = open_folder(parent, name);
    bool empty = folder && !next_name(folder);
    if (folder)
        closedir(folder);
    return empty;
}

static bool names_segment(const char *file, char name[SF_SEGMENT_NAME_BYTES])
{
    return sf_segment_of_file(file, true, name) || sf_segment_of_file(file, false, name);
}

static void sweep_file(struct sweep *sweep, int parent, const char *name)
{
    int fd = open_entry(parent, name, S_IFREG);
    if (fd < 0)
        return;
    sf_error_keep(&sweep->error, sf_make_private(fd, name, &sweep->changed));
    close(fd);
}

/* Returns whether it holds a segment. If not, it is the store's only under a `known` tenant. */
static bool sweep_run(struct sweep *sweep, int tenant, const char *run, bool known)
{
    DIR *files = open_folder(tenant, run);
    if (!files)
        return false;
    bool any = false;
    char segment[SF_SEGMENT_NAME_BYTES];
    for (const char *name; (name = next_name(files));) {
        if (!names_segment(name, segment))
            continue;
        any = true;
        sweep_file(sweep, dirfd(files), name);
    }
    if (any || known)
        sf_error_keep(&sweep->error, sf_make_private(dirfd(files), run, &sweep->changed));
    closedir(files);
    return any;
}

static bool has_tenant(const struct sf_tenants *tenants, const char *name)
{
    const struct sf_tenant *tenant = tenants->first;
    while (tenant && strcmp(tenant->name, name) != 0)
        tenant = tenant->next;
    return tenant;
}

/* Returns whether it is the store's. A former tenant's is this user's, and holds only runs. */
static bool sweep_tenant(struct sweep *sweep, int drive, const char *tenant)
{
    bool known = has_tenant(sweep->tenants, tenant), any = false, all = true;
    DIR *runs = open_folder(drive, tenant);
    if (!runs)
        return known;
    struct stat about;
    if (known || (fstat(dirfd(runs), &about) == 0 && about.st_uid == geteuid())) {
        for (const char *run; (run = next_name(runs));) {
            bool holds_segments = sweep_run(sweep, dirfd(runs), run, known);
            any |= holds_segments;
            all &= holds_segments || holds_nothing(dirfd(runs), run);
        }
    }
    bool ours = known || (any && all);
    if (ours)
        sf_error_keep(&sweep->error, sf_make_private(dirfd(runs), tenant, &sweep->changed));
    closedir(runs);
    return ours;
}

static void sweep_directory(struct sweep *sweep, const char *path)
{
    DIR *drive = opendir(path);
    if (!drive)
        return;
    struct stat about;
    bool shared = fstat(dirfd(drive), &about) != 0 || about.st_mode & S_ISVTX;
    char segment[SF_SEGMENT_NAME_BYTES];
    for (const char *name; (name = next_name(drive));) {
        if (names_segment(name, segment) && sf_is_label(segment))
            sweep_file(sweep, dirfd(drive), name);
        else if (strcmp(name, "lost+found") != 0 && !sweep_tenant(sweep, dirfd(drive), name))
            shared = true;
    }
    if (!shared)
        sf_error_keep(&sweep->error, sf_make_private(dirfd(drive), path, &sweep->changed));
    /*
     * The tenant's folder is made now. Made with its first run, it would take a default ACL in
     * place of the umask.
     */
    for (const struct sf_tenant *at = sweep->tenants->first; shared && at; at = at->next)
        mkdirat(dirfd(drive), at->name, S_IRWXU);
    closedir(drive);
}

void sf_make_drive_private(const char *location, const struct sf_tenants *tenants)
{
    struct sweep sweep = {.tenants = tenants};
    struct sf_raw_place place;
    char path[PATH_MAX];
    if (sf_raw_locate(location, &place)) {
        size_t scheme = strlen(SF_SPDK_SCHEME);
        const char *disk = place.disk + (strncmp(place.disk, SF_SPDK_SCHEME, scheme) ? 0 : scheme);
        /* A device's mode is the system's to set, so this takes only a file. */
        sweep_file(&sweep, AT_FDCWD, disk);
    } else if (sf_path_expand(location, path) == SF_OK) {
        sweep_directory(&sweep, path);
    }
    if (sf_error_raise(&sweep.error) != SF_OK)
        sf_warn("other users may be able to read the store in %s: %s. Give it to this user, and "
                "run `chmod -R go=` on it",
                location, sf_error_message());
    else if (sweep.changed)
        sf_note("%s was open to other users, and is now this user's alone", location);
}
