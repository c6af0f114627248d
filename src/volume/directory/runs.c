/* Searches a directory's folders for runs. */
#include "volume/runs.h"

#include "base/util.h"
#include "volume/directory/directory.h"
#include "volume/directory/path.h"

#include <dirent.h>
#include <sys/stat.h>

static bool lies_in(const char *path, const char *folder)
{
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 &&
           (length == 1 || !path[length] || path[length] == '/');
}

/* A link into the tree, such as `latest`, or to above it, would list the same runs again. */
static bool leads_elsewhere(const char *root, const char *folder, const char *name)
{
    char *link = sf_join(folder, "/", name);
    char *target = link ? realpath(link, NULL) : NULL;
    char *here = realpath(folder, NULL);
    bool elsewhere = target && here && !lies_in(target, root) && !lies_in(root, target) &&
                     !lies_in(here, target);
    free(link);
    free(target);
    free(here);
    return elsewhere;
}

static sf_status note_entry(const char *root, const char *folder, DIR *stream,
                            const struct dirent *entry, struct sf_run_search *search)
{
    const char *name = entry->d_name;
    struct stat about;
    if (entry->d_type == DT_DIR)
        return sf_runs_note_folder(search, name);
    /* A data set's files are not worth a call each. */
    if ((entry->d_type == DT_REG && !strstr(name, sf_file_suffix(true))) ||
        fstatat(dirfd(stream), name, &about, AT_SYMLINK_NOFOLLOW) != 0)
        return sf_runs_note_file(search, name, 0);
    bool link = S_ISLNK(about.st_mode) && fstatat(dirfd(stream), name, &about, 0) == 0;
    if (S_ISDIR(about.st_mode) && (!link || leads_elsewhere(root, folder, name)))
        return sf_runs_note_folder(search, name);
    return sf_runs_note_file(search, name, S_ISREG(about.st_mode) ? (uint64_t)about.st_size : 0);
}

static sf_status read_folder(void *root, const char *below, struct sf_run_search *search)
{
    char folder[2 * PATH_MAX];
    snprintf(folder, sizeof folder, "%s/%s", (const char *)root, below);
    DIR *stream = opendir(folder);
    if (!stream)
        return sf_fail_errno(errno, "cannot list %s", folder);
    sf_status status = SF_OK;
    for (const struct dirent *entry; status == SF_OK && (errno = 0, entry = readdir(stream));)
        status = note_entry(root, folder, stream, entry, search);
    if (status == SF_OK && errno != 0)
        status = sf_fail_errno(errno, "cannot list %s", folder);
    closedir(stream);
    return status;
}

sf_status sf_directory_find_runs(const char *path, struct sf_run_search *search)
{
    char *root = NULL;
    int fd = -1;
    sf_status status = sf_path_open(path, SF_VOLUME_EXISTING, &root, &fd);
    if (status == SF_OK)
        status = sf_runs_walk(search, read_folder, root);
    if (fd >= 0)
        close(fd);
    free(root);
    return status;
}
