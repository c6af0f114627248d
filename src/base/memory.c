#include "base/memory.h"

#include "base/log.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ADVISE_POPULATE_WRITE = 23, ADVISE_COLLAPSE = 25, SMALL_PAGE_BYTES = 4096 };

static void touch(volatile uint8_t *memory, size_t size, size_t stride)
{
    for (size_t at = 0; at < size; at += stride)
        memory[at] = 0;
}

static bool back_with(uint8_t *memory, size_t size, int fd, uint64_t offset)
{
    return mmap(memory, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, (off_t)offset) !=
           MAP_FAILED;
}

/* A memfd, unlike /dev/shm, has no size limit of its own. */
static bool back_with_memfd(uint8_t *memory, size_t size)
{
    int fd = memfd_create("stillframe", MFD_CLOEXEC);
    bool mapped = fd >= 0 && ftruncate(fd, (off_t)size) == 0 && back_with(memory, size, fd, 0);
    if (!mapped) {
        (void)sf_fail_errno(errno, "cannot make a memfd");
        sf_warn_once("staging in anonymous memory: %s", sf_error_message());
    }
    if (fd >= 0)
        close(fd);
    return mapped;
}

static sf_status reserve(size_t size, uint8_t **memory)
{
    uint8_t *area = mmap(NULL, size + SF_HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        return sf_fail_errno(errno, "cannot map %s of staging memory", sf_format_bytes(size).text);
    size_t lead = sf_align_up((uintptr_t)area, SF_HUGE_PAGE_BYTES) - (uintptr_t)area;
    uint8_t *start = area + lead;
    if (lead > 0)
        munmap(area, lead);
    munmap(start + size, SF_HUGE_PAGE_BYTES - lead);
    *memory = start;
    return SF_OK;
}

static sf_status populate(uint8_t *start, size_t size, bool shared, uint8_t **memory)
{
    madvise(start, size, MADV_DONTFORK);
    madvise(start, size, MADV_DONTDUMP);
    madvise(start, size, MADV_HUGEPAGE);
    if (shared) {
        /*
         * Huge pages fill and pin several times faster. Most systems turn them off for memfds, but
         * still collapse a range on request once it holds a page.
         */
        touch(start, size, SF_HUGE_PAGE_BYTES);
        madvise(start, size, ADVISE_COLLAPSE);
    }
    if (madvise(start, size, ADVISE_POPULATE_WRITE) != 0) {
        if (errno != EINVAL) {
            munmap(start, size);
            return sf_fail_memory();
        }
        touch(start, size, SMALL_PAGE_BYTES);
    }
    *memory = start;
    return SF_OK;
}

sf_status sf_memory_map(size_t size, uint8_t **memory)
{
    uint8_t *start;
    SF_TRY(reserve(size, &start));
    return populate(start, size, back_with_memfd(start, size), memory);
}

sf_status sf_memory_map_file(size_t size, int fd, uint64_t offset, uint8_t **memory)
{
    uint8_t *start;
    SF_TRY(reserve(size, &start));
    if (back_with(start, size, fd, offset))
        return populate(start, size, true, memory);
    sf_status status = sf_fail_errno(errno, "cannot map %s of a memfd", sf_format_bytes(size).text);
    munmap(start, size);
    return status;
}

void sf_memory_unmap(uint8_t *memory, size_t size)
{
    munmap(memory, size);
}

static FILE *open_in(const char *directory, const char *name)
{
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/%s", directory, name);
    return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* The number after `key` on the first line that starts with it. */
static uint64_t read_number(const char *directory, const char *name, const char *key,
                            uint64_t otherwise)
{
    FILE *file = open_in(directory, name);
    if (!file)
        return otherwise;
    uint64_t value = otherwise;
    char line[256];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *end;
        uint64_t number = strtoull(line + strlen(key), &end, 10);
        if (end != line + strlen(key))
            value = number;
        break;
    }
    fclose(file);
    return value;
}

static const struct hierarchy {
    const char *marker, *mount, *limit, *usage, *cache[2];
} hierarchies[] = {
    {"::", "/sys/fs/cgroup", "memory.max", "memory.current", {"inactive_file ", "active_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_inactive_file ", "total_active_file "}},
};

/* Any ancestor may hold the limit, and in a container only the topmost one is visible. */
static uint64_t room_in_cgroup(const char *root, const struct hierarchy *kind, const char *group)
{
    char path[PATH_MAX];
    size_t mount_length = strlen(root) + strlen(kind->mount);
    snprintf(path, sizeof path, "%s%s%s", root, kind->mount, group);
    uint64_t room = UINT64_MAX;
    for (;;) {
        uint64_t limit = read_number(path, kind->limit, "", UINT64_MAX);
        uint64_t used = read_number(path, kind->usage, "", 0);
        for (size_t i = 0; i < SF_COUNT(kind->cache); i++)
            used -= sf_min(used, read_number(path, "memory.stat", kind->cache[i], 0));
        room = sf_min(room, limit - sf_min(limit, used));
        char *slash = strrchr(path, '/');
        if (!slash || (size_t)(slash - path) < mount_length)
            return room;
        *slash = '\0';
    }
}

uint64_t sf_memory_available_under(const char *root)
{
    uint64_t free_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * (uint64_t)getpagesize() / SF_KIB;
    uint64_t room = read_number(root, "proc/meminfo", "MemAvailable:", free_kib) * SF_KIB;
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups)
        return room;
    char line[PATH_MAX / 2];
    while (fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        const char *rest = line + strcspn(line, ":");
        for (size_t i = 0; i < SF_COUNT(hierarchies); i++) {
            size_t length = strlen(hierarchies[i].marker);
            if (strncmp(rest, hierarchies[i].marker, length) == 0)
                room = sf_min(room, room_in_cgroup(root, &hierarchies[i], rest + length));
        }
    }
    fclose(groups);
    return room;
}

uint64_t sf_memory_available(void)
{
    return sf_memory_available_under("");
}
