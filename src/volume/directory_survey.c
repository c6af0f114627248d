/* What a server's directory holds, in DRIVE/TENANT/RUN. */
#include "base/util.h"
#include "volume/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static DIR *open_listing(int parent, const char *name)
{
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = fd < 0 ? NULL : fdopendir(fd);
    if (!stream && fd >= 0)
        close(fd);
    return stream;
}

/* Empty files and runs are not free. */
static void survey_run(DIR *files, const char *folder, sf_stored_visitor visit, void *context)
{
    visit(context, &(struct sf_stored){.folder = folder, .name = "", .bytes = SF_IO_ALIGN});
    for (const struct dirent *file; (file = readdir(files));) {
        struct stat about;
        if (fstatat(dirfd(files), file->d_name, &about, 0) != 0 || !S_ISREG(about.st_mode))
            continue;
        char name[SF_SEGMENT_NAME_BYTES];
        if (!sf_segment_of_file(file->d_name, true, name))
            name[0] = '\0';
        visit(context,
              &(struct sf_stored){folder, name, sf_max((uint64_t)about.st_size, SF_IO_ALIGN),
                                  about.st_mtim.tv_sec * 1000 + about.st_mtim.tv_nsec / 1000000});
    }
}

/* What is no directory, or is another user's such as lost+found, is no part of the store. */
static sf_status check_passed_over(const char *name)
{
    return errno == ENOENT || errno == ENOTDIR || errno == EACCES
               ? SF_OK
               : sf_fail_errno(errno, "cannot list %s", name);
}

static sf_status survey_tenant(int drive, const char *tenant, sf_stored_visitor visit,
                               void *context)
{
    DIR *runs = open_listing(drive, tenant);
    if (!runs)
        return check_passed_over(tenant);
    struct sf_error error = {0};
    for (const struct dirent *entry; (entry = readdir(runs));) {
        char folder[SF_FOLDER_BYTES];
        if (entry->d_name[0] == '.' ||
            snprintf(folder, sizeof folder, "%s/%s", tenant, entry->d_name) >= SF_FOLDER_BYTES)
            continue;
        DIR *files = open_listing(dirfd(runs), entry->d_name);
        if (!files) {
            sf_error_keep(&error, check_passed_over(folder));
            continue;
        }
        survey_run(files, folder, visit, context);
        closedir(files);
    }
    closedir(runs);
    return sf_error_raise(&error);
}

sf_status sf_directory_survey(int drive, const char *location, const char *tenant,
                              sf_stored_visitor visit, void *context)
{
    if (tenant)
        return survey_tenant(drive, tenant, visit, context);
    DIR *tenants = open_listing(drive, ".");
    if (!tenants)
        return sf_fail_errno(errno, "cannot list %s", location);
    struct sf_error error = {0};
    for (const struct dirent *entry; (entry = readdir(tenants));)
        if (entry->d_name[0] != '.')
            sf_error_keep(&error, survey_tenant(drive, entry->d_name, visit, context));
    closedir(tenants);
    return sf_error_raise(&error);
}
