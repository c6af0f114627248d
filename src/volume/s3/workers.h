/* The threads that move a volume's bytes, each over a connection of its own. */
#pragma once

#include "base/system.h"

enum { SF_S3_MAX_WORKERS = 64 };

struct sf_s3_task {
    void (*run)(struct sf_s3_task *task);
    struct sf_s3_task *next;
};

struct sf_s3_workers {
    struct sf_monitor monitor;
    struct sf_s3_task *first, *last;
    size_t queued, idle, count, most;
    bool stopping;
    pthread_t threads[SF_S3_MAX_WORKERS];
};

/* Threads start as they are needed, up to `most`. */
void sf_s3_workers_open(struct sf_s3_workers *workers, size_t most);
void sf_s3_workers_close(struct sf_s3_workers *workers);

/* It fails only if there is no thread, and none can be started. */
sf_status sf_s3_workers_add(struct sf_s3_workers *workers, struct sf_s3_task *task);
