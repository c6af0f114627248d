/* Drives for the tests of the disk seam and of SPDK. Each test skips where its drive is absent. */
#pragma once

#include "block/disk.h"
#include "support/fixture.h"

#include <fcntl.h>
#include <unistd.h>

/* The module of this build, which lies one directory above the tests. */
static inline void need_spdk(void)
{
    char program[PATH_MAX], module[2 * PATH_MAX];
    REQUIRE(realpath("/proc/self/exe", program));
    *strrchr(program, '/') = '\0';
    snprintf(module, sizeof module, "%s/../libstillframe-spdk.so", program);
    setenv("STILLFRAME_SPDK_MODULE", module, true);
    if (access(module, F_OK) != 0) {
        print_message("SKIPPED: this build has no SPDK module; see docs/guides/spdk.md\n");
        skip();
    }
}

/* The address of a controller whose contents may be destroyed. tests/spdk sets it, in a VM. */
static inline const char *need_nvme(void)
{
    need_spdk();
    const char *address = getenv("STILLFRAME_TEST_NVME");
    if (!address) {
        print_message("SKIPPED: there is no emulated NVMe drive; see docs/guides/spdk.md\n");
        skip();
    }
    return address;
}

/* A blank file beside `location`. Returns its absolute path, which lasts until the next call. */
static inline const char *blank_image(size_t number, uint64_t size)
{
    static char resolved[PATH_MAX];
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s-%zu.img", location, number);
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    REQUIRE(fd >= 0 && ftruncate(fd, (off_t)size) == 0 && realpath(path, resolved));
    close(fd);
    return resolved;
}

static inline void submit_to_disk(void *disk, struct sf_io *io)
{
    ((struct sf_disk *)disk)->ops->submit(disk, io);
}

/* All that SPDK allocates lies here: its bounce buffers, and a controller's queues. */
static inline uint8_t *find_spdk_heap(size_t *size)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[PATH_MAX] = "", *end;
    REQUIRE(maps);
    while (!strstr(line, "memfd:nohuge"))
        REQUIRE(fgets(line, sizeof line, maps));
    fclose(maps);
    uintptr_t start = strtoull(line, &end, 16);
    *size = strtoull(end + 1, NULL, 16) - start;
    return (uint8_t *)start; /* NOLINT(performance-no-int-to-ptr) */
}
