/* The writer is the thread that takes a snapshot's blocks to the store, commits and prunes. */
#pragma once

#include "base/memory.h"
#include "save/request.h"
#include "shm/rank.h"
#include "store/attempt.h"

struct sf_writer;

/* What the writer has found out about the store. The schedule goes by it. */
struct sf_store_load {
    uint64_t bytes; /* that the latest snapshot wrote, on all ranks */
    double seconds; /* from its call to its commit */
    uint32_t other_writers;
    double crowded_until;
};

struct sf_writer_status {
    bool writing, pruning;
    bool offline;         /* the store has not answered since the latest snapshot was dropped */
    int64_t dropped_step; /* -1 unless the latest snapshot was dropped */
    sf_status dropped_for;
    struct sf_id healthy; /* the newest committed snapshot that has not diverged */
    int64_t safe_step;    /* that snapshot's step, or the one that the job started from */
    double safe_at;
    struct sf_store_load load;

    /* These are as in struct sf_stats. */
    uint64_t committed, dropped, failed, written_bytes, unchanged_bytes;
    int64_t durable_step;
    double durable_seconds;
    bool compressed;
};

/* It borrows `attempt` and `rank`. The attempt may change only while the writer is idle. */
sf_status sf_writer_open(struct sf_attempt *attempt, struct sf_shm_rank *rank, uint32_t ranks,
                         struct sf_neighbours neighbours, const struct sf_options *options,
                         struct sf_writer **writer);

/* Finishes the snapshot under way first. It takes NULL. */
void sf_writer_close(struct sf_writer *writer);

/* ---- For any thread ---- */

struct sf_writer_status sf_writer_status(struct sf_writer *writer);

/* SF_PENDING at the timeout. A background failure is returned once. */
sf_status sf_writer_wait(struct sf_writer *writer, enum sf_until until, int timeout_ms);

/* See sf_give_up_on_ranks(). */
void sf_writer_give_up_on_ranks(struct sf_writer *writer);

/* Has it ask a server how busy it is, at that time or soon after. The answer shows in the load. */
void sf_writer_probe_load_at(struct sf_writer *writer, double at);

/* ---- For the training thread, while the writer has no request ---- */

/* Starts the job's record afresh, from `origin` in `catalog`, or with NULL from nothing. */
void sf_writer_restart(struct sf_writer *writer, const struct sf_catalog *catalog,
                       const struct sf_commit *origin, int64_t safe_step, double safe_at);

/* Before the capture starts: decides what the request may reuse, and whether it is compressed. */
sf_status sf_writer_prepare(struct sf_writer *writer, struct sf_save_request *request);

/* Takes over a request whose block source has started. */
void sf_writer_submit(struct sf_writer *writer, struct sf_save_request *request);

/* Drops a snapshot for which the caller found the store away. False if the outage has lasted too
 * long for that. */
bool sf_writer_drop_for_outage(struct sf_writer *writer, int64_t step, bool durable,
                               double called_at);
