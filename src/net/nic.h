/* This machine's RDMA: the module, the addresses that it can use, and memory registered with it. */
#pragma once

#include "device/region.h"
#include "net/nic_module.h"

/* Loads the module on first use. SF_UNSUPPORTED says why there is no RDMA here. */
sf_status sf_nic_load(const struct sf_nic_ops **ops);

struct sf_nic_address {
    union sf_address address, mask;
    char nic[SF_NIC_NAME_BYTES];
};

/* Fills 1 to SF_MAX_NICS, within STILLFRAME_RDMA_DEVICES if that is set. */
sf_status sf_nic_addresses(struct sf_nic_address *addresses, size_t *count);

struct sf_nic_window {
    struct sf_nic_memory memory;
    size_t size;     /* that these keys cover, from the address asked about */
    const char *way; /* "host memory", "dma-buf" or "nvidia-peermem" */
};

/* Registers the part of the region around `at`, unless that is done. SF_UNSUPPORTED if refused. */
sf_status sf_nic_window(const struct sf_nic_domain *domain, struct sf_region *region,
                        const uint8_t *at, struct sf_nic_window *window);
