/* One suite for the disk seam, on every driver, and then what only SPDK has to get right. */
#include "base/system.h"
#include "drives.h"

#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>

#define IMAGE_BYTES (64 * SF_MIB)
#define BULK_BYTES (6 * SF_MIB) /* more than the bounce buffers hold */

enum driver { KERNEL, SPDK_AIO, SPDK_NVME };

static enum driver driver;
static char address[PATH_MAX];

static void choose(enum driver chosen)
{
    driver = chosen;
    if (driver == SPDK_AIO)
        need_spdk();
    snprintf(address, sizeof address, "%s",
             driver == SPDK_NVME ? need_nvme() : blank_image(0, IMAGE_BYTES));
}

static sf_status try_open(const char *where, struct sf_disk **disk)
{
    return driver == KERNEL ? sf_disk_open_kernel(where, disk) : sf_disk_open_spdk(where, disk);
}

static struct sf_disk *open_disk(void)
{
    struct sf_disk *disk;
    OK(try_open(address, &disk));
    return disk;
}

static sf_status move(struct sf_disk *disk, bool write, struct sf_region *memory, bool registered,
                      uint64_t offset)
{
    return sf_io_run(submit_to_disk, disk,
                     (struct sf_io){.write = write,
                                    .data = memory->data,
                                    .size = memory->size,
                                    .offset = offset,
                                    .region = registered ? memory : NULL});
}

static struct sf_region random_region(uint64_t seed)
{
    struct sf_region region;
    OK(sf_region_open_host(&region, BULK_BYTES, NULL));
    fill_random(region.data, region.size, seed);
    return region;
}

static void put(struct sf_disk *disk, uint64_t offset, uint64_t seed, bool registered)
{
    struct sf_region region = random_region(seed);
    OK(move(disk, true, &region, registered, offset));
    sf_region_close(&region);
}

static bool holds(struct sf_disk *disk, uint64_t offset, uint64_t seed, bool registered)
{
    struct sf_region expected = random_region(seed), found = random_region(~seed);
    OK(move(disk, false, &found, registered, offset));
    bool same = memcmp(expected.data, found.data, found.size) == 0;
    sf_region_close(&expected);
    sf_region_close(&found);
    return same;
}

#define ON_DRIVER(name, suffix, chosen)                                                            \
    TEST(name##_##suffix)                                                                          \
    {                                                                                              \
        choose(chosen);                                                                            \
        name();                                                                                    \
    }
#define SPDK_TEST(name)                                                                            \
    static void name(void);                                                                        \
    ON_DRIVER(name, on_spdk_aio, SPDK_AIO)                                                         \
    ON_DRIVER(name, on_spdk_nvme, SPDK_NVME)                                                       \
    static void name(void)
#define DISK_TEST(name)                                                                            \
    static void name(void);                                                                        \
    ON_DRIVER(name, on_the_kernel, KERNEL)                                                         \
    ON_DRIVER(name, on_spdk_aio, SPDK_AIO)                                                         \
    ON_DRIVER(name, on_spdk_nvme, SPDK_NVME)                                                       \
    static void name(void)
#define SPDK_ENTRIES(name) ENTRY(name##_on_spdk_aio), ENTRY(name##_on_spdk_nvme)
#define DISK_ENTRIES(name) ENTRY(name##_on_the_kernel), SPDK_ENTRIES(name)

/* ---- Every driver ---- */

DISK_TEST(bytes_come_back_with_or_without_a_region)
{
    struct sf_disk *disk = open_disk();
    uint64_t last = disk->size_bytes - BULK_BYTES;
    put(disk, 0, 1, true);
    put(disk, last, 2, false);
    OK(disk->ops->flush(disk));
    REQUIRE(holds(disk, 0, 1, false) && holds(disk, last, 2, true));
    disk->ops->close(disk);
}

DISK_TEST(a_read_past_the_end_is_damage)
{
    struct sf_disk *disk = open_disk();
    struct sf_region region = random_region(1);
    FAILS(move(disk, false, &region, true, disk->size_bytes - SF_MIB), SF_DAMAGED, disk->name);
    sf_region_close(&region);
    disk->ops->close(disk);
}

enum { SUBMITTERS = 6, PIECES = 48 };

struct crowd {
    struct sf_disk *disk;
    struct sf_region *region;
    bool write;
    atomic_size_t arrived, failures;
    struct sf_monitor monitor;
    size_t done;
};

static void count_done(struct sf_io *io, sf_status status)
{
    struct crowd *crowd = io->owner;
    crowd->failures += status != SF_OK;
    sf_lock(&crowd->monitor);
    crowd->done++;
    sf_notify(&crowd->monitor);
    sf_unlock(&crowd->monitor);
}

static void *submit_a_share(void *context)
{
    struct crowd *crowd = context;
    size_t share = crowd->region->size / SUBMITTERS, start = crowd->arrived++ * share;
    uint64_t seed = start + crowd->write;
    struct sf_io ios[PIECES];
    for (size_t i = 0, at = start; i < PIECES; at += ios[i++].size) {
        size_t size = (1 + next_random(&seed) % 5) * SF_IO_ALIGN;
        ios[i] = (struct sf_io){.write = crowd->write,
                                .data = crowd->region->data + at,
                                .offset = at,
                                .size = i + 1 < PIECES ? size : start + share - at,
                                .region = i % 8 == 7 ? NULL : crowd->region,
                                .done = count_done,
                                .owner = crowd};
        submit_to_disk(crowd->disk, &ios[i]);
    }
    crowd->failures += crowd->disk->ops->flush(crowd->disk) != SF_OK;
    sf_lock(&crowd->monitor);
    while (crowd->done < (size_t)SUBMITTERS * PIECES)
        sf_await(&crowd->monitor);
    sf_unlock(&crowd->monitor);
    return NULL;
}

static void move_as_a_crowd(struct sf_disk *disk, bool write, struct sf_region *region)
{
    struct crowd crowd = {.disk = disk, .region = region, .write = write};
    pthread_t threads[SUBMITTERS];
    size_t started;
    sf_monitor_init(&crowd.monitor);
    OK(sf_threads_start(threads, SUBMITTERS, &started, "submitter", submit_a_share, &crowd));
    sf_threads_join(threads, started);
    sf_monitor_destroy(&crowd.monitor);
    assert_int_equal(crowd.failures, 0);
    REQUIRE(!region->attachments || !region->attachments->next);
}

DISK_TEST(many_threads_submit_at_once)
{
    struct sf_disk *disk = open_disk();
    struct sf_region written = random_region(3), read = random_region(4);
    move_as_a_crowd(disk, true, &written);
    move_as_a_crowd(disk, false, &read);
    REQUIRE(memcmp(written.data, read.data, read.size) == 0);
    sf_region_close(&written);
    sf_region_close(&read);
    disk->ops->close(disk);
}

static void *close_disk(void *disk)
{
    ((struct sf_disk *)disk)->ops->close(disk);
    return NULL;
}

DISK_TEST(a_disk_and_a_region_serve_again_after_a_reopening)
{
    struct sf_region region = random_region(0);
    for (uint64_t round = 1; round <= 3; round++) {
        struct sf_disk *disk = open_disk();
        REQUIRE(round == 1 || holds(disk, 0, round - 1, true));
        fill_random(region.data, region.size, round);
        OK(move(disk, true, &region, true, 0));
        pthread_t closer;
        OK(sf_thread_start(&closer, "closer", close_disk, disk));
        pthread_join(closer, NULL);
    }
    sf_region_close(&region);
    assert_int_equal(take_warnings("cannot reach"), 0);
}

DISK_TEST(a_disk_has_one_name_and_one_holder)
{
    char other_spelling[2 * PATH_MAX], name[2 * PATH_MAX];
    if (driver == SPDK_NVME)
        snprintf(other_spelling, sizeof other_spelling, "%s", address + strlen("0000:"));
    else
        snprintf(other_spelling, sizeof other_spelling, "/./%s", address);
    snprintf(name, sizeof name, "%s%s", driver == KERNEL ? "" : SF_SPDK_SCHEME, address);
    struct sf_disk *disk, *second;
    OK(try_open(other_spelling, &disk));
    assert_string_equal(disk->name, name);
    FAILS(try_open(address, &second), SF_EXISTS, "in use");
    if (driver != SPDK_NVME) {
        FAILS(sf_disk_open_kernel(address, &second), SF_EXISTS, "in use");
        FAILS(sf_disk_open_spdk(address, &second), SF_EXISTS, "in use");
    }
    disk->ops->close(disk);
    close_disk(open_disk());
    const char *absent = driver == SPDK_NVME ? "ffff:ff:1f.7" : "/no/such/drive";
    FAILS(try_open(absent, &second), SF_NOT_FOUND, absent);
}

DISK_TEST(a_trim_drops_its_bytes_and_no_others)
{
    struct sf_disk *disk = open_disk();
    for (uint64_t i = 0; i < 3; i++)
        put(disk, i * BULK_BYTES, i + 5, true);
    OK(disk->ops->trim(disk, BULK_BYTES, BULK_BYTES));
    REQUIRE(holds(disk, 0, 5, true) && holds(disk, 2 * BULK_BYTES, 7, true));
    REQUIRE(!holds(disk, BULK_BYTES, 6, true));
    disk->ops->close(disk);
}

/* ---- SPDK ---- */

TEST(each_driver_reads_what_the_other_wrote)
{
    choose(SPDK_AIO);
    for (uint64_t round = 0; round < 3; round++) {
        driver = round % 2 ? SPDK_AIO : KERNEL;
        struct sf_disk *disk = open_disk();
        assert_int_equal(disk->size_bytes, IMAGE_BYTES);
        REQUIRE(round == 0 || holds(disk, SF_IO_ALIGN, round, true));
        put(disk, SF_IO_ALIGN, round + 1, true);
        disk->ops->close(disk);
    }
}

/* Whether any page of SPDK's heap is the region's last. */
static bool passed_through_spdk(const struct sf_region *region)
{
    size_t size;
    const uint8_t *heap = find_spdk_heap(&size), *page = region->data + region->size - SF_IO_ALIGN;
    for (size_t at = 0; at < size; at += SF_IO_ALIGN)
        if (heap[at] == page[0] && memcmp(heap + at, page, SF_IO_ALIGN) == 0)
            return true;
    return false;
}

SPDK_TEST(a_region_is_used_in_place_and_other_memory_is_copied)
{
    struct sf_disk *disk = open_disk();
    struct sf_region region = random_region(sf_random());
    OK(move(disk, true, &region, true, 0));
    OK(move(disk, false, &region, true, 0));
    REQUIRE(!passed_through_spdk(&region) && strstr(disk->ops->describe(disk), "in place"));
    OK(move(disk, true, &region, false, 0));
    REQUIRE(passed_through_spdk(&region));
    sf_region_close(&region);
    disk->ops->close(disk);
    assert_int_equal(take_warnings("cannot reach"), 0);
}

SPDK_TEST(a_region_that_is_refused_is_copied_with_one_warning)
{
    struct sf_disk *disk = open_disk();
    struct sf_region region = random_region(8), twin = region;
    OK(move(disk, true, &region, true, 0));
    /* SPDK refuses memory that it has already, and takes it again once that is detached. */
    OK(move(disk, true, &twin, true, BULK_BYTES));
    OK(move(disk, true, &twin, true, 2 * BULK_BYTES));
    REQUIRE(holds(disk, BULK_BYTES, 8, true) && strstr(disk->ops->describe(disk), "copied"));
    assert_int_equal(take_warnings("cannot reach"), 1);
    disk->ops->close(disk);

    sf_region_detach(&twin);
    sf_region_detach(&region);
    disk = open_disk();
    OK(move(disk, true, &twin, true, 0));
    assert_int_equal(take_warnings("cannot reach"), 0);
    disk->ops->close(disk);
    sf_region_close(&twin);
}

static double cpu_seconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static cpu_set_t cpus_at_start;

__attribute__((constructor)) static void note_the_start(void)
{
    sched_getaffinity(0, sizeof cpus_at_start, &cpus_at_start);
}

SPDK_TEST(no_thread_is_pinned_or_spins_and_no_signal_is_taken)
{
    struct sigaction before_spdk, with_spdk;
    sigaction(SIGBUS, NULL, &before_spdk);
    struct sf_disk *disk = open_disk();
    put(disk, 0, 9, true);
    DIR *threads = opendir("/proc/self/task");
    REQUIRE(threads);
    for (const struct dirent *entry; (entry = readdir(threads));) {
        cpu_set_t cpus;
        if (sched_getaffinity((pid_t)strtol(entry->d_name, NULL, 10), sizeof cpus, &cpus) == 0)
            REQUIRE(CPU_EQUAL(&cpus, &cpus_at_start));
    }
    closedir(threads);
    sigaction(SIGBUS, NULL, &with_spdk);
    REQUIRE(with_spdk.sa_handler == before_spdk.sa_handler);
    double before = cpu_seconds();
    sf_sleep(0.9);
    REQUIRE(cpu_seconds() - before < 0.1);
    disk->ops->close(disk);
}

static bool in_child;

/* What the parent's other threads hold looks leaked in a child. */
SF_API int __lsan_is_turned_off(void); /* NOLINT(bugprone-reserved-identifier) */
int __lsan_is_turned_off(void)         /* NOLINT(bugprone-reserved-identifier) */
{
    return in_child;
}

SPDK_TEST(a_forked_child_is_refused_and_leaves_its_parent_alone)
{
    struct sf_disk *disk = open_disk(), *second;
    struct sf_region region = random_region(10);
    OK(move(disk, true, &region, true, 0));
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        in_child = true;
        alarm(20); /* it would wait for ever on a thread that it lacks */
        sf_region_detach(&region);
        bool refused = sf_disk_open_spdk("ffff:ff:1f.7", &second) == SF_UNSUPPORTED &&
                       strstr(sf_error_message(), "spawn it instead");
        exit(!refused); /* not _exit(): SPDK's destructors must run */
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    fill_random(region.data, region.size, 11);
    OK(move(disk, true, &region, true, 0));
    REQUIRE(holds(disk, 0, 11, false));
    sf_region_close(&region);
    disk->ops->close(disk);
}

TEST(as_many_disks_as_spdk_allows_open_and_close_in_any_order)
{
    enum { MOST = 32 };
    need_spdk();
    struct sf_disk *disks[MOST], *extra;
    for (size_t i = 0; i < MOST; i++)
        OK(sf_disk_open_spdk(blank_image(i, BULK_BYTES), &disks[i]));
    const char *last = blank_image(MOST, BULK_BYTES);
    FAILS(sf_disk_open_spdk(last, &extra), SF_UNSUPPORTED, "32 drives open already");
    close_disk(disks[7]);
    OK(sf_disk_open_spdk(last, &disks[7]));
    for (size_t i = 0; i < MOST; i += 7)
        put(disks[i], 0, i, i % 2);
    for (size_t step = 0; step < MOST; step++) {
        size_t i = step * 13 % MOST;
        REQUIRE(i % 7 || holds(disks[i], 0, i, true));
        close_disk(disks[i]);
    }
}

TEST(an_address_that_names_no_drive_is_explained)
{
    const char *bad[] = {"", "drive.img", "0000:01:00", "01:20.0", "01:00.8", "0x1:00.0", "1:0.0/"};
    struct sf_disk *disk;
    for (size_t i = 0; i < SF_COUNT(bad); i++)
        FAILS(sf_disk_open_spdk(bad[i], &disk), SF_INVALID, "Give a PCI address");
    FAILS(sf_disk_open_spdk("/dev/null", &disk), SF_INVALID, "not a block device");
}

TEST(a_missing_module_is_explained)
{
    struct sf_disk *disk;
    setenv("STILLFRAME_SPDK_MODULE", "/no/such/module.so", true);
    FAILS(sf_disk_open_spdk(blank_image(0, IMAGE_BYTES), &disk), SF_UNSUPPORTED,
          "module does not load (/no/such/module.so");
}

/* The first two need a process that has not loaded the module yet. */
MAIN(ENTRY(a_missing_module_is_explained),
     SPDK_ENTRIES(no_thread_is_pinned_or_spins_and_no_signal_is_taken),
     DISK_ENTRIES(bytes_come_back_with_or_without_a_region),
     DISK_ENTRIES(a_read_past_the_end_is_damage), DISK_ENTRIES(many_threads_submit_at_once),
     DISK_ENTRIES(a_disk_and_a_region_serve_again_after_a_reopening),
     DISK_ENTRIES(a_disk_has_one_name_and_one_holder),
     DISK_ENTRIES(a_trim_drops_its_bytes_and_no_others),
     ENTRY(each_driver_reads_what_the_other_wrote),
     SPDK_ENTRIES(a_region_is_used_in_place_and_other_memory_is_copied),
     SPDK_ENTRIES(a_region_that_is_refused_is_copied_with_one_warning),
     SPDK_ENTRIES(a_forked_child_is_refused_and_leaves_its_parent_alone),
     ENTRY(as_many_disks_as_spdk_allows_open_and_close_in_any_order),
     ENTRY(an_address_that_names_no_drive_is_explained))
