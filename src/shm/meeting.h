/*
 * How a rank has its supervisor meet those of the other machines. Rank 0's supervisor is the hub,
 * which listens, and the others connect to it.
 */
#pragma once

#include "net/address.h"
#include "net/key.h"

#include <stdatomic.h>

struct sf_invitation {
    uint64_t roster; /* as in struct sf_neighbourhood */
    uint32_t rank;   /* the lowest on this machine, so 0 at the hub */
    uint8_t secret[SF_SECRET_BYTES];
    union sf_address hub;    /* the hub fills in the port */
    union sf_address server; /* this machine's address, at which to serve its memory */
};

/* Where the supervisors serve their memory. An address with no family stands for none. */
struct sf_ring_place {
    union sf_address own;            /* the supervisor writes it */
    union sf_address next, previous; /* the machine's first rank writes these */
    uint32_t next_rank;
};

/* The rank writes the invitation and counts `asked` up. The supervisor then answers. */
struct sf_meeting {
    _Atomic uint64_t roster; /* of the latest meeting; 0 once a machine of it is lost */
    _Atomic uint32_t asked, answered;
    struct sf_invitation invitation;
    struct sf_ring_place ring;
    char problem[256]; /* "" after a success */
};

struct sf_shm;

/* For a rank. It waits for the answer, and copies the hub's port. */
sf_status sf_shm_invite(struct sf_shm *shm, struct sf_invitation *invitation);

/* For the supervisor. False unless a rank is waiting for an answer. */
bool sf_shm_take_invitation(struct sf_shm *shm, struct sf_invitation *invitation);
void sf_shm_answer(struct sf_shm *shm, const struct sf_invitation *invitation, sf_status status);
