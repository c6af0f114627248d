/*
 * How ranks agree: in rounds, each of which finds the largest of their values. With one process, no
 * round is run.
 */
#pragma once

#include "base/bytes.h"
#include "base/error.h"

enum { SF_ROUND_VALUES = 8, SF_MAX_RANKS = 1 << 18 };

/* A round names its call, so that ranks that have come out of step are told so. */
enum sf_call { SF_CALL_OPEN, SF_CALL_RESTORE, SF_CALL_STEP, SF_CALL_SAVE };

struct sf_round {
    enum sf_call call;
    int64_t step;
};

#define SF_OPENING ((struct sf_round){SF_CALL_OPEN, 0})
#define SF_RESTORING ((struct sf_round){SF_CALL_RESTORE, 0})

struct sf_ranks {
    struct sf_team team;
    bool under_way, answered; /* the round that was started and not waited for */
    struct sf_round started;
    uint64_t answer[SF_ROUND_VALUES];
    struct sf_error broken; /* once this is set, no round can be trusted */
};

sf_status sf_ranks_init(struct sf_ranks *ranks, const struct sf_team *team);

static inline bool sf_ranks_are_several(const struct sf_ranks *ranks)
{
    return ranks && ranks->team.ranks > 1;
}

/* Replaces each value by the largest of all ranks'. `ranks` may be NULL. */
sf_status sf_ranks_max(struct sf_ranks *ranks, struct sf_round round,
                       uint64_t values[SF_ROUND_VALUES]);

/*
 * The same for any number of values. A round just before must have shown that number to be the same
 * on all ranks.
 */
sf_status sf_ranks_max_many(struct sf_ranks *ranks, uint64_t *values, size_t count);

/* Gives every rank an array of each one's `size` bytes. The caller frees it, after a failure too.
 */
sf_status sf_ranks_gather(struct sf_ranks *ranks, struct sf_round round, const void *own,
                          size_t size, void **all);

/* A row of words from each rank, filled up with zeros to the width of the longest. */
struct sf_rows {
    uint64_t *words;
    size_t count, width;
};

/* Gathers them, and votes on `status` too. The caller frees the words, after a failure too. */
sf_status sf_ranks_gather_rows(struct sf_ranks *ranks, struct sf_round round, sf_status status,
                               const uint64_t *own, size_t width, struct sf_rows *rows);

/*
 * These are a round in two halves, and other rounds may come between them. `found` is false if none
 * was started.
 */
sf_status sf_ranks_start(struct sf_ranks *ranks, struct sf_round round,
                         const uint64_t values[SF_ROUND_VALUES]);
sf_status sf_ranks_collect(struct sf_ranks *ranks, uint64_t values[SF_ROUND_VALUES], bool *found);

/*
 * Takes this thread's outcome, and gives the worst of all ranks', with its message. From the best:
 * SF_OK, SF_EMPTY, SF_DAMAGED, any other.
 */
sf_status sf_ranks_vote(struct sf_ranks *ranks, struct sf_round round, sf_status status);

/* Gives every rank the bytes of one of them. The others' start empty. */
sf_status sf_ranks_broadcast(struct sf_ranks *ranks, struct sf_round round,
                             struct sf_encoder *bytes);
