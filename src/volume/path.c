#include "volume/path.h"

#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DIRECTORY_FLAGS = O_RDONLY | O_DIRECTORY | O_CLOEXEC };

sf_status sf_path_sync(int fd, const char *path)
{
    if (fsync(fd) == 0)
        return SF_OK;
    if (errno != EINVAL)
        return sf_fail_errno(errno, "cannot sync the directory %s", path);
    sf_warn_once("the file system of %s cannot sync directories; whether new snapshots survive a "
                 "power cut is up to it",
                 path);
    return SF_OK;
}

sf_status sf_path_sync_parent(const char *path)
{
    char parent[PATH_MAX + sizeof "/.."];
    snprintf(parent, sizeof parent, "%s/..", path);
    int fd = openat(AT_FDCWD, parent, DIRECTORY_FLAGS);
    if (fd < 0)
        return sf_fail_errno(errno, "cannot open the directory above %s", path);
    sf_status status = sf_path_sync(fd, parent);
    close(fd);
    return status;
}

static sf_status make_directories(char *path)
{
    for (char *end = path + 1;; end++) {
        char letter = *end;
        if (letter != '/' && letter != '\0')
            continue;
        *end = '\0';
        if (mkdir(path, 0777) == 0)
            SF_TRY(sf_path_sync_parent(path));
        else if (errno != EEXIST)
            return sf_fail_errno(errno, "cannot create the directory %s", path);
        *end = letter;
        if (letter == '\0')
            return SF_OK;
    }
}

sf_status sf_path_open(const char *path, enum sf_volume_mode mode, char **resolved, int *fd)
{
    bool at_home = path[0] == '~' && (path[1] == '/' || path[1] == '\0');
    const char *home = at_home ? getenv("HOME") : "";
    if (!home || (at_home && !*home))
        return sf_fail(SF_INVALID, "cannot expand %s: HOME is not set. Give the full path", path);
    char expanded[PATH_MAX];
    if (snprintf(expanded, sizeof expanded, "%s%s", home, path + at_home) >= (int)sizeof expanded)
        return sf_fail_errno(ENAMETOOLONG, "cannot open %.60s...", path);

    *fd = openat(AT_FDCWD, expanded, DIRECTORY_FLAGS);
    if (*fd < 0 && errno == ENOENT && mode == SF_VOLUME_CREATE) {
        SF_TRY(make_directories(expanded));
        *fd = openat(AT_FDCWD, expanded, DIRECTORY_FLAGS);
    }
    *resolved = *fd < 0 ? NULL : realpath(expanded, NULL);
    return *resolved ? SF_OK : sf_fail_errno(errno, "cannot open %s", path);
}
