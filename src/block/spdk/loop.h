/* A thread that hosts an SPDK thread. It polls while there is work, and otherwise sleeps. */
#pragma once

#include "base/system.h"
#include "block/spdk_module.h"

struct sf_loop {
    pthread_t thread;
    struct sf_monitor monitor;
    struct sf_spdk_task *first, **end;
    bool stopping;
    size_t in_flight; /* what only polling will finish; for the loop's thread alone */
};

sf_status sf_loop_start(struct sf_loop *loop, const char *name);
void sf_loop_stop(struct sf_loop *loop);

/* Tasks run one at a time, in order. */
void sf_loop_post(struct sf_loop *loop, struct sf_spdk_task *task);

/* Runs `function` as a task, and waits for it. */
sf_status sf_loop_call(struct sf_loop *loop, sf_status (*function)(void *context), void *context);

/* The rest is for tasks. */

/* Gives the loop its SPDK thread, which it keeps until it stops. */
sf_status sf_loop_enter_spdk(const char *name);

struct sf_outcome {
    bool known;
    int result;
};

/* A callback for SPDK, whose context is an outcome. */
void sf_outcome_set(void *outcome, int result);

/* Polls until the result is known. */
int sf_outcome_await(const struct sf_outcome *outcome);
