/*
 * What the supervisors of a job tell each other. Each fact only ever moves one way, so they merge
 * in any order, and a repeated message does no harm. Tries count from 1 at the meeting.
 */
#pragma once

#include "base/bytes.h"

enum sf_fact {
    /* Of these, the largest holds for all. The first four have a try in their upper half. */
    SF_FAILED,      /* with the complement of the lowest rank on that machine */
    SF_EXIT_STATUS, /* of the command that failed */
    SF_UNPROTECTED, /* the lowest rank on a machine that has too little memory for copies */
    SF_DELAY_MS,    /* before the next try */
    SF_STOP_SIGNAL,
    SF_GAVE_UP, /* 1, or SF_EXIT_MACHINE_LOST */
    SF_LOSSES,  /* their number in the upper half, and the lowest rank on the latest lost machine */
    /* These have a round of copies in their upper half. */
    SF_COPY_ATTEMPT,   /* the nonce of the attempt whose snapshot it copies */
    SF_COPY_WANTED,    /* the sequence of that snapshot */
    SF_COPY_PROTECTED, /* the same, once every machine has copied it */
    /* Of these, the smallest holds. */
    SF_FINISHED, /* the latest try in which the command succeeded */
    SF_ENDED,    /* the latest try of which no process is left, and whose owed parts are written */
    SF_COPIED,   /* the latest SF_COPY_WANTED that is whole on the next machine */
    SF_FACTS
};

struct sf_facts {
    uint64_t of[SF_FACTS];
};

/* What is heard from nobody. */
#define SF_NO_FACTS                                                                                \
    ((struct sf_facts){                                                                            \
        {[SF_FINISHED] = UINT64_MAX, [SF_ENDED] = UINT64_MAX, [SF_COPIED] = UINT64_MAX}})

static inline uint64_t sf_fact_pair(uint64_t upper, uint32_t lower)
{
    return upper << 32 | lower;
}

static inline struct sf_facts sf_facts_merge(struct sf_facts a, const struct sf_facts *b)
{
    for (enum sf_fact fact = 0; fact < SF_FACTS; fact++)
        if (fact < SF_FINISHED ? b->of[fact] > a.of[fact] : b->of[fact] < a.of[fact])
            a.of[fact] = b->of[fact];
    return a;
}
