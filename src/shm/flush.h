/* Flushing makes snapshots in shared memory durable, once no process of their job is left. */
#pragma once

#include "shm/shm.h"

struct sf_flushed {
    const char *location;
    sf_status status; /* a failure has this thread's message */
    int64_t step;
    uint64_t outage_seconds; /* as the job has it */
    bool whole; /* or else only this machine's ranks are written, and another will commit */
};

enum sf_flush {
    SF_FLUSH_OWED, /* what the job was writing when it ended */
    SF_FLUSH_NEWEST,
    SF_FLUSH_NOTHING /* it only finds out whether the stores answer */
};

struct sf_flusher {
    void *context;
    void (*report)(void *context, const struct sf_flushed *flushed);
    /* Called once this machine's parts are written. Returns how long a commit waits for the rest.
     */
    double (*await_others)(void *context);

    /* The copies that this machine holds for another, or NULL. It writes those that have no maker.
     */
    struct sf_volume *copies;
    bool (*is_at_its_maker)(const struct sf_shm *shm, const struct sf_name *name);
    bool lacks_machine;
};

/* Reports on each run that has such a snapshot in memory, newer than those in its store. */
void sf_shm_flush(struct sf_shm *shm, enum sf_flush which, const struct sf_flusher *flusher);
