/*
 * The shared memory: one sparse memfd that `stillframe run` holds, and its job opens through /proc.
 * Each checkpointer takes an entry for its progress, and that entry's arena for its images.
 *
 *   | header, entries | ... | arena 0 | arena 1 | ...
 *   0                       ^ SF_ARENA_BYTES
 */
#pragma once

#include "base/descriptor.h"
#include "base/environment.h"
#include "base/util.h"
#include "shm/ledger.h"
#include "shm/meeting.h"
#include "shm/protection.h"

#include <limits.h>
#include <stdatomic.h>

#define SF_SHM_VARIABLE "STILLFRAME_RUN"
#define SF_ARENA_BYTES ((uint64_t)1 << 44)
enum { SF_RANK_ENTRIES = 256 };

/* The first OOM kill ends the images. From this one on, staging memory is small too. */
enum { SF_OOM_KILLS_TO_STARVE = 2 };
#define SF_STARVED_STAGING_BYTES (16 * SF_MIB)

/* Where a restore came from. It is from a peer if any rank read its part by the network. */
enum sf_source_of_restore { SF_FROM_STORE, SF_FROM_MEMORY, SF_FROM_PEER };

static inline const char *sf_name_of_source(enum sf_source_of_restore source)
{
    return source == SF_FROM_PEER ? "peer" : source == SF_FROM_MEMORY ? "memory" : "store";
}

/* The job writes these fields. A job that has gone wrong may have written anything. */
struct sf_rank_entry {
    _Atomic int32_t pid;          /* 0 unless a checkpointer has opened and not closed */
    _Atomic int32_t stopped_by;   /* the signal for which a last snapshot has ended, or 0 */
    _Atomic uint64_t beats;       /* counts the calls that gave a later step */
    _Atomic int64_t step;         /* the latest that was counted or restored, or -1 */
    _Atomic int64_t resumed_step; /* -1 until a restore has ended; 0 if there was nothing */
    _Atomic int32_t waiting;      /* calls that are waiting for the store */
    _Atomic int32_t failed_pid;   /* of one of several ranks that is closing on a failure, or 0 */
    _Atomic uint8_t resumed_from; /* an enum sf_source_of_restore */
    _Atomic bool writing;         /* an image is meant for the store, and not yet there */
    _Atomic bool superseded;      /* a later job, elsewhere, has taken over the run */
    _Atomic bool stop_failed;     /* the snapshot for `stopped_by` is not durable after all */
    _Atomic bool used;            /* what follows is set */
    uint32_t rank, copies;
    uint32_t attempt;        /* the latest that this entry's jobs took */
    uint32_t claimed;        /* the latest that the job took, or was about to take */
    uint32_t fresh_attempt;  /* the one with which a job started the run over, or 0 */
    int64_t best_step;       /* the highest that this entry's jobs have counted */
    uint64_t taken_at_start; /* the header's `starts` when a job last took it */
    double started_at;       /* when they last started from the store, or from nothing */
    uint64_t outage_seconds; /* for which the job would go on without its store */
    uint64_t slot_bytes;     /* 0 while its arena is empty */
    uint64_t arena_bytes;    /* about how much memory its arena holds */
    struct sf_ring_entry protection;
    char location[PATH_MAX], directory[PATH_MAX];
    char variables[SF_STORE_VARIABLES_BYTES]; /* with which the job reaches its store */
};

struct sf_shm_header {
    uint64_t token;
    uint64_t starts;             /* of the job, so far */
    uint64_t memory_every;       /* steps between memory snapshots; SF_AUTO; or 0 for none */
    uint64_t oom_kills;          /* that have made the job take less memory */
    _Atomic uint64_t copy_bytes; /* that the supervisor holds for other machines */
    struct sf_ledger ledger;
    _Atomic uint32_t bookkeeper; /* 1 + the entry that writes to the ledger, or 0 */
    struct sf_meeting meeting;
    struct sf_rank_entry entries[SF_RANK_ENTRIES];
};

struct sf_shm {
    struct sf_descriptor file;
    struct sf_shm_header *header; /* NULL if the job has no supervisor */
    pid_t supervisor;
};

/* ---- For the supervisor ---- */

/* Also sets SF_SHM_VARIABLE in this process's environment. */
sf_status sf_shm_create(struct sf_shm *shm, uint64_t memory_every);

/* Call it before each start of the job. The images stay. */
void sf_shm_clear_progress(struct sf_shm *shm);

/* After an OOM kill, has the next start take less memory. False if it takes the least already. */
bool sf_shm_ask_for_less_memory(struct sf_shm *shm);

/* Whether a living process has the entry. An entry with a pid that is not held was never closed. */
bool sf_shm_is_held(const struct sf_shm *shm, size_t entry);

/* Whether any entry has that serial pinned. */
bool sf_shm_pins(const struct sf_shm *shm, uint64_t serial);

/* ---- For the job ---- */

/* Leaves `header` NULL if the job has no supervisor. */
sf_status sf_shm_open(struct sf_shm *shm);

/*
 * Takes the entry that this rank of this location had before, or else another. `restarted` says
 * that an earlier start of the job had it last, or had another of the run's if this one is new.
 */
sf_status sf_shm_take_entry(struct sf_shm *shm, const char *location, uint32_t rank, size_t *entry,
                            bool *restarted);

/* A single save takes no entry. This tells its run's entries that the attempt is the job's. */
void sf_shm_note_single_save(const char *location, uint32_t attempt);

/*
 * Frees the arenas that the job has moved on from: those of its closed runs, and of this run's
 * former ranks. Of the second, the images stay that a restart may yet need.
 */
void sf_shm_clear_absent(struct sf_shm *shm, size_t entry);

/* These give memory back to the system. The last does nothing while a process has the entry. */
void sf_shm_free_range(const struct sf_shm *shm, uint64_t offset, uint64_t size);
void sf_shm_free_arena(const struct sf_shm *shm, size_t entry);
void sf_shm_free_if_absent(const struct sf_shm *shm, size_t entry);

/* What the run's former ranks and the supervisor's copies take, until newer ones replace them. */
uint64_t sf_shm_inherited_bytes(const struct sf_shm *shm, size_t entry);

void sf_shm_close(struct sf_shm *shm);

static inline uint64_t sf_arena_offset(size_t entry)
{
    return (entry + 1) * SF_ARENA_BYTES;
}

bool sf_entries_share_run(const struct sf_rank_entry *a, const struct sf_rank_entry *b);
