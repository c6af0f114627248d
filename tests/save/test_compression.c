/* When compress="auto" compresses, and how it counts idle cores. */
#include "base/cpu_load.h"
#include "save/compression.h"
#include "support/fixture.h"

#include <sched.h>

/* The seconds are for a GB. */
struct machine {
    double plain_seconds, compressed_seconds, packed_share, idle_cores;
    bool gpudirect;
};

static int compressed_of(struct sf_compression *compression, int snapshots, struct machine machine)
{
    int count = 0;
    while (snapshots-- > 0) {
        bool due = sf_compression_is_due(compression, machine.gpudirect);
        sf_compression_note(compression,
                            (struct sf_data_written){
                                .compressed = due,
                                .bytes = 1000000000,
                                .stored_bytes = (uint64_t)(1e9 * (due ? machine.packed_share : 1)),
                                .seconds = due ? machine.compressed_seconds : machine.plain_seconds,
                                .idle_cores = machine.idle_cores});
        count += due;
    }
    return count;
}

static int compressed_of_100(struct machine machine)
{
    return compressed_of(&(struct sf_compression){.mode = SF_COMPRESS_AUTO}, 100, machine);
}

TEST(auto_compresses_only_while_that_is_faster)
{
    struct sf_compression compression = {.mode = SF_COMPRESS_AUTO};
    REQUIRE(compressed_of(&compression, 2, (struct machine){1, 0.8, 0.8, 8, false}) == 0);
    REQUIRE(compressed_of(&compression, 100, (struct machine){1, 0.8, 0.8, 8, false}) > 90);
    REQUIRE(compressed_of(&compression, 100, (struct machine){0.5, 0.9, 0.8, 8, false}) < 25);
    REQUIRE(compressed_of(&compression, 100, (struct machine){4, 3, 0.8, 8, false}) > 90);
    REQUIRE(compressed_of(&compression, 100, (struct machine){3, 3, 0.8, 8, false}) < 25);
    compression.mode = SF_COMPRESS_ON;
    REQUIRE(compressed_of(&compression, 20, (struct machine){1, 2, 0.8, 0, true}) == 20);
    compression.mode = SF_COMPRESS_OFF;
    REQUIRE(compressed_of(&compression, 20, (struct machine){2, 1, 0.8, 8, false}) == 0);
}

TEST(auto_does_not_even_try_where_it_would_cost_something)
{
    REQUIRE(compressed_of_100((struct machine){0.5, 0.42, 0.84, 14, false}) > 90);
    REQUIRE(compressed_of_100((struct machine){0.5, 0.42, 0.84, 14, true}) == 0);
    REQUIRE(compressed_of_100((struct machine){0.5, 0.42, 0.84, 5, false}) == 0);
    REQUIRE(compressed_of_100((struct machine){20, 17, 0.84, 0.5, false}) == 0);
    REQUIRE(compressed_of_100((struct machine){0.15, 0.13, 0.84, 100, false}) == 0);
}

TEST(auto_stops_when_the_cores_are_wanted_and_takes_no_luck_for_a_gain)
{
    struct sf_compression compression = {.mode = SF_COMPRESS_AUTO};
    REQUIRE(compressed_of(&compression, 5, (struct machine){1, 0.8, 0.8, 8, false}) == 3);
    REQUIRE(compressed_of(&compression, 50, (struct machine){1, 0.8, 0.8, 0, false}) == 1);
    REQUIRE(compressed_of_100((struct machine){1, 0.8, 1, 8, false}) < 10);
}

/* Of one second, in which the first allowed core and a forbidden one were idle for `ticks`. */
static double idle_cores(long ticks, const char *usage, const char *used,
                         struct sf_neighbours ranks)
{
    cpu_set_t allowed;
    size_t cpu = 0;
    REQUIRE(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    while (!CPU_ISSET(cpu, &allowed))
        cpu++;
    char text[256];
    snprintf(text, sizeof text, "cpu  9 9 9 9999 9\ncpu%zu 7 7 7 %ld %ld 7\ncpu1023 0 0 0 %ld 0\n",
             cpu, ticks / 2, ticks / 2, ticks);
    put_file("proc/stat", text);
    put_file(usage, used);
    struct sf_cpu_sample after = sf_cpu_sample_under(location), before = {.at = after.at - 1};
    return sf_idle_cores(&before, &after, ranks);
}

static bool near(double found, double expected)
{
    return found > expected - 0.001 && found < expected + 0.001;
}

TEST(idle_cores_are_shared_among_ranks_and_held_to_the_tightest_quota)
{
    long eight = 8 * sysconf(_SC_CLK_TCK);
    const char *usage = "sys/fs/cgroup/pod/cpu.stat", *used = "usage_usec 1000000\n";
    put_file("proc/self/cgroup", "0::/pod/job\n");
    put_file("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
    REQUIRE(near(idle_cores(eight, usage, used, SF_ALONE), 8));
    REQUIRE(near(idle_cores(eight, usage, used, (struct sf_neighbours){4, 1}), 2));
    put_file("sys/fs/cgroup/pod/job/cpu.max", "600000 100000\n");
    put_file("sys/fs/cgroup/pod/cpu.max", "400000 100000\n");
    REQUIRE(near(idle_cores(eight, usage, used, SF_ALONE), 3));
    REQUIRE(near(idle_cores(eight, usage, used, (struct sf_neighbours){2, 2}), 1.5));
    REQUIRE(near(idle_cores(eight, usage, "", SF_ALONE), 0));

    put_file("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n");
    put_file("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    put_file("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "250000\n");
    put_file("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "50000\n");
    REQUIRE(near(idle_cores(eight, "sys/fs/cgroup/cpu/job/cpuacct.usage", "500000000\n", SF_ALONE),
                 4.5));
}

MAIN(ENTRY(auto_compresses_only_while_that_is_faster),
     ENTRY(auto_does_not_even_try_where_it_would_cost_something),
     ENTRY(auto_stops_when_the_cores_are_wanted_and_takes_no_luck_for_a_gain),
     ENTRY(idle_cores_are_shared_among_ranks_and_held_to_the_tightest_quota))
