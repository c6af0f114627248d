/* The state of a supervisor, which supervisor.c and try.c share. */
#pragma once

#include "supervisor/ring/ring.h"
#include "supervisor/signals.h"
#include "supervisor/standby.h"
#include "supervisor/supervisor.h"

#define SF_LOOK_SECONDS 0.05

struct sf_try {
    struct sf_ending ending;
    struct sf_entries_view view;
    bool resumption_told, working, frozen;
    bool short_of_machine; /* it began while a replacement was awaited, and none has come */
    double looked_at, sampled_at, dead_since, stopped_elsewhere_at;
    uint64_t earlier_oom_kills;
    pid_t told[SF_RANK_ENTRIES];
};

struct sf_supervisor {
    const struct sf_run_options *options;
    struct sf_shm shm;
    struct sf_signals signals;
    struct sf_supervised job;
    struct sf_standby standby;
    struct sf_machines machines;
    struct sf_ring ring;
    struct sf_restart_policy policy;
    struct sf_hang_watch watch;
    struct sf_try try;
    uint64_t restarts,
        excused_restarts; /* the second are of tries that lacked a machine or the store */
    bool flush_failed, flush_partial;
    bool awaits_store;       /* the latest flush found one away, and it may yet come back */
    double away_since;       /* or 0 if the job has got further since */
    unsigned failed_flushes; /* in a row, each before a restart */
    int stop_signal;         /* once it is set, nothing is restarted */
};

static inline void sf_report(const struct sf_supervisor *self, struct sf_run_event event)
{
    event.restarts = self->restarts;
    self->options->report(self->options, &event);
}

/* Waits up to `seconds` for a signal or for news, and takes in both. Returns whether a signal came.
 */
bool sf_look_around(struct sf_supervisor *self, double seconds);

/* Whether a lost machine has been awaited for as long as it may be. */
bool sf_replacement_is_overdue(const struct sf_supervisor *self);

/*
 * Starts the job, and returns once none of its processes is left, with the try's ending complete.
 * After a success, it first waits for the other machines. `*refusal` is as in
 * sf_supervised_start().
 */
sf_status sf_make_try(struct sf_supervisor *self, int *refusal);
