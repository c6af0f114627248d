/* A server of the runs on one or more drives. */
#pragma once

#include "net/key.h"
#include "net/wire.h"
#include "volume/mirror/mirror.h"

struct sf_server_options {
    const char *listen;
    const char *drives[SF_MAX_MEMBERS];
    size_t drive_count;
    struct sf_volume_options mirror;
    const char *host;              /* or NULL: this machine */
    const char *keys, *metrics;    /* or NULL */
    const char *rdma[SF_MAX_NICS]; /* none: those that `listen` covers */
    size_t rdma_count;
    uint64_t pool_bytes, timeout_seconds, traffic_class;
    uint64_t max_open; /* connections and files; each connection takes memory and a thread */
    uint64_t scrub_bytes_per_second, scrub_seconds; /* the second is from one pass to the next */
    bool plain_data;

    /*
     * A supervisor gives these in place of drives and keys. Its server shares the volume, takes
     * RDMA on every port, has no scrub, and logs nothing of its clients.
     */
    struct sf_volume *memory;
    const struct sf_key *key;
};

#define SF_SERVER_OPTIONS_DEFAULT                                                                  \
    {                                                                                              \
        .listen = "127.0.0.1", .pool_bytes = SF_GIB, .timeout_seconds = 30,                        \
        .traffic_class = SF_NO_TRAFFIC_CLASS, .scrub_bytes_per_second = 256 * SF_MIB,              \
        .scrub_seconds = 604800, .max_open = 32768                                                 \
    }

/* What a started server turned out to be. */
struct sf_server_facts {
    union sf_address address, metrics; /* the second has no family if there are no metrics */
    const char *drive;
    union sf_address rdma[SF_MAX_NICS];
    size_t rdma_count;
    uint64_t registered_bytes; /* the most, with each NIC */
    char why_no_rdma[256];
};

struct sf_server;

sf_status sf_server_start(const struct sf_server_options *options, struct sf_server **server);
const struct sf_server_facts *sf_server_facts(const struct sf_server *server);

/* Stops taking new clients and snapshots. Returns whether those under way are done. */
bool sf_server_drain(struct sf_server *server);

/* Ends every connection. What is unsealed stays, for its client to finish with the next server. */
void sf_server_stop(struct sf_server *server);
