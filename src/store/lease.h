/*
 * The lease that keeps a newcomer off the run of a living job.
 *
 * The job that holds a run leaves a holder's file there, and renews the time of its attempt's
 * marker as a heartbeat. The lease only decides who goes first: attempt numbers do the fencing.
 */
#pragma once

#include "base/descriptor.h"
#include "base/system.h"
#include "store/catalog.h"

/* Zeroed, it is not held, and has watched nobody. */
struct sf_lease {
    struct sf_volume *volume; /* NULL unless it is held */
    struct sf_name holder;
    struct sf_descriptor presence; /* a socket, which the kernel closes when this process dies */
    pthread_t thread;
    struct sf_monitor monitor;
    bool stopping;

    /* What has been seen of another job's heartbeat. */
    uint32_t watched_attempt;
    int64_t beat_ms;
    double silent_since;
    bool waiting, told;
};

/* The holder's file of the run's latest attempt, or NULL if that job has closed. */
const struct sf_name *sf_lease_holder(const struct sf_catalog *catalog);

/* Notes the holder's heartbeat, so that the time until sf_lease_await() counts as waiting. */
void sf_lease_watch(struct sf_lease *lease, const struct sf_catalog *catalog);

/*
 * SF_OK if no other living job holds the run, and SF_SUPERSEDED if one does. SF_PENDING, after a
 * short pause, means to list the run again and repeat the call.
 */
sf_status sf_lease_await(struct sf_lease *lease, const struct sf_catalog *catalog);

/* Repeats sf_lease_await() until it knows, listing the run anew each time. */
sf_status sf_lease_check_free(struct sf_lease *lease, struct sf_catalog *catalog);

/* Starts the heartbeat of an attempt whose marker is sealed, and ends that of any before. */
sf_status sf_lease_take(struct sf_lease *lease, struct sf_volume *volume, struct sf_id attempt);

/* Does nothing unless it is held. It leaves this thread's message as it was. */
void sf_lease_release(struct sf_lease *lease);
