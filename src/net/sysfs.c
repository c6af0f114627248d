/* Reads the NICs' ports, counters and PCIe positions from sysfs. */
#include "net/sysfs.h"

#include <ctype.h>
#include <glob.h>
#include <limits.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdarg.h>
#include <sys/ioctl.h>

enum { MAX_INTERFACE_COUNTERS = 1 << 16 };

struct sf_short_text sf_sysfs_read(const char *format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);
    struct sf_short_text out = {""};
    FILE *file = fopen(path, "re");
    if (file && !fgets(out.text, sizeof out.text, file))
        out.text[0] = '\0';
    if (file)
        fclose(file);
    out.text[strcspn(out.text, "\n")] = '\0';
    return out;
}

static glob_t find(const char *directory, const char *pattern)
{
    char path[PATH_MAX];
    glob_t found = {0};
    snprintf(path, sizeof path, "%s/%s", directory, pattern);
    glob(path, 0, NULL, &found);
    return found;
}

void sf_each_nic_port(const char *root,
                      void (*visit)(void *context, const struct sf_nic_port *port), void *context)
{
    glob_t found = find(root, "sys/class/infiniband/*/ports/*");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *path = found.gl_pathv[i];
        const char *name = path + strlen(root) + strlen("/sys/class/infiniband/");
        struct sf_short_text nic;
        snprintf(nic.text, sizeof nic.text, "%.*s", (int)strcspn(name, "/"), name);
        visit(context, &(struct sf_nic_port){nic.text, strrchr(path, '/') + 1, path});
    }
    globfree(&found);
}

struct sf_short_text sf_nic_port_interface(const struct sf_nic_port *port)
{
    return sf_sysfs_read("%s/gid_attrs/ndevs/0", port->path);
}

/* Each maker has its own names for these. */
static bool is_about_congestion(const char *name)
{
    static const char *const marks[] = {"ecn",        "cnp",     "pfc",         "pause", "xoff",
                                        "out_of_seq", "seq_err", "ack_timeout", "retry", "retrans"};
    for (size_t i = 0; i < SF_COUNT(marks); i++)
        if (strcasestr(name, marks[i]))
            return true;
    return false;
}

static bool ask_driver(int fd, const char *interface, void *command)
{
    struct ifreq request = {.ifr_data = command};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%.15s", interface);
    return ioctl(fd, SIOCETHTOOL, &request) == 0;
}

static void each_interface_counter(const struct sf_nic_port *port, int fd, sf_counter_visitor visit,
                                   void *context)
{
    struct sf_short_text interface = sf_nic_port_interface(port);
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    if (!ask_driver(fd, interface.text, &driver) || driver.n_stats > MAX_INTERFACE_COUNTERS / 2)
        return;
    /* The kernel writes as many as there are by then, whatever it said before. */
    struct ethtool_gstrings *names = sf_allocate(MAX_INTERFACE_COUNTERS, ETH_GSTRING_LEN);
    struct ethtool_stats *values = sf_allocate(MAX_INTERFACE_COUNTERS, sizeof *values->data);
    if (names && values) {
        *names = (struct ethtool_gstrings){.cmd = ETHTOOL_GSTRINGS, .string_set = ETH_SS_STATS};
        values->cmd = ETHTOOL_GSTATS;
        bool read = ask_driver(fd, interface.text, names) && ask_driver(fd, interface.text, values);
        for (size_t i = 0; read && names->len == values->n_stats && i < names->len; i++) {
            char name[ETH_GSTRING_LEN + 1] = {0};
            memcpy(name, names->data + i * ETH_GSTRING_LEN, ETH_GSTRING_LEN);
            if (is_about_congestion(name))
                visit(context, port, name, values->data[i]);
        }
    }
    free(names);
    free(values);
}

void sf_each_congestion_counter(const struct sf_nic_port *port, sf_counter_visitor visit,
                                void *context)
{
    glob_t found = find(port->path, "hw_counters/*");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *name = strrchr(found.gl_pathv[i], '/') + 1;
        uint64_t value;
        if (is_about_congestion(name) &&
            sf_parse_number(sf_sysfs_read("%s", found.gl_pathv[i]).text, 0, UINT64_MAX, &value))
            visit(context, port, name, value);
    }
    globfree(&found);
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return;
    each_interface_counter(port, fd, visit, context);
    close(fd);
}

unsigned sf_nic_closeness(const char *root, const char *nic, const char *pci_address)
{
    char path[PATH_MAX], ours[PATH_MAX], theirs[PATH_MAX];
    snprintf(path, sizeof path, "%s/sys/class/infiniband/%s/device", root, nic);
    if (!*pci_address || !realpath(path, ours))
        return 0;
    snprintf(path, sizeof path, "%s/sys/bus/pci/devices/%s", root, pci_address);
    for (char *at = strrchr(path, '/'); *at; at++)
        *at = (char)tolower(*at);
    if (!realpath(path, theirs))
        return 0;
    unsigned shared = 0;
    for (size_t i = 0; ours[i] && ours[i] == theirs[i]; i++)
        shared += ours[i] == '/';
    return 2 * shared + (strcmp(sf_sysfs_read("%s/numa_node", ours).text,
                                sf_sysfs_read("%s/numa_node", theirs).text) == 0);
}
