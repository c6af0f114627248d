/* Who shares a rank's memory, and what the kernel says of it. tests/python has real cgroups. */
#include "ranks/neighbours.h"
#include "support/fixture.h"

enum { MAX_RANKS = 8 };

/* A letter for each rank. Each machine has one supervisor. */
static struct sf_neighbourhood neighbourhood_of(const char *machines, const char *cgroups,
                                                uint32_t own)
{
    struct sf_rank_place all[MAX_RANKS];
    uint32_t ranks = (uint32_t)strlen(machines);
    for (uint32_t i = 0; i < ranks; i++)
        all[i] =
            (struct sf_rank_place){(uint8_t)machines[i], (uint8_t)cgroups[i], (uint8_t)machines[i]};
    return sf_neighbourhood_of(all, ranks, own);
}

TEST(ranks_are_counted_in_any_order_and_share_images_only_within_a_machine)
{
    static const struct {
        const char *machines, *cgroups;
        uint32_t own, on_machine, in_cgroup, node_ranks;
    } cases[] = {{"aaaa", "xxxx", 1, 4, 4, 4},     {"aabb", "xxxx", 2, 2, 2, 2},
                 {"ababab", "xxxxxx", 3, 3, 3, 1}, {"aaaabb", "xxxxxx", 0, 4, 4, 2},
                 {"aaab", "xxxx", 3, 1, 1, 1},     {"aabbaabb", "xyxxxzxx", 0, 4, 2, 2}};
    for (size_t i = 0; i < SF_COUNT(cases); i++) {
        struct sf_neighbourhood found =
            neighbourhood_of(cases[i].machines, cases[i].cgroups, cases[i].own);
        assert_int_equal(found.neighbours.on_machine, cases[i].on_machine);
        assert_int_equal(found.neighbours.in_cgroup, cases[i].in_cgroup);
        assert_int_equal(found.node_ranks, cases[i].node_ranks);
    }
}

TEST(the_machine_and_the_cgroup_are_each_divided_among_their_own_ranks)
{
    put_file("proc/meminfo", "MemAvailable: 8000 kB\n");
    put_file("proc/self/cgroup", "0::/pod\n");
    put_file("sys/fs/cgroup/pod/memory.max", "3000000\n");
    assert_int_equal(sf_memory_share_under(location, (struct sf_neighbours){2, 1}), 3000000);
    assert_int_equal(sf_memory_share_under(location, (struct sf_neighbours){2, 2}), 1500000);
    assert_int_equal(sf_memory_share_under(location, (struct sf_neighbours){8, 1}), 1024000);
}

TEST(oom_kills_are_those_of_the_nearest_cgroup_of_either_version)
{
    put_file("proc/vmstat", "oom_kill 90\n");
    assert_int_equal(sf_oom_kills_under(location), 90);
    put_file("proc/self/cgroup", "0::/job/task\n");
    put_file("sys/fs/cgroup/memory.events", "oom_kill 50\n");
    put_file("sys/fs/cgroup/job/memory.events", "oom 7\noom_kill 2\noom_group_kill 0\n");
    assert_int_equal(sf_oom_kills_under(location), 2);
    put_file("proc/self/cgroup", "4:memory:/docker/unseen\n");
    put_file("sys/fs/cgroup/memory/memory.oom_control",
             "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n");
    assert_int_equal(sf_oom_kills_under(location), 3);
}

MAIN(ENTRY(ranks_are_counted_in_any_order_and_share_images_only_within_a_machine),
     ENTRY(the_machine_and_the_cgroup_are_each_divided_among_their_own_ranks),
     ENTRY(oom_kills_are_those_of_the_nearest_cgroup_of_either_version))
