/*
 * The seam to RDMA. It is a loadable module, so that a machine without rdma-core runs all the rest.
 * Every operation may be called from any thread, but a queue pair serves one at a time.
 */
#pragma once

#include "net/wire.h"

enum { SF_NIC_MODULE_VERSION = 1, SF_NIC_NAME_BYTES = 64 };

/* One owner's protection domain on one NIC. It lasts as long as the process. */
struct sf_nic_domain {
    char nic[SF_NIC_NAME_BYTES];
    const void *owner; /* NULL for a client, whose memory is never open to the other side */
    uint64_t max_registration_bytes;
};

struct sf_nic_memory {
    void *handle;
    uint32_t local_key, remote_key;
};

struct sf_queue_pair {
    const struct sf_nic_domain *domain;
};

struct sf_nic_request {
    bool write;
    uint8_t *data;
    uint64_t remote_address;
    uint32_t size, local_key, remote_key;
};

struct sf_nic_path {
    union sf_address from, to;
    uint32_t traffic_class; /* or SF_NO_TRAFFIC_CLASS */
    double connect_seconds, silence_seconds;
};

struct sf_nic_ops {
    /* Names the NIC that has this local address, if one has. */
    sf_status (*identify)(const union sf_address *address, char nic[SF_NIC_NAME_BYTES]);

    /* Sets the port. A listener must outlast the queue pairs that came through it. */
    sf_status (*listen)(union sf_address *address, void **listener);
    /* SF_PENDING if none came in time. The queue pair is then accepted or closed. */
    sf_status (*next_request)(void *listener, double seconds, struct sf_token *token,
                              struct sf_queue_pair **pair);
    sf_status (*accept)(struct sf_queue_pair *pair, const void *owner);
    void (*stop_listening)(void *listener);

    sf_status (*connect)(const struct sf_nic_path *path, struct sf_token token,
                         struct sf_queue_pair **pair);
    /* One WRITE or READ, to its completion. After a failure it may go on until the pair is closed.
     */
    sf_status (*move)(struct sf_queue_pair *pair, const struct sf_nic_request *request);
    void (*close)(struct sf_queue_pair *pair);

    /* `dma_buf` starts at `data`, or is -1. */
    sf_status (*register_memory)(const struct sf_nic_domain *domain, uint8_t *data, size_t size,
                                 int dma_buf, struct sf_nic_memory *memory);
    void (*withdraw)(void *handle);
};

/* The module's one symbol. It says why it fails through `explain`; NULL if it cannot serve. */
typedef void (*sf_nic_explainer)(const char *format, ...) SF_PRINTF(1);
SF_API const struct sf_nic_ops *sf_nic_module(int version, sf_nic_explainer explain);
