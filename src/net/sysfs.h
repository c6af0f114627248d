/* What the kernel shows of RDMA NICs. `root` is "" outside tests. */
#pragma once

#include "base/util.h"

/* The first line of a file, or "". */
struct sf_short_text sf_sysfs_read(const char *format, ...) SF_PRINTF(1);

struct sf_nic_port {
    const char *nic, *number, *path;
};

void sf_each_nic_port(const char *root,
                      void (*visit)(void *context, const struct sf_nic_port *port), void *context);

/* The port's ECN, CNP and retransmission counters, and its interface's PFC pause counters. */
typedef void (*sf_counter_visitor)(void *context, const struct sf_nic_port *port, const char *name,
                                   uint64_t value);
void sf_each_congestion_counter(const struct sf_nic_port *port, sf_counter_visitor visit,
                                void *context);

/* The Ethernet interface under a RoCE port, or "". */
struct sf_short_text sf_nic_port_interface(const struct sf_nic_port *port);

/* Higher for more PCIe bridges in common, and then for the same NUMA node. */
unsigned sf_nic_closeness(const char *root, const char *nic, const char *pci_address);
