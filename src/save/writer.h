/* The thread that takes a capture's blocks to the store, commits them, and then prunes. */
#pragma once

#include "checkpointer/schedule.h"
#include "save/compression.h"
#include "save/memory_writer.h"
#include "save/outage.h"
#include "store/group_commit.h"

struct sf_writer {
    /* Set these, and attempt.catalog.volume, before starting. */
    struct sf_volume *volume; /* the catalog's, which the caller rewrites as it lists the run */
    struct sf_capture *capture;
    struct sf_memory_writer *memory_writer;
    struct sf_group_commit group;
    char *meta;

    /* The thread's; the caller may use these while it is idle, and `unstable` while no capture is.
     */
    struct sf_attempt attempt;
    struct sf_tensor_set unstable;
    struct sf_outage outage;
    struct sf_chunk_history history;
    struct sf_compression compression;
    bool retaken_for_space; /* the latest snapshot was, so the next may not be */

    pthread_t thread;
    struct sf_monitor monitor;
    struct sf_save_request *request;
    bool pruning, stopping;
    bool offline; /* since the latest snapshot was dropped, the server has not answered */
    struct sf_error unreported;
    int64_t dropped_step; /* -1 unless the latest snapshot was dropped */
    sf_status dropped_for;
    struct sf_id committed;         /* the newest, if stats.durable_step is not -1 */
    struct sf_id durable;           /* the newest healthy one */
    int64_t safe_step, latest_step; /* of that or of the job's start, and of the latest call */
    double safe_at;
    struct sf_stats stats;
    struct sf_store_load load;
    double look_at, looked_at; /* the first is 0 unless a look is asked for */
};

sf_status sf_writer_start(struct sf_writer *writer);
void sf_writer_stop(struct sf_writer *writer);

/* Takes over a malloc'd order whose capture has started. The one before must be finished. */
void sf_writer_submit(struct sf_writer *writer, struct sf_save_request *request);

/* Needs the lock. It will put into `load` how busy the server is, at that time or soon after. */
void sf_writer_probe_load_at(struct sf_writer *writer, double at);

/*
 * Drops a snapshot for which the caller found the server away, if the outage allows. The writer
 * must be idle, and not offline already.
 */
bool sf_writer_drop_for_outage(struct sf_writer *writer, int64_t step, bool durable,
                               double called_at);

/* SF_PENDING at the timeout. A failure is returned once. */
sf_status sf_writer_wait(struct sf_writer *writer, enum sf_until until, int timeout_ms);
