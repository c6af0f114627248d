/* The doctor's checks of RDMA. */
#include "cli/checks.h"
#include "net/nic.h"
#include "net/sysfs.h"

#include <sys/resource.h>

/* RoCE's largest packets of 4096 bytes, with their headers. */
enum { FULL_MTU = 4200, MAX_GIDS = 256, FIX_BYTES = 256 };

static void check_gids(struct findings *findings, const struct sf_nic_port *port,
                       const char *interface)
{
    for (int i = 0; i < MAX_GIDS; i++) {
        struct sf_short_text gid = sf_sysfs_read("%s/gids/%d", port->path, i);
        if (strcmp(sf_sysfs_read("%s/gid_attrs/types/%d", port->path, i).text, "RoCE v2") == 0 &&
            strncmp(gid.text, "fe80", 4) != 0) {
            find(findings, "gid", VERDICT_OK, NULL, "%s: GID %d is RoCE v2, %s", port->nic, i,
                 gid.text);
            return;
        }
    }
    char fix[FIX_BYTES];
    snprintf(fix, sizeof fix, "ip address add ADDRESS/PREFIX dev %s", interface);
    find(findings, "gid", VERDICT_WARN, fix, "%s has no RoCE v2 GID that is not link-local",
         port->nic);
}

struct tally {
    size_t counters;
    char risen[1024];
    bool losses;
};

static void add_counter(void *context, const struct sf_nic_port *port, const char *name,
                        uint64_t value)
{
    (void)port;
    struct tally *tally = context;
    size_t length = strlen(tally->risen);
    tally->counters++;
    if (value > 0)
        snprintf(tally->risen + length, sizeof tally->risen - length, ", %s %" PRIu64, name, value);
    tally->losses |=
        value > 0 && (strstr(name, "seq") || strstr(name, "timeout") || strstr(name, "retr"));
}

static void check_port(void *findings, const struct sf_nic_port *port)
{
    char fix[FIX_BYTES];
    struct sf_short_text interface = sf_nic_port_interface(port);
    struct sf_short_text state = sf_sysfs_read("%s/state", port->path);
    bool roce = strcmp(sf_sysfs_read("%s/link_layer", port->path).text, "Ethernet") == 0;
    snprintf(fix, sizeof fix, roce ? "ip link set %s up" : "ibstat; systemctl start opensm%.0s",
             interface.text);
    find(findings, "port", strstr(state.text, "ACTIVE") ? VERDICT_OK : VERDICT_WARN, fix,
         "%s port %s: %s, %s, %s", port->nic, port->number, roce ? "RoCE" : "InfiniBand",
         state.text + strspn(state.text, "0123456789: "),
         sf_sysfs_read("%s/rate", port->path).text);
    if (!roce)
        return;
    check_gids(findings, port, interface.text);
    uint64_t mtu = 0;
    sf_parse_number(sf_sysfs_read("/sys/class/net/%s/mtu", interface.text).text, 0, UINT32_MAX,
                    &mtu);
    snprintf(fix, sizeof fix, "ip link set %s mtu 9000, and the same on the switches",
             interface.text);
    find(findings, "mtu", mtu >= FULL_MTU ? VERDICT_OK : VERDICT_WARN, fix,
         "%s: %s has MTU %" PRIu64 "%s", port->nic, interface.text, mtu,
         mtu >= FULL_MTU ? "" : ", too small for RoCE's packets of 4096");

    struct tally tally = {0};
    sf_each_congestion_counter(port, add_counter, &tally);
    snprintf(fix, sizeof fix,
             "dcb pfc set dev %s prio-pfc all:off 3:on, with PFC and ECN on the switches",
             interface.text);
    find(findings, "congestion",
         tally.counters == 0 ? VERDICT_ABSENT
         : tally.losses      ? VERDICT_WARN
                             : VERDICT_OK,
         tally.losses ? fix : NULL, "%s: %s%zu counters%s", port->nic,
         tally.losses ? "packets have been lost; " : "", tally.counters,
         *tally.risen ? tally.risen : ", none above 0");
}

void check_rdma(struct findings *findings)
{
    struct sf_nic_address addresses[SF_MAX_NICS];
    size_t count;
    bool usable = sf_nic_addresses(addresses, &count) == SF_OK;
    for (size_t i = 0; i < count; i++)
        find(findings, "rdma", VERDICT_OK, NULL, "%s has the address %s", addresses[i].nic,
             sf_address_host(&addresses[i].address).text);
    if (!usable)
        find(findings, "rdma", VERDICT_ABSENT,
             "apt-get install rdma-core; modprobe rdma_ucm; in a container, add --device "
             "/dev/infiniband",
             "%s; servers are reached by TCP", sf_error_message());
    sf_each_nic_port("", check_port, findings);

    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY)
        find(findings, "memlock", VERDICT_OK, NULL, "`ulimit -l` is unlimited");
    else
        find(findings, "memlock", usable ? VERDICT_WARN : VERDICT_OK,
             "ulimit -l unlimited; under Docker, --ulimit memlock=-1; under systemd, "
             "LimitMEMLOCK=infinity",
             "`ulimit -l` is %lu KiB, which %s", (unsigned long)(limit.rlim_cur / SF_KIB),
             usable ? "limits the memory that RDMA can use" : "matters only for RDMA");
}
