/* Compares /etc/fstab with what is mounted. */
#include "volume/directory/mounts.h"

#include <limits.h>
#include <mntent.h>

/* Resolves the longest start of the path that exists. Returns whether that is all of it. */
static bool resolve(const char *path, char resolved[PATH_MAX])
{
    char start[PATH_MAX];
    snprintf(start, sizeof start, "%s%s", path[0] == '/' ? "" : "./", path);
    size_t whole = strlen(start);
    char *cut = NULL;
    while (!realpath(*start ? start : "/", resolved)) {
        char *slash = strrchr(start, '/');
        if (cut)
            *cut = '/';
        if (!slash) {
            resolved[0] = '\0';
            return false;
        }
        *(cut = slash) = '\0';
    }
    size_t length = strlen(resolved);
    if (cut && (size_t)(cut - start) < whole)
        snprintf(resolved + length, PATH_MAX - length, "%s%s", length > 1 ? "/" : "", cut + 1);
    return !cut;
}

static bool lies_in(const char *path, const char *top)
{
    size_t length = strlen(top);
    while (length > 0 && top[length - 1] == '/')
        length--;
    return top[0] == '/' && strncmp(path, top, length) == 0 && strchr("/", path[length]);
}

/* The longest of the table's mount points that the path lies in; "" if there is none. */
static bool find_mount_point(const char *table, const char *path, char point[PATH_MAX])
{
    FILE *file = setmntent(table, "re");
    char line[2 * PATH_MAX];
    point[0] = '\0';
    for (struct mntent entry; file && getmntent_r(file, &entry, line, sizeof line);) {
        size_t length = strlen(entry.mnt_dir);
        while (length > 1 && entry.mnt_dir[length - 1] == '/')
            length--;
        if (lies_in(path, entry.mnt_dir) && !hasmntopt(&entry, MNTOPT_NOAUTO) &&
            length > strlen(point))
            snprintf(point, PATH_MAX, "%.*s", (int)length, entry.mnt_dir);
    }
    if (file)
        endmntent(file);
    return file;
}

sf_status sf_check_mounted_by(const char *path, const char *planned, const char *mounted)
{
    char resolved[PATH_MAX], wanted[PATH_MAX], found[PATH_MAX];
    bool exists = resolve(path, resolved);
    if (!find_mount_point(mounted, resolved, found))
        return SF_OK;
    if (!exists && strcmp(found, "/dev") == 0 && !lies_in(resolved, "/dev/shm"))
        return sf_fail(SF_IO, "cannot open %s: there is no such device. Check `lsblk`", path);
    find_mount_point(planned, resolved, wanted);
    if (strlen(wanted) > 1 && strlen(wanted) > strlen(found))
        return sf_fail(SF_IO,
                       "cannot open %s: %s is not mounted, though %s lists it. Mount it, or take "
                       "it out of there",
                       path, wanted, planned);
    return SF_OK;
}

sf_status sf_check_mounted(const char *path)
{
    return sf_check_mounted_by(path, "/etc/fstab", "/proc/self/mounts");
}
