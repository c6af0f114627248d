/*
 * A small process that ends the job if the supervisor is killed. By then the job's processes have
 * another parent, so it knows them by a variable that they inherited.
 */
#pragma once

#include "base/error.h"

#include <sys/types.h>

struct sf_sweeper {
    pid_t pid;    /* 0 if there is none */
    int lifeline; /* the pipe that closes when the supervisor dies */
};

/* `variable` is set in this process's environment, to a value that no other job has. */
sf_status sf_sweeper_start(struct sf_sweeper *sweeper, const char *variable);

/* Lets it sweep, and waits for it. */
void sf_sweeper_stop(struct sf_sweeper *sweeper);
