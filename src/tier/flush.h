/* Making the memory tier's newest snapshots durable, once their job has ended for good. */
#ifndef SF_TIER_FLUSH_H
#define SF_TIER_FLUSH_H

#include "tier/board.h"

struct sf_flushed {
    const char *location;
    sf_status status; /* a failure is this thread's */
    int64_t step;
    bool whole; /* or else only this machine's ranks are written, and rank 0's will commit */
};

/* Reports on each run that has something newer in memory than in its store. */
void sf_board_flush(struct sf_board *board, double timeout_seconds,
                    void (*report)(void *context, const struct sf_flushed *flushed), void *context);

#endif
