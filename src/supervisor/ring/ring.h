/*
 * Keeps each machine's images on the next machine of a ring too. The supervisors go in rounds, so
 * that all copy the same snapshot:
 *
 *   the hub:  wants its newest image
 *   each:     pins that, or wants a later one if it has missed it; copies it; tells so
 *   the hub:  declares it protected once all have, and only then is the one before unpinned
 *
 * Snapshots that come during a round are not copied, so nothing ever waits for the link.
 */
#pragma once

#include "server/server.h"
#include "supervisor/ring/sender.h"
#include "supervisor/supervisor.h"

struct sf_round_of_copies {
    uint64_t wanted; /* as the fact has it */
    uint32_t nonce;
    unsigned misses;
    bool copied, concluded;
    double failing_since, retry_at;
};

/* It starts as zeros. */
struct sf_ring {
    struct sf_served *served; /* NULL until the first meeting */
    struct sf_server *server;
    struct sf_sender sender;
    struct sf_round_of_copies round;
    uint64_t pins_seen;

    /* These are the hub's. */
    size_t turn;
    unsigned lagging_rounds;
    double concluded_at;

    struct sf_error trouble; /* why this machine's images are not copied */
    bool told_protected, told_unprotected;
};

/* Takes a new meeting's secret. Unless this machine `serves` its memory, it only reads the others'.
 */
void sf_ring_join(struct sf_ring *ring, struct sf_shm *shm, const struct sf_invitation *invitation,
                  bool serves);

/* Moves the round on, and never waits. Returns whether it has filled in an event. */
bool sf_ring_look(struct sf_ring *ring, struct sf_shm *shm, struct sf_machines *machines,
                  struct sf_run_event *event);

/* Whether the machine before answers, and has that file of a snapshot. */
bool sf_ring_previous_has(const struct sf_shm *shm, const struct sf_name *name);

void sf_ring_close(struct sf_ring *ring);
