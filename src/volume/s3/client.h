/* Sees requests through: it keeps the connections and the keys, and tries again after a failure. */
#pragma once

#include "base/system.h"
#include "volume/s3/request.h"

struct sf_s3_client {
    const struct sf_s3_module_ops *module;
    const struct sf_volume *volume; /* which a mirror may tell to stop retrying */
    struct sf_s3_location location;
    double patience_seconds, silence_seconds;
    atomic_uint_fast64_t requests, retries;

    struct sf_monitor monitor; /* guards the rest */
    struct sf_s3_account account;
    struct sf_s3_endpoint endpoint;
    int64_t skew_ms; /* the store's clock, less this machine's */
    bool accepted;   /* the store has taken the keys before */
    void **idle;     /* connections */
    size_t idle_count, idle_capacity;

    double warned_at; /* of requests that keep failing */

    bool renewing;
    double renewed_at;
    uint64_t edition;        /* of the keys */
    struct sf_error renewal; /* how the latest went */
};

/* The caller sets `volume`, `location` and the two times. Close it after a failure too. */
sf_status sf_s3_client_open(struct sf_s3_client *client);
void sf_s3_client_close(struct sf_s3_client *client);

/* `reply` is that of the last try. SF_UNREACHABLE means an outage, and a write may have been done.
 */
sf_status sf_s3_send(struct sf_s3_client *client, const struct sf_s3_request *request,
                     struct sf_s3_reply *reply);

/* The store's time, as well as it is known. */
int64_t sf_s3_time_ms(struct sf_s3_client *client);
