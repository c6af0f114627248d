/* Clients that all write one segment each, at once, and then all read it back. */
#pragma once

#include "volume/mirror/mirror.h"
#include "volume/remote/remote.h"

struct load {
    const char *location;
    enum sf_transport transport;
    size_t clients;
    uint64_t copies;       /* or 0 */
    uint64_t bytes_each;   /* a multiple of SF_IO_ALIGN */
    struct sf_device *gpu; /* whose memory the NIC must use; or NULL */

    /* The results. */
    double save_seconds, restore_seconds;
    struct sf_stats route;
};

static inline bool is_one_server(const char *location)
{
    return sf_is_remote(location) && !sf_is_mirror(location);
}

/* SF_UNSUPPORTED if there is no such route. */
sf_status run_load(struct load *load);
