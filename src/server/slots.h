/*
 * The server's memory for payload. No bytes move without a slot, so the pool bounds memory and sets
 * the clients' pace. A free slot goes to the waiting tenant that holds the fewest.
 */
#pragma once

#include "device/region.h"
#include "server/tenants.h"

struct sf_server_slot {
    struct sf_region region; /* made on first use */
    /* For encrypted RDMA. Whoever can forge packets can reach all that a NIC is given. */
    struct sf_region ciphertext;
    const struct sf_credential
        *credential; /* whose bytes it has, and whose queue pairs can reach it */
    bool taken;
};

struct sf_slots {
    pthread_mutex_t lock;
    struct sf_server_slot *all;
    size_t count, share, taken, waiting;
    struct sf_slot_waiter *first;
};

sf_status sf_slots_open(struct sf_slots *slots, size_t count, size_t share);
void sf_slots_close(struct sf_slots *slots);

/* A tenant's `small` transfers, which are its commits, go ahead of its others. Fails once
 * `abandoned`. */
sf_status sf_slots_take(struct sf_slots *slots, const struct sf_credential *credential, bool small,
                        const atomic_bool *abandoned, struct sf_server_slot **slot);

/* Whether any of this tenant's transfers is waiting. */
bool sf_slots_are_crowded(struct sf_slots *slots, const struct sf_tenant *tenant);

/* No queue pair that was told of the slot may still be at work. */
void sf_slots_give(struct sf_slots *slots, struct sf_server_slot *slot);
