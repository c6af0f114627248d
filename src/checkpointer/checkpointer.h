/* The state of a checkpointer, which the files of this folder share. */
#pragma once

#include "checkpointer/schedule.h"
#include "plan/replicas.h"
#include "ranks/neighbours.h"
#include "save/memory_writer.h"
#include "store/lease.h"

/* What a call is to do. All ranks come to the same decision. */
struct sf_decision {
    bool made;
    int64_t step;
    enum sf_reason asked, reason; /* a step acts as a save when the job is to stop */
    bool durable, in_memory;
    bool compare;    /* the ranks compare their tensors again */
    bool prepares;   /* they do that in sf_prepare(), to know how much each must pin */
    bool may_begin;  /* the store is not known to be away, so the job may take the run now */
    bool rolls_back; /* it is to be durable before training goes on */
    int stop_signal;
    const char *cause; /* the reason that `stillframe ls` shows */
};

static inline bool sf_decision_takes(const struct sf_decision *decision)
{
    return decision->durable || decision->in_memory;
}

/* The figures of struct sf_stats that the training thread keeps. */
struct sf_training_figures {
    int64_t latest_step;
    uint64_t state_bytes;
    double blocked_seconds, stalled_seconds;
    struct sf_interval interval;
    const char *resumed_from;
    bool resumed_from_memory;
};

struct sf_checkpointer {
    struct sf_volume *volume;
    struct sf_capture *capture;
    struct sf_writer *writer;
    struct sf_attempt attempt; /* the writer's while it has a request */
    struct sf_shm_rank shm;
    struct sf_memory_writer memory_writer;
    struct sf_schedule schedule;
    struct sf_ranks ranks;
    struct sf_replicas replicas;
    struct sf_lease lease;
    double timeout_seconds;
    sf_collectives_check check_collectives;
    char *meta;
    char *appends_to; /* the location as it was given, for a single save; or NULL */
    uint64_t staging_limit, spare_limit;
    enum sf_start start;
    bool may_write, allow_non_finite;
    bool partly_restored;
    bool first_here;       /* no lower rank has this one's supervisor */
    bool chose_origin;     /* it starts over, or from a snapshot that was named */
    bool prepared;         /* a state has been planned, for a snapshot or ahead of one */
    const char *end_cause; /* why the latest step is not stored at the close; NULL to say nothing */
    int64_t first_step;    /* the step that this process started from */
    double started_at;     /* the time of that */
    bool any_taken;        /* by this process, of either kind */

    /* The latest snapshot's id. Its attempt is 0 until the job has taken the run. */
    struct sf_id id;
    bool replicas_known;

    const struct sf_plan *plan; /* the latest, which the next snapshot uses if it fits; or NULL */
    struct sf_decision decision;
    bool status_is_stale; /* the round under way predates a save */
    bool due;             /* sf_due() has asked for that decision's snapshot */
    double due_at;
    double step_at, held_seconds;  /* the latest step's call, and the time spent here since */
    _Atomic pthread_t trainer;     /* the thread that made the latest step */
    _Atomic double waited_seconds; /* by that thread in sf_wait(), since then */
    uint32_t copies_seen;          /* the supervisor's count of them, at that call */
    bool step_is_busy;             /* a durable snapshot has been under way since then */

    struct sf_training_figures figures, published; /* the second is the copy for other threads */
    pthread_mutex_t publishing;

    atomic_int stop_asked;
    atomic_int stop_signal; /* `stop_asked`, once its snapshot is taken */
};

/* Counts from `step` on. The work up to `safe_step`, which was reached at `safe_at`, is in the
 * store. */
void sf_start_from(struct sf_checkpointer *self, int64_t step, const struct sf_catalog *catalog,
                   const struct sf_commit *origin, int64_t safe_step, double safe_at);

/* Works out the schedule's interval again, and lets sf_get_stats() see `figures`. */
void sf_publish_figures(struct sf_checkpointer *self);

/* sf_wait(), for a caller that counts the time itself. */
sf_status sf_await_snapshot(struct sf_checkpointer *self, enum sf_until until, int timeout_ms);

/*
 * Checks that the ranks share the location, has their supervisors meet, and joins those in a
 * ring. Every rank must call it. `address` is that of struct sf_options.
 */
sf_status sf_call_roll(struct sf_checkpointer *self, const struct sf_neighbourhood *around,
                       const char *address);

/* Waits for a while until this rank sees a segment that rank 0 has sealed. */
sf_status sf_await_sight(struct sf_checkpointer *self, const char *name, double patience_seconds);

/* Fills in `decision`. For a step, every rank must call it. */
sf_status sf_decide(struct sf_checkpointer *self, int64_t step, enum sf_reason reason);

/* Whether the snapshot may be dropped while the store is away. */
bool sf_decision_may_skip(const struct sf_checkpointer *self);

/* Turns the decision into a save that the caller waits for. All ranks call it, or none. */
void sf_decide_on_rollback(struct sf_checkpointer *self);

/* Notes the run's attempts and lease, so that the first step can tell if another job has come. */
sf_status sf_look_at_run(struct sf_checkpointer *self);

/* Takes the run for all ranks. All get SF_PENDING while another job's lease has yet to end. */
sf_status sf_begin(struct sf_checkpointer *self, struct sf_round round);

/* Fails if the location is too small for a run's first snapshot. */
sf_status sf_check_room(struct sf_checkpointer *self, uint64_t state_bytes);
