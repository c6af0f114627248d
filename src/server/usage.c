/* What a tenant has on the drive, and its quota. */
#include "base/util.h"
#include "server/tenants.h"
#include "store/name.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SETTLE_SECONDS 30.0

/* So that empty files and runs are not free. */
static uint64_t cost_of(uint64_t bytes)
{
    return sf_max(bytes, SF_IO_ALIGN);
}

static DIR *open_listing(int parent, const char *name)
{
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = fd < 0 ? NULL : fdopendir(fd);
    if (!stream && fd >= 0)
        close(fd);
    return stream;
}

static bool is_kind(const char *file, enum sf_kind kind)
{
    char text[SF_SEGMENT_NAME_BYTES];
    const char *suffix = strrchr(file, '.');
    struct sf_name name;
    return suffix && strcmp(suffix, ".sf") == 0 &&
           snprintf(text, sizeof text, "%.*s", (int)(suffix - file), file) > 0 &&
           sf_name_parse(text, &name) && name.kind == kind;
}

static void measure(DIR *files, struct sf_run_usage *run)
{
    for (const struct dirent *file; (file = readdir(files));) {
        struct stat about;
        if (fstatat(dirfd(files), file->d_name, &about, 0) != 0 || !S_ISREG(about.st_mode))
            continue;
        run->bytes += cost_of((uint64_t)about.st_size);
        int64_t time_ms = about.st_mtim.tv_sec * 1000 + about.st_mtim.tv_nsec / 1000000;
        if (time_ms > run->newest_commit_ms && is_kind(file->d_name, SF_KIND_COMMIT))
            run->newest_commit_ms = time_ms;
        if ((run->first_attempt_ms == 0 || time_ms < run->first_attempt_ms) &&
            is_kind(file->d_name, SF_KIND_ATTEMPT))
            run->first_attempt_ms = time_ms;
    }
}

void sf_tenant_each_run(const struct sf_tenant *tenant,
                        void (*visit)(void *context, const struct sf_run_usage *run), void *context)
{
    DIR *runs = open_listing(AT_FDCWD, tenant->directory);
    if (!runs)
        return;
    for (const struct dirent *entry; (entry = readdir(runs));) {
        DIR *files = entry->d_name[0] == '.' ? NULL : open_listing(dirfd(runs), entry->d_name);
        if (!files)
            continue;
        struct sf_run_usage run = {.directory_name = entry->d_name, .bytes = cost_of(0)};
        measure(files, &run);
        closedir(files);
        visit(context, &run);
    }
    closedir(runs);
}

static void add_run(void *total, const struct sf_run_usage *run)
{
    *(uint64_t *)total += run->bytes;
}

static bool fits(const struct sf_tenant *tenant, uint64_t bytes)
{
    return tenant->charged_bytes + tenant->reserved_bytes + cost_of(bytes) <= tenant->quota_bytes;
}

sf_status sf_tenant_reserve(struct sf_tenant *tenant, uint64_t bytes)
{
    if (tenant->quota_bytes == 0)
        return SF_OK;
    sf_lock(&tenant->space);
    /* A file that is being made would be counted twice. */
    double deadline = sf_now_seconds() + SETTLE_SECONDS;
    while (!fits(tenant, bytes) && tenant->reserved_bytes > 0 &&
           sf_await_until(&tenant->space, deadline))
        continue;
    if (!fits(tenant, bytes)) {
        tenant->charged_bytes = 0;
        sf_tenant_each_run(tenant, add_run, &tenant->charged_bytes);
    }
    sf_status status = SF_OK;
    if (fits(tenant, bytes))
        tenant->reserved_bytes += cost_of(bytes);
    else
        status = sf_fail(
            SF_NO_SPACE, "tenant %s has used %s of its quota of %s, and this needs %s",
            tenant->name, sf_format_bytes(tenant->charged_bytes + tenant->reserved_bytes).text,
            sf_format_bytes(tenant->quota_bytes).text, sf_format_bytes(cost_of(bytes)).text);
    sf_unlock(&tenant->space);
    return status;
}

void sf_tenant_settle(struct sf_tenant *tenant, uint64_t bytes)
{
    if (tenant->quota_bytes == 0)
        return;
    sf_lock(&tenant->space);
    tenant->reserved_bytes -= cost_of(bytes);
    tenant->charged_bytes += cost_of(bytes);
    sf_notify(&tenant->space);
    sf_unlock(&tenant->space);
}
