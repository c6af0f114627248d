/* A client's RDMA routes to one server, and which a stream should take. The caller locks. */
#pragma once

#include "net/nic.h"

struct sf_route {
    struct sf_nic_address from;
    union sf_address to;
    unsigned closeness; /* to the GPU */
    unsigned streams;
    unsigned failures; /* since it last worked */
    double retry_at;
};

struct sf_routes {
    struct sf_route all[SF_MAX_NICS];
    size_t count;
    double pause_seconds; /* after a first failure; it doubles with each */
};

/* Uses each address on both sides, within a subnet where there is one in common. */
void sf_routes_pair(struct sf_routes *routes, const struct sf_nic_address *local,
                    size_t local_count, const union sf_address *remote, size_t remote_count);

/* Keeps what is known of failures. A restarted server has new ports, and so a clean record. */
void sf_routes_inherit(struct sf_routes *routes, const struct sf_routes *before);

/*
 * Adds a stream to a route: first one to each, nearest first, then most to the nearest. NULL if all
 * have failed lately, unless `insist`.
 */
struct sf_route *sf_routes_take(struct sf_routes *routes, double now, bool insist);

/* Whether a stream on `current`, or on TCP for NULL, should move. If `cautious`, on no mere hope.
 */
bool sf_routes_have_better(const struct sf_routes *routes, const struct sf_route *current,
                           double now, bool cautious);

void sf_route_failed(const struct sf_routes *routes, struct sf_route *route, double now);
