/*
 * stillframe: checkpoints that do not stop training.
 *
 *     sf_open("run1", NULL, &ckpt);
 *     sf_restore(ckpt, &state, NULL, &done);
 *     for (step = done + 1; step <= total; step++) {
 *         forward_and_backward();
 *         sf_fence(ckpt, NULL);
 *         update_parameters();
 *         sf_step(ckpt, step, &state, NULL);
 *     }
 *     sf_finish(ckpt, &state);
 *
 * Hazards, each with its remedy:
 * - A tensor marked SF_TENSOR_STABLE is read after sf_step() returns. Call sf_fence() before you
 *   change or free it. If you change it sooner, that snapshot is dropped, never stored torn.
 * - Writing happens in the background, so it fails in a later call. Check sf_finish().
 * - A checkpointer serves one thread at a time; only sf_wait(), sf_get_stats() and sf_cancel() may
 *   run beside other calls. A forked child must not use or close its parent's.
 * - A restore that fails for damage may have filled some tensors. Do not train on them: saving
 *   is refused until a restore succeeds.
 */
#ifndef STILLFRAME_H
#define STILLFRAME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SF_VERSION "0.1.0"
#define SF_API __attribute__((visibility("default")))

/* ---- Errors and warnings ---- */

/* These numbers never change. */
typedef enum sf_status {
    SF_OK = 0,
    SF_INVALID = 1,   /* a wrong argument or order of calls */
    SF_NOT_FOUND = 2, /* no such location, step or tag */
    SF_EMPTY = 3,     /* the run never committed a snapshot */
    SF_DAMAGED = 4,
    SF_MISMATCH = 5, /* the tensors differ from the snapshot's */
    SF_NO_SPACE = 6,
    SF_IO = 7,
    SF_NO_MEMORY = 8,
    SF_DEVICE = 9,
    SF_SUPERSEDED = 10, /* another job has this run */
    SF_UNSUPPORTED = 11,
    SF_EXISTS = 12,
    SF_TORN = 13,        /* a tensor changed while it was being copied */
    SF_PENDING = 14,     /* the timeout passed; call again */
    SF_UNREACHABLE = 15, /* the server did not answer in time */
    SF_DENIED = 16,      /* a wrong key, or one that may only read */
    SF_LOST = 17,        /* the store lost a part of the unfinished snapshot */
    SF_RANKS = 18, /* another rank made no call in time or another call, or a collective failed */
    SF_CANCELLED = 19 /* by sf_cancel(), or by a watcher */
} sf_status;

/* The thing, the cause and the remedy of this thread's latest failure. */
SF_API const char *sf_error_message(void);

SF_API const char *sf_version(void);

/* Warnings and notices go to stderr. After this call they queue for the next two instead. */
SF_API void sf_queue_warnings(void);

/* The oldest in the queue, valid until this thread's next call of either function, or NULL. */
SF_API const char *sf_next_warning(void);
SF_API const char *sf_next_notice(void);

/* ---- State ---- */

enum { SF_HOST = -1, SF_MAX_DEVICES = 64, SF_MAX_DIMENSIONS = 64, SF_FOREVER = -1 };

enum sf_tensor_flags {
    /* Unchanged until the next sf_fence(), so it may leave the GPU while training goes on. */
    SF_TENSOR_STABLE = 1,
    /*
     * A parameter or optimizer state. If it holds a non-finite value, the snapshot is marked as
     * diverged. If all ranks hold the same bytes under its name, they are stored once; if they do
     * not, no rank's copy may stand for the others'. This flag is stored.
     */
    SF_TENSOR_TRAINED = 2
};

/* Tensors whose memory overlaps are stored once. */
struct sf_tensor {
    const char *name;
    const char *dtype; /* "float32", "bfloat16", "uint8"...; recorded and compared */
    void *data;
    const int64_t *shape;
    const int64_t *strides;       /* in items, none negative; NULL for row-major */
    const int64_t *global_shape;  /* for a shard, the whole tensor's shape; else NULL */
    const int64_t *global_offset; /* and where the shard starts in it */
    uint32_t dimensions;
    uint32_t item_bytes;
    int32_t device; /* SF_HOST, or a CUDA ordinal, in its primary context */
    uint32_t flags;
};

/* The stream that trains on each device, by ordinal. Others use the default stream. */
struct sf_streams {
    void *const *handles;
    size_t count;
};

struct sf_state {
    const struct sf_tensor *tensors;
    size_t tensor_count;
    const char *values; /* text stored beside the tensors, or NULL; Python keeps its tree here */
    const char *extra;  /* JSON shown in listings, or NULL */
    struct sf_streams streams;
};

/* ---- Saving and resuming ---- */

enum sf_start {
    SF_START_RESUME = 0, /* a run that has snapshots must be restored before it is written to */
    SF_START_FRESH = 1,  /* start over; the earlier snapshots are spared */
    SF_START_APPEND = 2, /* follow the newest snapshot without loading it */
    SF_START_EXTEND = 3  /* the same, but a step before that one's is refused */
};

#define SF_AUTO UINT64_MAX

enum sf_compress {
    SF_COMPRESS_OFF = 0,
    SF_COMPRESS_ON = 1,
    SF_COMPRESS_AUTO = 2 /* only while that makes saves finish sooner, on idle cores */
};

/*
 * The ranks of a job, which all make the same calls on their checkpointers. Both functions run only
 * within those calls, on the caller's thread, and take turns. On failure they return false, with
 * the cause and the remedy in `problem`.
 */
struct sf_team {
    uint32_t rank, ranks;
    uint32_t node_ranks; /* how many consecutive ranks share each machine; 1 to have it found out */
    void *context;
    /* Starts finding the largest of all ranks' values at each index, and does not wait. */
    bool (*start_max)(void *context, const int64_t *values, size_t count, char *problem,
                      size_t problem_bytes);
    /* Waits for the result, for a limited time. */
    bool (*finish_max)(void *context, int64_t *values, size_t count, char *problem,
                       size_t problem_bytes);
};

struct sf_options {
    size_t size;    /* sizeof(struct sf_options), so that it can grow */
    uint64_t every; /* steps between snapshots, or SF_AUTO */
    uint64_t
        keep; /* how many of the newest steps to retain; 0 for all; SF_AUTO: two, and some older */
    uint64_t keep_every;    /* also take and retain multiples of this step; 0 for none */
    uint64_t staging_bytes; /* most host memory to use, or SF_AUTO: half of what is free */
    uint64_t spare_bytes;   /* memory to hold on each GPU from the start, or SF_AUTO: 128 MiB */
    const char *meta;       /* JSON recorded with each snapshot, or NULL */
    enum sf_start start;
    uint64_t outage_seconds; /* how long SF_AUTO goes on without its server */
    uint64_t copies; /* of each snapshot, on a location's members; it never lowers a run's */
    const struct sf_team *team; /* or NULL for one process; it is copied */
    uint64_t timeout_seconds;   /* how long a commit waits for the slowest rank's part */
    bool allow_non_finite;      /* never mark a snapshot as diverged */
    double every_seconds;       /* if not 0, the time between snapshots; `every` must be SF_AUTO */
    double overhead;            /* the share of training time that SF_AUTO may cost; 0 for 1% */
    uint64_t daily_bytes;       /* what SF_AUTO may write a day; 0 for the store's capacity */
    enum sf_compress compress;
    /* This machine's IP address, as the other ranks reach it; NULL for that of its hostname. */
    const char *address;
    /*
     * May be NULL. Returns false, with the cause and the remedy in `problem`, once a collective of
     * this process has been aborted and may have left garbage. Another thread asks it when a GPU
     * has done the work that came before a snapshot, which then fails with SF_RANKS.
     */
    bool (*check_collectives)(char *problem, size_t problem_bytes);
};

#define SF_OPTIONS_DEFAULT                                                                         \
    {                                                                                              \
        sizeof(struct sf_options), SF_AUTO, SF_AUTO, 0, SF_AUTO, SF_AUTO, NULL, SF_START_RESUME,   \
            1800, 1, NULL, 600, false, 0, 0, 0, SF_COMPRESS_OFF, NULL, NULL                        \
    }

/* For options that people type: "512M" or "1.5 TiB" in powers of 1024, "2TB" in powers of 1000. */
SF_API bool sf_parse_bytes(const char *text, uint64_t *bytes);

/* Such as "90s", "10 min", "1h30m", "00:10:00" or "1-12:00:00". A bare number is refused. */
SF_API bool sf_parse_duration(const char *text, double *seconds);

/* False if the path's mount hangs for STILLFRAME_TIMEOUT. Ask before a call that might wait. */
SF_API bool sf_path_answers(const char *path);

/* Names a snapshot. NULL, or a negative step with no tag, means the newest intact one. */
struct sf_selector {
    int64_t step;
    const char *tag;
};

struct sf_stats {
    size_t size; /* set to sizeof(struct sf_stats) before the call */
    uint64_t committed, dropped, failed;
    int64_t durable_step;      /* -1 before the first */
    uint64_t state_bytes;      /* of the latest snapshot */
    uint64_t written_bytes;    /* of all snapshots */
    uint64_t staging_bytes;    /* host memory held now */
    uint64_t spare_bytes;      /* GPU memory held now */
    uint64_t spare_peak_bytes; /* the most of that which a snapshot has used */
    double blocked_seconds;    /* training time lost in the latest snapshot's call and fence */
    double stalled_seconds;    /* all time spent waiting for the store or for staging memory */
    double durable_seconds;    /* the latest snapshot's time from call to commit */
    double interval_seconds;   /* what the schedule now leaves between snapshots */
    const char *io;            /* how files are written, such as "io_uring, direct" */
    const char *transport;     /* "local", "rdma", "tcp" or "s3" */
    char route[512];           /* the way that the bytes take, and why */
    uint64_t kept;             /* snapshots that went into the memory of `stillframe run` */
    int64_t kept_step;         /* the newest there, or -1 */
    bool resumed_from_memory;
    /*
     * What sets the interval: "every", "overhead", "daily_bytes", "requests", "store", "server" or
     * "limit".
     */
    const char *interval_reason;
    uint64_t at_risk_steps; /* since the newest snapshot in the store, or the job's start */
    double at_risk_seconds;
    uint64_t unchanged_bytes; /* of all snapshots, not written again */
    bool compressed;          /* the latest snapshot was */
    /* The spare_bytes that would have saved the latest snapshot a wait, or 0; and that wait. */
    uint64_t spare_wanted_bytes;
    double spare_would_save_seconds;
    /*
     * The share of the time up to the latest step that made progress, and that time by its use.
     * Under `stillframe run` they cover every try.
     */
    double goodput, progress_seconds;
    double startup_seconds, snapshot_seconds, restart_seconds, redone_seconds;
    const char *resumed_from;    /* "store", "memory" or "peer"; NULL if nothing was restored */
    int64_t protected_step;      /* the newest whose every part is on two machines, or -1 */
    uint64_t machine_loss_steps; /* that losing one machine would cost now */
    /* This rank's requests to an object store, and how many of them repeated one that failed. */
    uint64_t requests, retried_requests;
};

typedef struct sf_checkpointer sf_checkpointer;

/*
 * `location` is a directory, RAW-DRIVE/RUN, sf://HOST/RUN or s3://BUCKET/PREFIX; or several, as
 * mirror:A,B or sf://A,B/RUN. It is created if missing. `options` may be NULL.
 */
SF_API sf_status sf_open(const char *location, const struct sf_options *options,
                         sf_checkpointer **checkpointer);

/*
 * Fills the tensors, matched by name, from the newest intact snapshot or the one selected, and sets
 * `step` to its step. On a run that never committed one it changes nothing and sets `step` to 0.
 */
SF_API sf_status sf_restore(sf_checkpointer *checkpointer, const struct sf_state *state,
                            const struct sf_selector *selector, int64_t *step);

/*
 * Snapshots if the schedule says so. `taken` may be NULL. The first takes the run, or fails with
 * SF_SUPERSEDED if a living job has it. After going back or starting over, it also saves and waits.
 */
SF_API sf_status sf_step(sf_checkpointer *checkpointer, int64_t step, const struct sf_state *state,
                         bool *taken);

/* Always snapshots, and needs no fence. `tag` (or NULL) moves to this snapshot and shields it. */
SF_API sf_status sf_save(sf_checkpointer *checkpointer, int64_t step, const struct sf_state *state,
                         const char *tag);

/* After this, work queued on `streams` (NULL for the default ones) may change any tensor. */
SF_API sf_status sf_fence(sf_checkpointer *checkpointer, const struct sf_streams *streams);

/*
 * Asks for a last snapshot, as before a preemption. It is safe in a signal handler. A coming
 * sf_step() then acts as sf_save(), at the same step on all ranks. 0 withdraws the request,
 * answered or not.
 */
SF_API void sf_request_stop(sf_checkpointer *checkpointer, int signal_number);

/* Not 0 once that snapshot is taken: the signal that some rank gave. Close, and exit. */
SF_API int sf_stop_signal(const sf_checkpointer *checkpointer);

/*
 * Has a call that is copying tensors on another thread return now. Its snapshot then fails with
 * SF_CANCELLED. A copy that has not begun is not affected, so repeat it until that call returns.
 */
SF_API sf_status sf_cancel(sf_checkpointer *checkpointer);

/*
 * For a rank that is ending on a failure, since the others may be dead. From now on a snapshot
 * waits only a few seconds for them, and then fails with SF_RANKS.
 */
SF_API void sf_give_up_on_ranks(sf_checkpointer *checkpointer);

enum sf_until { SF_UNTIL_DURABLE = 0, SF_UNTIL_PRUNED = 1 };

/* Waits for the latest snapshot. A background failure is returned once, here or by a later save. */
SF_API sf_status sf_wait(sf_checkpointer *checkpointer, enum sf_until until, int timeout_ms);

SF_API void sf_get_stats(sf_checkpointer *checkpointer, struct sf_stats *stats);

/*
 * Saves the latest step unless the store has it, and closes. The state must be as it was at that
 * step. With several ranks, all call it or none.
 */
SF_API sf_status sf_finish(sf_checkpointer *checkpointer, const struct sf_state *state);

/*
 * Waits, then frees the checkpointer. Fails if the latest snapshot is not durable, and warns of any
 * steps after it. It reads no tensor, so it is the way to end after a failure.
 */
SF_API sf_status sf_close(sf_checkpointer *checkpointer);

/* ---- Listing and reading: these only read, and are safe beside a running job ---- */

struct sf_snapshot_info {
    const char *name;
    const char *status;       /* "ok", "diverged", "damaged" or "unsupported"; no data is read */
    const char *problem;      /* why it is not "ok", or NULL */
    const char *tag;          /* or NULL */
    const char *meta, *extra; /* JSON, or NULL */
    int64_t step;
    int64_t time_ms; /* since 1970, UTC */
    uint64_t attempt;
    uint64_t tensor_count, bytes;
    uint64_t stored_bytes; /* what it added to the store */
    bool abandoned;        /* a later job resumed from before it, or started over */
    uint32_t ranks;
    /* "schedule", "keep_every", "retake", "save", "preemption", "memory", "rollback" or "end"; or
     * NULL. */
    const char *reason;
    /* `bytes` in four: why they were stored, or else that an earlier snapshot has them. */
    uint64_t changed_bytes, second_copy_bytes, rewritten_bytes, unchanged_bytes;
};

/* Visits each snapshot, oldest first. `info` lasts for the visit. */
SF_API sf_status sf_list(const char *location,
                         void (*visit)(void *context, const struct sf_snapshot_info *info),
                         void *context);

/* A stored tensor is a view of a buffer, which tied tensors share. `tensor.data` is NULL. */
struct sf_stored_tensor {
    struct sf_tensor tensor;
    uint64_t buffer, offset_bytes, span_bytes;
};

struct sf_contents {
    const struct sf_snapshot_info *info;
    const char *values;
    const struct sf_stored_tensor *tensors; /* in the order they were given */
    size_t tensor_count;
    const uint64_t *buffer_bytes;
    size_t buffer_count;
};

/* A range of a buffer, and the memory to read it into. */
struct sf_target {
    uint64_t buffer, offset_bytes, size_bytes;
    void *data;
    int64_t device;
};

typedef struct sf_reader sf_reader;

SF_API sf_status sf_reader_open(const char *location, const struct sf_selector *selector,
                                sf_reader **reader);

/* Valid until the reader falls back or closes. Of several ranks' parts, this is rank 0's. */
SF_API const struct sf_contents *sf_reader_contents(const sf_reader *reader);

/*
 * Checks each chunk before it reaches a target, and again where it lands on a GPU. It first waits
 * for that GPU's default stream, and for at most 5 s for the others.
 */
SF_API sf_status sf_reader_read(sf_reader *reader, const struct sf_target *targets, size_t count);

/* The same two for the part of any rank below info->ranks. */
SF_API sf_status sf_reader_rank_contents(sf_reader *reader, uint32_t rank,
                                         const struct sf_contents **contents);
SF_API sf_status sf_reader_rank_read(sf_reader *reader, uint32_t rank,
                                     const struct sf_target *targets, size_t count);

struct sf_fingerprint {
    uint64_t content; /* of its layout, and of the stored digests of the chunks that it lies in */
    uint64_t shard;   /* of a shard's name and box; 0 for a whole or an empty tensor */
};

/* Sets one for each of that rank's tensors, so that ranks can be compared. It reads no data. */
SF_API sf_status sf_reader_rank_fingerprints(sf_reader *reader, uint32_t rank,
                                             struct sf_fingerprint *fingerprints);

/*
 * From now on this thread's reads, sf_restore()'s too, call `watcher` (or with NULL nothing) on
 * this thread: at their start, some 20 times a second, and at their end. Returning false cancels
 * the read. One last call then follows, after which the targets are no longer written to, unless by
 * GPUDirect; and the read returns SF_CANCELLED once the store has answered what it was asked.
 */
typedef bool (*sf_watcher)(void *context, uint64_t done_bytes, uint64_t total_bytes);
SF_API void sf_watch_reads(sf_watcher watcher, void *context);

/* After SF_DAMAGED: warns, and moves to the snapshot before. If that fails, close the reader. */
SF_API sf_status sf_reader_fall_back(sf_reader *reader);

SF_API void sf_reader_close(sf_reader *reader);

/* ---- For bindings, whose state is costly to describe: sf_step() and sf_restore() in parts ---- */

enum sf_reason {
    SF_FOR_STEP = 0,
    SF_FOR_SAVE = 1,
    SF_FOR_END = 2,    /* a save of the last step */
    SF_FOR_LEAVING = 3 /* the same before a restore by name, whose snapshot it must not push out */
};

/*
 * Decides whether to snapshot `step`, and if so waits until the one before is out of the way. With
 * several ranks it may set `due` and return that one's failure: take the snapshot all the same.
 */
SF_API sf_status sf_due(sf_checkpointer *checkpointer, int64_t step, enum sf_reason reason,
                        int timeout_ms, bool *due);

/* Whether what is due goes to the store, and not only to the memory of `stillframe run`. */
SF_API bool sf_due_is_durable(const sf_checkpointer *checkpointer);

/* Whether it is the first after going back or starting over. If so, wait until it is durable. */
SF_API bool sf_due_is_rollback(const sf_checkpointer *checkpointer);

/*
 * Optional, after sf_due(): sets the GPU digesting the previous snapshot's stable tensors, so that
 * it works while you describe the state. Their memory must still be allocated.
 */
SF_API sf_status sf_digest_ahead(sf_checkpointer *checkpointer, const struct sf_streams *streams);

/* Takes the snapshot that sf_due() asked for. */
SF_API sf_status sf_take(sf_checkpointer *checkpointer, const struct sf_state *state,
                         const char *tag);

/* After sf_wait(): the latest step if the store lacks it, and else -1. */
SF_API int64_t sf_unstored_step(sf_checkpointer *checkpointer);

/* What sf_close() is to give as the cause for that; NULL to say nothing. It is not copied. */
SF_API void sf_explain_end(sf_checkpointer *checkpointer, const char *cause);

/* A fence that only waits, for when a stable tensor's memory may have been freed already. */
SF_API sf_status sf_fence_without_spare(sf_checkpointer *checkpointer);

/*
 * Checks a state and readies memory for it in the background, to spare the first snapshot that.
 * After a step that was not due, every rank calls it or none.
 */
SF_API sf_status sf_prepare(sf_checkpointer *checkpointer, const struct sf_state *state);

/*
 * A reader for resuming: it looks in the memory of `stillframe run` too, and all ranks choose and
 * fall back together. Its own part is that of this rank, modulo the snapshot's ranks. SF_EMPTY
 * means starting afresh. Its message is then empty, or a remark that names a similar run.
 */
SF_API sf_status sf_resume_reader(sf_checkpointer *checkpointer, const struct sf_selector *selector,
                                  sf_reader **reader);

/*
 * Every rank gives the outcome of its latest work with such a reader, and `message` if that failed.
 * Returns the worst of them; after SF_DAMAGED, all fall back.
 */
SF_API sf_status sf_reader_vote(sf_reader *reader, sf_status status, const char *message);

/*
 * A vote of SF_OK, which ranks that have failed meet with theirs. If none has, it replaces each
 * value by the largest of all ranks'. `count` must be the same on all.
 */
SF_API sf_status sf_reader_max(sf_reader *reader, uint64_t *values, size_t count);

/* Like sf_resume_reader(), but of another run, which a new one is to start from. It only reads. */
SF_API sf_status sf_origin_reader(sf_checkpointer *checkpointer, const char *location,
                                  const struct sf_selector *selector, sf_reader **reader);

/* Continues the run from the snapshot that `reader` loaded, or with NULL from the start. */
SF_API sf_status sf_resume(sf_checkpointer *checkpointer, const sf_reader *reader);

/* ---- For bindings: the rounds of an sf_team, over a tree of TCP connections ---- */

/* It serves one thread at a time. A forked child holds none of its sockets, and must not use it. */
typedef struct sf_tree sf_tree;

struct sf_tree_place {
    uint32_t parent;  /* rank 0 is its own */
    char address[64]; /* at which this rank's children reach it; empty if it has none */
};

/* `where` is an IP address, or names of interfaces with commas between, of which one is used. */
SF_API sf_status sf_tree_open(uint32_t rank, uint32_t ranks, const char *where,
                              struct sf_tree_place *place, sf_tree **tree);

/*
 * Connects in the background, so a failure shows in the first round. All ranks give the same
 * `secret`, which is new for each tree. Rank 0's `parent_address` is ignored.
 */
SF_API sf_status sf_tree_connect(sf_tree *tree, const char *parent_address, const char *secret);

/* Starts finding the largest of all ranks' values at each index. A thread does the rest. */
SF_API sf_status sf_tree_start(sf_tree *tree, const int64_t *values, size_t count);

/* SF_PENDING if that round has not ended in time. Unless NULL, `values` takes the result, once. */
SF_API sf_status sf_tree_wait(sf_tree *tree, int64_t *values, int timeout_ms);

/* It waits for no other rank. Rounds that have not ended here then fail on the others. */
SF_API void sf_tree_close(sf_tree *tree);

#ifdef __cplusplus
}
#endif

#endif
