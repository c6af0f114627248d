/* The thread that takes a capture's blocks to the store, commits them, and then prunes. */
#ifndef SF_SNAPSHOT_WRITER_H
#define SF_SNAPSHOT_WRITER_H

#include "snapshot/keeper.h"
#include "snapshot/outage.h"
#include "store/joint.h"

struct sf_writer {
    /* Set these, and attempt.catalog.volume, before starting. */
    struct sf_capture *capture;
    struct sf_keeper *keeper;
    struct sf_joint joint;
    struct sf_policy policy;
    char *meta;

    /* The thread's; the caller may use these while it is idle, and `restless` while no capture is.
     */
    struct sf_attempt attempt;
    struct sf_names restless;
    struct sf_outage outage;

    pthread_t thread;
    struct sf_monitor monitor;
    struct sf_order *order;
    bool pruning, stopping;
    bool offline; /* since the latest snapshot was dropped, the server has not answered */
    struct sf_error unreported;
    int64_t dropped_step; /* -1 unless the latest snapshot was dropped */
    sf_status dropped_for;
    struct sf_id durable; /* the newest healthy one */
    struct sf_stats stats;
};

sf_status sf_writer_start(struct sf_writer *writer);
void sf_writer_stop(struct sf_writer *writer);

/* Takes over a malloc'd order whose capture has started. The one before must be finished. */
void sf_writer_submit(struct sf_writer *writer, struct sf_order *order);

/*
 * Drops a snapshot for which the caller found the server away, if the outage allows. The writer
 * must be idle, and not offline already.
 */
bool sf_writer_do_without(struct sf_writer *writer, int64_t step, bool durable, double called_at);

/* SF_PENDING at the timeout. A failure is returned once. */
sf_status sf_writer_wait(struct sf_writer *writer, enum sf_until until, int timeout_ms);

#endif
