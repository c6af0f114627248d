/* Expands, creates and opens a directory's path, and makes it durable. */
#include "volume/directory/path.h"

#include "base/log.h"
#include "volume/directory/mounts.h"
#include "volume/directory/refusal.h"

#include <dirent.h>
#include <libgen.h>
#include <sys/stat.h>

enum { DIRECTORY_FLAGS = O_RDONLY | O_DIRECTORY | O_CLOEXEC };

sf_status sf_path_sync(int fd, const char *path)
{
    if (fsync(fd) == 0)
        return SF_OK;
    if (!sf_means_lacking(errno))
        return sf_fail_errno(errno, "cannot sync the directory %s", path);
    sf_warn_once("the file system of %s cannot sync directories; whether new snapshots survive a "
                 "power cut is up to it",
                 path);
    return SF_OK;
}

static sf_status fail_to_make(const char *path, int number)
{
    char above[PATH_MAX];
    snprintf(above, sizeof above, "%s", path);
    sf_status status = sf_explain_refusal(dirname(above), number, "make directories");
    sf_error_prefix("cannot create the directory %s", path);
    return sf_never_ok(status);
}

static sf_status make_directories(char *path)
{
    for (char *end = path + 1;; end++) {
        char letter = *end;
        if (letter != '/' && letter != '\0')
            continue;
        *end = '\0';
        if (mkdir(path, 0777) != 0 && errno != EEXIST)
            return fail_to_make(path, errno);
        *end = letter;
        if (letter == '\0')
            return SF_OK;
    }
}

/* It syncs every ancestor, since whoever made one may have been killed before syncing it. */
static sf_status sync_ancestors(int fd, const char *resolved)
{
    char path[PATH_MAX];
    struct stat own, above;
    snprintf(path, sizeof path, "%s", resolved);
    if (fstat(fd, &own) != 0)
        return sf_fail_errno(errno, "cannot stat %s", path);
    for (char *slash; path[1] && (slash = strrchr(path, '/'));) {
        slash[slash == path] = '\0';
        /* One that this user cannot write to holds nothing that this user made. */
        if (stat(path, &above) != 0 || above.st_dev != own.st_dev || access(path, R_OK | W_OK) != 0)
            break;
        int parent = openat(AT_FDCWD, path, DIRECTORY_FLAGS);
        if (parent < 0)
            return sf_fail_errno(errno, "cannot open %s", path);
        sf_status status = sf_path_sync(parent, path);
        close(parent);
        SF_TRY(status);
    }
    return SF_OK;
}

static bool holds_nothing(const char *path)
{
    DIR *stream = opendir(path);
    if (!stream)
        return errno == ENOENT;
    const struct dirent *entry;
    while ((entry = readdir(stream)) && strspn(entry->d_name, ".") == strlen(entry->d_name))
        continue;
    closedir(stream);
    return !entry;
}

sf_status sf_path_expand(const char *path, char expanded[PATH_MAX])
{
    bool at_home = path[0] == '~' && (path[1] == '/' || path[1] == '\0');
    const char *home = at_home ? getenv("HOME") : "";
    if (!home || (at_home && !*home))
        return sf_fail(SF_INVALID, "cannot expand %s: HOME is not set. Give the full path", path);
    if (snprintf(expanded, PATH_MAX, "%s%s", home, path + at_home) >= PATH_MAX)
        return sf_fail_errno(ENAMETOOLONG, "cannot open %.60s...", path);
    return SF_OK;
}

sf_status sf_path_open(const char *path, enum sf_volume_mode mode, char **resolved, int *fd)
{
    char expanded[PATH_MAX];
    SF_TRY(sf_path_expand(path, expanded));
    bool is_new = holds_nothing(expanded);
    if (is_new)
        SF_TRY(sf_check_mounted(expanded));
    *fd = openat(AT_FDCWD, expanded, DIRECTORY_FLAGS);
    if (*fd < 0 && errno == ENOENT && mode & SF_VOLUME_CREATE) {
        if (strstr(path, ",/"))
            return sf_fail(SF_INVALID,
                           "%s looks like several paths. For those, give a list, or put mirror: "
                           "first. If it is one, make the directory yourself",
                           path);
        SF_TRY(make_directories(expanded));
        *fd = openat(AT_FDCWD, expanded, DIRECTORY_FLAGS);
    }
    *resolved = *fd < 0 ? NULL : realpath(expanded, NULL);
    if (!*resolved)
        return sf_fail_errno(errno, "cannot open %s", path);
    return is_new && mode & SF_VOLUME_CREATE ? sync_ancestors(*fd, *resolved) : SF_OK;
}
