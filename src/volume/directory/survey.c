/* What a server's directory holds, in DRIVE/TENANT/RUN. */
#include "base/util.h"
#include "volume/directory/directory.h"

#include <dirent.h>
#include <sys/stat.h>

static DIR *open_listing(int parent, const char *name)
{
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = fd < 0 ? NULL : fdopendir(fd);
    if (!stream && fd >= 0)
        close(fd);
    return stream;
}

/* Empty files and runs are not free. */
static int64_t ms_of(struct statx_timestamp time)
{
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

/* stamp() renews the time of writing, and a copy of the drive the time of birth. */
static int64_t arrival_ms(const struct statx *about)
{
    bool born = about->stx_mask & STATX_BTIME && about->stx_btime.tv_sec > 0;
    return born && ms_of(about->stx_btime) < ms_of(about->stx_mtime) ? ms_of(about->stx_btime)
                                                                     : ms_of(about->stx_mtime);
}

static void survey_run(DIR *files, const char *folder, sf_stored_visitor visit, void *context)
{
    visit(context, &(struct sf_stored){.folder = folder, .name = "", .bytes = SF_IO_ALIGN});
    for (const struct dirent *file; (file = readdir(files));) {
        struct statx about;
        if (statx(dirfd(files), file->d_name, 0, STATX_BASIC_STATS | STATX_BTIME, &about) != 0 ||
            !S_ISREG(about.stx_mode))
            continue;
        char name[SF_SEGMENT_NAME_BYTES];
        if (!sf_segment_of_file(file->d_name, true, name))
            name[0] = '\0';
        visit(context, &(struct sf_stored){folder, name, sf_max(about.stx_size, SF_IO_ALIGN),
                                           arrival_ms(&about)});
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
