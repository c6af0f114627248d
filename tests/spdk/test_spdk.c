/* Raw volumes on SPDK, and what only a controller can show. test_nvme.py supplies one. */
#include "base/system.h"
#include "block/drives.h"
#include "support/contract.h"
#include "volume/raw/raw.h"

#include <sys/resource.h>

static void check_contract_on(const char *address)
{
    char device[2 * PATH_MAX], run[3 * PATH_MAX];
    snprintf(device, sizeof device, SF_SPDK_SCHEME "%s", address);
    snprintf(run, sizeof run, "%s/run", device);
    OK(sf_raw_format(device, SF_RAW_EXTENT_BYTES, false, &(struct sf_raw_header){0}));
    REQUIRE(strstr(check_volume_contract(run).io, "in place"));
    assert_int_equal(take_warnings("cannot reach"), 0);
}

TEST(the_volume_contract_holds_on_spdk_aio)
{
    need_spdk();
    check_contract_on(blank_image(0, SF_GIB));
}

TEST(the_volume_contract_holds_on_spdk_nvme)
{
    check_contract_on(need_nvme());
}

/* From the NVMe base specification. */
enum { FLUSH_OPCODE = 0, FIRST_IO_QUEUE = 1, SUCCESS_IN_FIRST_PHASE = 1 };

struct submission {
    uint8_t opcode, flags;
    uint16_t command;
    uint32_t namespace, rest[14];
};

struct completion {
    uint32_t result[2];
    uint16_t queue_head, queue, command, status;
};

enum { FLUSHES = 11 };

static bool is_queue_of_flushes(const void *page)
{
    const struct submission *entries = page;
    size_t count = 0;
    while (count <= FLUSHES && entries[count].opcode == FLUSH_OPCODE &&
           entries[count].namespace == 1)
        count++;
    return count == FLUSHES;
}

static bool is_queue_of_successes(const void *page)
{
    const struct completion *entries = page;
    size_t count = 0;
    while (count <= FLUSHES && entries[count].queue == FIRST_IO_QUEUE &&
           entries[count].queue_head == count + 1 &&
           entries[count].status == SUCCESS_IN_FIRST_PHASE)
        count++;
    return count == FLUSHES;
}

static size_t count_pages(bool (*matches)(const void *page))
{
    size_t size, count = 0;
    const uint8_t *heap = find_spdk_heap(&size);
    for (size_t at = 0; at < size; at += SF_IO_ALIGN)
        count += matches(heap + at);
    return count;
}

/* The queues are in this process's memory, and only the controller writes completions. */
TEST(each_flush_reaches_the_controller)
{
    struct sf_disk *disk;
    OK(sf_disk_open_spdk(need_nvme(), &disk));
    REQUIRE(count_pages(is_queue_of_flushes) == 0 && count_pages(is_queue_of_successes) == 0);
    for (size_t i = 0; i < FLUSHES; i++)
        OK(disk->ops->flush(disk));
    REQUIRE(count_pages(is_queue_of_flushes) == 1 && count_pages(is_queue_of_successes) == 1);
    disk->ops->close(disk);
}

/* SPDK reports success for such a region. test_nvme.py takes away the right to exceed the limit. */
TEST(memory_that_the_iommu_refuses_is_copied_and_not_lost)
{
    struct sf_disk *disk;
    struct sf_region region;
    struct rlimit usual;
    OK(sf_disk_open_spdk(need_nvme(), &disk));
    OK(sf_region_open_host(&region, 4 * SF_MIB, NULL));
    uint8_t *expected = sf_allocate_for_io(region.size);
    REQUIRE(expected);
    fill_random(expected, region.size, sf_random());
    memcpy(region.data, expected, region.size);

    size_t heap_bytes;
    find_spdk_heap(&heap_bytes);
    getrlimit(RLIMIT_MEMLOCK, &usual);
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){heap_bytes + SF_MIB, usual.rlim_max});
    struct sf_io io = {.write = true,
                       .data = region.data,
                       .size = region.size,
                       .offset = disk->size_bytes - region.size,
                       .region = &region};
    OK(sf_io_run(submit_to_disk, disk, io));
    memset(region.data, 0, region.size);
    io.write = false;
    OK(sf_io_run(submit_to_disk, disk, io));
    setrlimit(RLIMIT_MEMLOCK, &usual);

    REQUIRE(memcmp(region.data, expected, region.size) == 0);
    assert_int_equal(take_warnings("ulimit -l"), 1);
    free(expected);
    sf_region_close(&region);
    disk->ops->close(disk);
}

MAIN(ENTRY(the_volume_contract_holds_on_spdk_aio), ENTRY(each_flush_reaches_the_controller),
     ENTRY(the_volume_contract_holds_on_spdk_nvme),
     ENTRY(memory_that_the_iommu_refuses_is_copied_and_not_lost))
