#include "base/digest.h"
#include "base/memory.h"
#include "support/fixture.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

TEST(host_digests_equal_libxxhashs)
{
    enum { LONGEST = 3000 };
    static uint8_t data[SF_MIB + 64];
    fill_random(data, sizeof data, 1);
    for (size_t length = 0; length <= LONGEST; length++) {
        for (size_t skip = 0; skip < 33; skip++) {
            size_t size = length == LONGEST ? SF_MIB : length;
            XXH128_hash_t expected = XXH3_128bits(data + skip, size);
            REQUIRE(sf_digest_equal(sf_digest_of(data + skip, size),
                                    (struct sf_digest){expected.low64, expected.high64}));
        }
    }
}

TEST(free_memory_obeys_the_tightest_cgroup_and_counts_cache_as_free)
{
    put_file("proc/meminfo", "MemFree: 1 kB\nMemAvailable:     1000 kB\n");
    assert_int_equal(sf_memory_available_under(location), 1024000);

    put_file("proc/self/cgroup", "4:memory:/docker/unseen\n0::/job/task\n");
    put_file("sys/fs/cgroup/job/task/memory.max", "max\n");
    put_file("sys/fs/cgroup/job/memory.max", "900000\n");
    put_file("sys/fs/cgroup/job/memory.current", "800000\n");
    put_file("sys/fs/cgroup/job/memory.stat", "anon 5\ninactive_file 200000\nactive_file 100000\n");
    assert_int_equal(sf_memory_available_under(location), 400000);

    put_file("sys/fs/cgroup/memory/memory.limit_in_bytes", "300000\n");
    put_file("sys/fs/cgroup/memory/memory.usage_in_bytes", "350000\n");
    assert_int_equal(sf_memory_available_under(location), 0);
}

TEST(a_forked_child_does_not_inherit_staging_memory)
{
    uint8_t *memory;
    unsigned char resident = 0;
    OK(sf_memory_map(SF_HUGE_PAGE_BYTES, &memory));
    REQUIRE(mincore(memory + SF_MIB, 1, &resident) == 0 && resident);
    if (fork() == 0)
        _exit(mincore(memory, 1, &resident) == 0);
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    sf_memory_unmap(memory, SF_HUGE_PAGE_BYTES);
}

TEST(sizes_read_as_people_write_them)
{
    assert_string_equal(sf_format_bytes(999).text, "999 B");
    assert_string_equal(sf_format_bytes(999999).text, "1.0 MB");
    assert_string_equal(sf_format_bytes(9290000000).text, "9.3 GB");
    assert_string_equal(sf_format_bytes(UINT64_MAX).text, "18.4 EB");
}

TEST(a_long_message_is_cut_and_keeps_its_context)
{
    sf_error_set("%9000s", "cause");
    sf_error_append("%s", "remedy");
    sf_error_prefix("context");
    assert_int_equal(strlen(sf_error_message()), SF_MESSAGE_BYTES - 1);
    assert_memory_equal(sf_error_message(), "context: ", 9);
}

MAIN(ENTRY(host_digests_equal_libxxhashs),
     ENTRY(free_memory_obeys_the_tightest_cgroup_and_counts_cache_as_free),
     ENTRY(a_forked_child_does_not_inherit_staging_memory), ENTRY(sizes_read_as_people_write_them),
     ENTRY(a_long_message_is_cut_and_keeps_its_context))
