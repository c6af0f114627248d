#include "net/routes.h"
#include "net/sysfs.h"
#include "support/fixture.h"

TEST(a_runs_name_is_one_directory_of_its_own_and_comes_back_whole)
{
    static const char letters[] = "./%2FE5a \xc3\xa9";
    uint64_t seed = 1;
    size_t accepted = 0;
    for (size_t round = 0; round < rounds(20000); round++) {
        char run[300] = {0}, directory[SF_MAX_RUN_BYTES + 1], back[SF_MAX_RUN_BYTES + 1];
        for (size_t i = next_random(&seed) % (round % 8 ? 8 : sizeof run); i-- > 0;)
            run[i] = letters[next_random(&seed) % (round % 8 ? sizeof letters - 1 : 8)];
        if (sf_check_run(run, directory) != SF_OK)
            continue;
        accepted++;
        REQUIRE(directory[0] && directory[0] != '.' && !strchr(directory, '/'));
        REQUIRE(sf_run_of_directory(directory, back) && strcmp(back, run) == 0);
    }
    REQUIRE(accepted > 1000);
}

TEST(addresses_are_read_as_people_write_them)
{
    struct sf_host host;
    OK(sf_host_parse("[::1]:80/run", 8, &host));
    REQUIRE(strcmp(host.name, "::1") == 0 && host.port == 80);
    OK(sf_host_parse("store-1.example", 15, &host));
    assert_int_equal(host.port, 7411);
    static const char *const hosts[] = {"",    ":80",  "a:",   "a:65536", "a:8x",
                                        "::1", "[::1", "me@a", "a b"};
    for (size_t i = 0; i < SF_COUNT(hosts); i++)
        FAILS(sf_host_parse(hosts[i], strlen(hosts[i]), &host), SF_INVALID, "is no address");
}

/* Each is a list of the last two numbers of 10.0.X.Y/24. */
static const char *paired(struct sf_routes *routes, const char *ours, const char *theirs)
{
    struct sf_nic_address local[SF_MAX_NICS] = {0};
    union sf_address remote[SF_MAX_NICS];
    size_t counts[2] = {(strlen(ours) + 1) / 4, (strlen(theirs) + 1) / 4};
    for (size_t i = 0; i < counts[0] + counts[1]; i++) {
        bool is_ours = i < counts[0];
        char text[16];
        snprintf(text, sizeof text, "10.0.%.3s",
                 is_ours ? ours + 4 * i : theirs + 4 * (i - counts[0]));
        REQUIRE(sf_address_parse(text, 0, is_ours ? &local[i].address : &remote[i - counts[0]]));
        REQUIRE(sf_address_parse("255.255.255.0", 0, &local[i].mask));
    }
    sf_routes_pair(routes, local, counts[0], remote, counts[1]);
    static char text[256];
    for (size_t i = 0; i < routes->count; i++)
        snprintf(text + 8 * i, 9, "%.3s>%.3s ",
                 sf_address_host(&routes->all[i].from.address).text + 5,
                 sf_address_host(&routes->all[i].to).text + 5);
    text[8 * routes->count - 1] = '\0';
    return text;
}

TEST(every_nic_gets_a_route_on_its_own_rail_if_it_has_one)
{
    struct sf_routes routes;
    assert_string_equal(paired(&routes, "1.1 2.1 3.1", "2.9 1.9"), "1.1>1.9 2.1>2.9");
    assert_string_equal(paired(&routes, "1.1 1.2 1.3", "1.8 1.9"), "1.1>1.8 1.2>1.9 1.3>1.8");
    assert_string_equal(paired(&routes, "1.1", "2.8 3.9"), "1.1>2.8 1.1>3.9");
    assert_string_equal(paired(&routes, "1.1 1.2", "1.2"), "1.1>1.2");
    assert_string_equal(paired(&routes, "1.1", "1.1"), "1.1>1.1");
}

TEST(all_routes_get_a_stream_the_nearest_most_and_a_failed_one_only_a_rare_try)
{
    struct sf_routes routes = {.pause_seconds = 10};
    paired(&routes, "1.1 2.1 3.1", "1.9 2.9 3.9");
    struct sf_route *nearest = &routes.all[1];
    nearest->closeness = 5;
    REQUIRE(sf_routes_have_better(&routes, routes.all, 0, true));
    REQUIRE(sf_routes_take(&routes, 0, false) == nearest);
    for (int i = 0; i < 5; i++)
        sf_routes_take(&routes, 0, false);
    REQUIRE(routes.all[0].streams == 1 && nearest->streams == 4 && routes.all[2].streams == 1);

    nearest->streams = 0;
    sf_route_failed(&routes, nearest, 0);
    sf_route_failed(&routes, nearest, 10);
    REQUIRE(sf_routes_take(&routes, 29, false) != nearest &&
            !sf_routes_have_better(&routes, routes.all, 29, false));
    REQUIRE(!sf_routes_have_better(&routes, routes.all, 30, true));
    REQUIRE(sf_routes_have_better(&routes, routes.all, 30, false) &&
            sf_routes_take(&routes, 30, false) == nearest);
    REQUIRE(sf_routes_take(&routes, 30, false) != nearest);
}

static void add_counter(void *text, const struct sf_nic_port *port, const char *name,
                        uint64_t value)
{
    sprintf(strchr(text, '\0'), "%s/%s %s=%lu;", port->nic, port->number, name,
            (unsigned long)value);
}

static void add_port(void *text, const struct sf_nic_port *port)
{
    sf_each_congestion_counter(port, add_counter, text);
}

TEST(sysfs_gives_closeness_and_congestion_counters)
{
    char command[3 * PATH_MAX];
    snprintf(command, sizeof command,
             "mkdir -p %s/sys && cd %s/sys && mkdir -p bus/pci/devices && add() { mkdir -p "
             "devices/$1 $2 && echo $4 > devices/$1/numa_node && ln -s $PWD/devices/$1 $2/$3; } && "
             "add pci0/a/b/gpu bus/pci/devices 0000:1b:00.0 0 && add pci0/a/b/nic "
             "class/infiniband/switch device 0 && add pci0/c/nic class/infiniband/root device 0 && "
             "add pci1/d/nic class/infiniband/node device 0 && add pci2/e/nic class/infiniband/far "
             "device 1 && "
             "c=class/infiniband/far/ports/1/hw_counters && mkdir -p $c && echo 7 > $c/np_cnp_sent "
             "&& echo 9 > $c/lifespan",
             location, location);
    REQUIRE(system(command) == 0);
    static const char *const nics[] = {"switch", "root", "node", "far", "absent"};
    for (size_t i = 1; i < SF_COUNT(nics); i++)
        REQUIRE(sf_nic_closeness(location, nics[i - 1], "0000:1B:00.0") >
                sf_nic_closeness(location, nics[i], "0000:1B:00.0"));
    char text[256] = "";
    sf_each_nic_port(location, add_port, text);
    assert_string_equal(text, "far/1 np_cnp_sent=7;");
}

MAIN(ENTRY(a_runs_name_is_one_directory_of_its_own_and_comes_back_whole),
     ENTRY(addresses_are_read_as_people_write_them),
     ENTRY(every_nic_gets_a_route_on_its_own_rail_if_it_has_one),
     ENTRY(all_routes_get_a_stream_the_nearest_most_and_a_failed_one_only_a_rare_try),
     ENTRY(sysfs_gives_closeness_and_congestion_counters))
