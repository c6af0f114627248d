/*
 * What the ranks' entries in shared memory say about the job. The job wrote them, so no process id
 * in them is trusted.
 */
#pragma once

#include "shm/shm.h"

#include <sys/types.h>

struct sf_rank {
    pid_t pid; /* 0 for none */
    uint32_t number;
};

struct sf_entries_view {
    uint64_t beats;      /* of all entries */
    bool training;       /* a checkpointer that has stepped is open and alive */
    bool starting;       /* one is open and has yet to step */
    bool waiting;        /* one waits for its store, which has time limits of its own */
    bool superseded;     /* one has found that a later job has its run */
    bool stop_failed;    /* one's last snapshot is not durable */
    int stopped_by;      /* the signal for which one has taken that, or 0 */
    struct sf_rank dead; /* one that died without closing, or failed while others train */
};

struct sf_entries_view sf_entries_look(const struct sf_shm *shm);

/* A rank whose process is in that state of struct sf_process. */
struct sf_rank sf_entries_find_in_state(const struct sf_shm *shm, char state);

/*
 * Signals each living process that has stepped and is not yet in `told`, which has a place for each
 * entry. Returns whether there is any such process, told before or now.
 */
bool sf_entries_signal(const struct sf_shm *shm, int signal, pid_t *told);
