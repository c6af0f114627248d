/* One GPU's share of a capture: its digests, its drain thread and its fence. */
#pragma once

#include "capture/pipeline.h"
#include "device/spare.h"
#include "device/task_list.h"

struct sf_gpu_capture {
    struct sf_pipeline *pipeline;
    struct sf_device *device;
    struct sf_spare spare;
    pthread_t thread;

    /* Each chunk has one task, the stable ones last. They stay for the next snapshot. */
    struct sf_task_list list;
    size_t task_count, unstable_tasks, first_chunk;
    void *digested; /* an event */
    bool ahead;
    void *ahead_stream;

    struct sf_task_list checks; /* the drain thread's */

    struct sf_snapshot *snapshot;
    struct sf_block *blocks;
    size_t block_count, unstable_blocks;

    /* The pipeline's lock guards the rest. */
    size_t taken, drained;
    bool busy, diffed;
    bool held; /* the drain waits until the call has chosen what goes to the spare */
    uint64_t spare_peak_bytes;
    /* The spare that would have held all of the latest snapshot, and the wait for want of it. */
    uint64_t wanted_bytes;
    double waited_seconds;
};

enum sf_protection {
    SF_PROTECT_UNSTABLE,   /* at a step: what the forward pass may change */
    SF_PROTECT_STABLE,     /* at the fence: the rest, for free while the GPU has other work */
    SF_PROTECT_BY_WAITING, /* the same, with no kernel that could touch freed memory */
    SF_PROTECT_ALL         /* at a save: everything, at once, against every stream */
};

/* These are for the training thread, which does not hold the pipeline's lock. */
sf_status sf_gpu_capture_open(struct sf_pipeline *pipeline, int ordinal, uint64_t spare_limit,
                              struct sf_gpu_capture **gpu);

/* Queues a kernel on some of the GPU's tasks, and records `event` after it. */
sf_status sf_gpu_capture_launch(struct sf_gpu_capture *gpu, void *stream, enum sf_kernel kernel,
                                size_t first_task, size_t end_task, void **event);

/* Digests the previous snapshot's stable chunks. sf_gpu_capture_digest() uses that if they still
 * match. */
sf_status sf_gpu_capture_digest_ahead(struct sf_gpu_capture *gpu, void *stream);
void sf_gpu_capture_forget_ahead(struct sf_gpu_capture *gpu);

/* Queues the digests of this device's blocks. sf_gpu_capture_start() then hands them to the thread.
 */
sf_status sf_gpu_capture_digest(struct sf_gpu_capture *gpu, struct sf_snapshot *snapshot,
                                void *stream);

/*
 * After this, work queued on `stream` may change the tensors concerned. Returns the seconds that it
 * took once the GPU had run out of work: waiting before then costs training nothing.
 */
double sf_gpu_capture_protect(struct sf_gpu_capture *gpu, enum sf_protection protection,
                              void *stream);

/* The caller sets the pipeline's `stopping` first. */
void sf_gpu_capture_close(struct sf_gpu_capture *gpu);

/* The caller holds the lock. */
void sf_gpu_capture_start(struct sf_gpu_capture *gpu);

/* The drain thread. */
void *sf_drain_run(void *context);

/* For the drain thread, without the lock: readies all the blocks of one spare area for a NIC. */
sf_status sf_gpudirect_prepare(struct sf_gpu_capture *gpu, size_t first, size_t end, bool *torn);
