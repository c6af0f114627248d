/* The job's other machines, as one supervisor follows them from try to try. It starts as zeros. */
#pragma once

#include "shm/shm.h"
#include "supervisor/peers.h"

/* Above 128 + any signal, since `srun` passes on the highest exit status of its tasks. */
enum { SF_EXIT_MACHINE_LOST = 200 };

struct sf_machines {
    struct sf_peers *peers; /* NULL until the ranks' first roll call */
    uint32_t rank;          /* the lowest on this machine */
    uint64_t try;           /* as the facts count them */
    struct sf_facts own, heard;

    bool lost;      /* a machine, in this try */
    double lost_at; /* since when a replacement is awaited, or 0 */
    uint32_t lost_rank;
};

/* Answers a rank's invitation. */
void sf_machines_meet(struct sf_machines *machines, struct sf_shm *shm,
                      struct sf_invitation *invitation);

/* Takes in what the others have told. */
void sf_machines_look(struct sf_machines *machines, struct sf_shm *shm);

void sf_machines_begin_try(struct sf_machines *machines);

/* Tells the others. A fact that has a try in its upper half gets this one. */
void sf_machines_tell(struct sf_machines *machines, enum sf_fact fact, uint64_t value);

/* The lower half of such a fact, as another machine told it in this try; or else -1. */
int64_t sf_machines_heard(const struct sf_machines *machines, enum sf_fact fact);

/* Whether every other machine has reached SF_FINISHED or SF_ENDED in this try, or is gone. */
static inline bool sf_machines_all(const struct sf_machines *machines, enum sf_fact fact)
{
    return machines->heard.of[fact] >= machines->try;
}
