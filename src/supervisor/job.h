/*
 * The job: a command and all that descends from it. The command shares the supervisor's process
 * group, so a terminal treats it as if a shell had started it.
 */
#pragma once

#include "supervisor/processes.h"
#include "supervisor/sweeper.h"

#include <signal.h>
#include <sys/resource.h>

struct sf_supervised {
    pid_t command;            /* 0 once it has ended */
    int wait_status;          /* of the command */
    pid_t standby;            /* a child that is no part of the job yet, nor are its own; or 0 */
    struct rlimit open_files; /* the job's limit, since a hub may need more */
    struct sf_sweeper sweeper;
    struct sf_processes bystanders; /* inherited from the shell, such as a log's `tee` */
    struct sf_processes members, earlier;
};

/* Makes this process the parent of all the job's orphans. `variable` is for the sweeper. */
sf_status sf_supervised_open(struct sf_supervised *job, const char *variable);

struct sf_launch {
    char *const *words;
    sigset_t mask;
    char *settings[2]; /* NAME=VALUE for its environment, or NULL */
    int inherited;     /* a descriptor that stays open in it, or 0 for none */
};

/* Sets `*pid`, and sets `*refusal` to the errno if the system refuses to execute the command. */
sf_status sf_supervised_start(const struct sf_supervised *job, const struct sf_launch *launch,
                              pid_t *pid, int *refusal);

/* Collects the children that have ended. */
void sf_supervised_reap(struct sf_supervised *job);

/* Whether the job has computed or moved data since the last call, which was `seconds` ago. */
bool sf_supervised_worked(struct sf_supervised *job, double seconds);

/* Whether that call found a process in the stopped state. */
bool sf_supervised_was_frozen(const struct sf_supervised *job);

/* Sends `signal`, which may be 0, to every process. Returns whether all ended in time. */
bool sf_supervised_ask_to_end(struct sf_supervised *job, int signal, double seconds);

/* Returns once no process is left, and fails if one cannot be killed. */
sf_status sf_supervised_kill(struct sf_supervised *job);

void sf_supervised_close(struct sf_supervised *job);
