/*
 * The warm standby: the job's own command, started ahead of time, and held inside Python's start-up
 * once it has made the imports that the running try recorded. python/stillframe/_standby is the
 * other half, and gets in as `sitecustomize`.
 */
#pragma once

#include "shm/shm.h"
#include "supervisor/job.h"

struct sf_standby {
    char *const *words;
    sigset_t mask;
    char folder[PATH_MAX]; /* of the other half; "" if the job is not to load it */
    int records;           /* a memfd that the job's processes append to */
    int notes[2];          /* a pipe, with a note for each reason that a start was cold */
    int wake;              /* a pipe to the parked command, or -1 */
    bool parked;           /* in this try, whatever has become of it since */
    bool lowered;          /* its priority is */
    double checked_at;
    const char *why_cold; /* if none is parked */
    char note[512];
};

void sf_standby_open(struct sf_standby *standby, char *const *words, const sigset_t *mask,
                     bool wanted);

/* Starts the job's command, by waking the standby if there is one. */
sf_status sf_standby_start_job(struct sf_standby *standby, struct sf_supervised *job, int *refusal);

/* At each look: parks one once the ranks have `all_stepped`, and gives it up if memory is short. */
void sf_standby_tend(struct sf_standby *standby, struct sf_supervised *job,
                     const struct sf_shm *shm, bool all_stepped);

/* After a try, which may have `stepped`. NULL if a standby is parked, or none is wanted. */
const char *sf_standby_why_cold(const struct sf_standby *standby, const struct sf_supervised *job,
                                bool stepped);

/* The next of the job's own reasons for a cold start that differs from the last, or NULL. */
const char *sf_standby_next_note(struct sf_standby *standby);

void sf_standby_close(struct sf_standby *standby, struct sf_supervised *job);
