/* Maps bulk memory, and reads the limits of the machine and its cgroups. */
#include "base/memory.h"

#include "base/cgroup.h"
#include "base/digest.h"
#include "base/log.h"

#include <limits.h>
#include <sys/mman.h>
#include <sys/stat.h>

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

static const struct memory_files {
    const char *limit, *usage, *events, *cache[2];
} files_of[SF_CGROUP_VERSIONS] = {
    [SF_CGROUP_V2] = {"memory.max",
                      "memory.current",
                      "memory.events",
                      {"inactive_file ", "active_file "}},
    [SF_CGROUP_V1] = {"memory.limit_in_bytes",
                      "memory.usage_in_bytes",
                      "memory.oom_control",
                      {"total_inactive_file ", "total_active_file "}},
};

/* Version 1 shows no limit as a number just below 2^63. */
#define NO_LIMIT_BYTES ((uint64_t)1 << 62)

/* Returns `result` as the visits have updated it. */
static uint64_t visit_cgroups(const char *root, sf_cgroup_visitor visit, uint64_t result)
{
    sf_visit_cgroups(root, "memory", visit, &result);
    return result;
}

static void note_room(const char *path, enum sf_cgroup_version version, void *context)
{
    uint64_t *room = context;
    uint64_t limit = sf_read_number(path, files_of[version].limit, "", UINT64_MAX);
    if (limit >= NO_LIMIT_BYTES)
        return;
    uint64_t used = sf_read_number(path, files_of[version].usage, "", 0);
    for (size_t i = 0; i < SF_COUNT(files_of[version].cache); i++)
        used -= sf_min(used, sf_read_number(path, "memory.stat", files_of[version].cache[i], 0));
    *room = sf_min(*room, limit - sf_min(limit, used));
}

uint64_t sf_memory_share_under(const char *root, struct sf_neighbours neighbours)
{
    uint64_t free_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * (uint64_t)getpagesize() / SF_KIB;
    uint64_t on_machine = sf_read_number(root, "proc/meminfo", "MemAvailable:", free_kib) * SF_KIB;
    return sf_min(on_machine / neighbours.on_machine,
                  visit_cgroups(root, note_room, UINT64_MAX) / neighbours.in_cgroup);
}

uint64_t sf_memory_share(struct sf_neighbours neighbours)
{
    return sf_memory_share_under("", neighbours);
}

uint64_t sf_memory_available_under(const char *root)
{
    return sf_memory_share_under(root, SF_ALONE);
}

uint64_t sf_memory_available(void)
{
    return sf_memory_share(SF_ALONE);
}

/* Containers have host names of their own, but share the kernel's boot and its memory. */
uint64_t sf_machine_id(void)
{
    char text[HOST_NAME_MAX + 1] = "";
    FILE *file = sf_open_in("", "proc/sys/kernel/random/boot_id");
    if (!file || !fgets(text, sizeof text, file))
        gethostname(text, sizeof text - 1);
    if (file)
        fclose(file);
    return sf_digest_of(text, strlen(text)).low;
}

/* A cgroup's inode is the same in every container, and its path is not. */
static void note_limited(const char *path, enum sf_cgroup_version version, void *context)
{
    uint64_t *inode = context;
    struct stat facts;
    if (sf_read_number(path, files_of[version].limit, "", UINT64_MAX) < NO_LIMIT_BYTES &&
        stat(path, &facts) == 0)
        *inode = facts.st_ino;
}

uint64_t sf_cgroup_id(void)
{
    return sf_machine_id() ^ visit_cgroups("", note_limited, 0);
}

static void note_kills(const char *path, enum sf_cgroup_version version, void *context)
{
    uint64_t *kills = context;
    if (*kills == UINT64_MAX)
        *kills = sf_read_number(path, files_of[version].events, "oom_kill ", UINT64_MAX);
}

uint64_t sf_oom_kills_under(const char *root)
{
    uint64_t kills = visit_cgroups(root, note_kills, UINT64_MAX);
    return kills != UINT64_MAX ? kills : sf_read_number(root, "proc/vmstat", "oom_kill ", 0);
}

uint64_t sf_oom_kills(void)
{
    return sf_oom_kills_under("");
}
