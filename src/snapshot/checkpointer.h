/* What the files behind sf_checkpointer share. */
#ifndef SF_SNAPSHOT_CHECKPOINTER_H
#define SF_SNAPSHOT_CHECKPOINTER_H

#include "snapshot/replicas.h"
#include "snapshot/schedule.h"
#include "snapshot/writer.h"

/* What a call is to do. All ranks come to the same. */
struct sf_decision {
    bool made;
    int64_t step;
    enum sf_reason asked, reason; /* a step acts as a save when the job is to stop */
    bool durable, in_memory;
    bool compare; /* the ranks find out again which tensors they share */
    int stop_signal;
    const char *cause; /* as a listing gives it */
};

static inline bool sf_decision_takes(const struct sf_decision *decision)
{
    return decision->durable || decision->in_memory;
}

struct sf_checkpointer {
    struct sf_volume *volume;
    struct sf_capture *capture;
    struct sf_writer writer;
    struct sf_keeper keeper;
    struct sf_schedule schedule;
    struct sf_ranks ranks;
    struct sf_replicas replicas;
    uint64_t staging_limit, spare_limit;
    enum sf_start start;
    bool may_write, allow_non_finite;
    bool partly_restored;
    int64_t first_step; /* that this process started from */

    /* Of the latest snapshot, where ranks or the memory tier need it named at the call. */
    struct sf_id id;
    bool replicas_known;

    _Atomic(struct sf_order *) spent; /* or NULL */
    struct sf_decision decision;
    bool mood_is_stale; /* the round under way does not know that the store is busy */
    bool due;           /* sf_due() has asked for that decision's snapshot */
    double due_at;
    double step_at, held_seconds; /* the latest step's call, and the time spent here since */
    bool step_is_busy;            /* a durable snapshot has been under way since then */

    atomic_int stop_asked;
    atomic_int stop_signal; /* once its snapshot is taken */
};

/* Starts the job's record at `step`, with the store's snapshots that lead up to `origin`, or none.
 */
void sf_start_from(struct sf_checkpointer *self, int64_t step, const struct sf_catalog *catalog,
                   const struct sf_commit *origin);

/* Needs the writer's lock. Shows the schedule in the stats. */
void sf_show_schedule(struct sf_checkpointer *self);

/* Fills in `decision`. For a step, the ranks all take part. */
sf_status sf_decide(struct sf_checkpointer *self, int64_t step, enum sf_reason reason);

#endif
