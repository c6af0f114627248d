/* Gets a state into staging memory, checked, block by block. One snapshot at a time. */
#pragma once

#include "capture/gpu_capture.h"

struct sf_capture;

sf_status sf_capture_open(struct sf_volume *volume, uint64_t staging_limit, uint64_t spare_limit,
                          struct sf_capture **capture);
void sf_capture_close(struct sf_capture *capture);

/* ---- For the training thread; the first six only between snapshots ---- */

/*
 * If the process uses one GPU, takes its spare and loads the kernels there, before training takes
 * the memory or starts a collective. Other GPUs follow when a plan first has tensors on them.
 */
sf_status sf_capture_open_gpu(struct sf_capture *capture);

/* Opens the plan's devices and starts making its staging memory. */
sf_status sf_capture_prepare(struct sf_capture *capture, const struct sf_plan *plan);
/* For the memory tier, which decides where slots lie and how long they are held. */
struct sf_staging *sf_capture_staging(struct sf_capture *capture);
sf_status sf_capture_digest_ahead(struct sf_capture *capture, const struct sf_streams *streams);
void sf_capture_forget_ahead(struct sf_capture *capture);

/* After SF_OK, a consumer must take every block and then finish. The plan must last until then. */
sf_status sf_capture_start(struct sf_capture *capture, struct sf_plan *plan,
                           const struct sf_streams *streams);

/* As sf_gpu_capture_protect(), for all devices and the host. */
double sf_capture_protect(struct sf_capture *capture, enum sf_protection protection,
                          const struct sf_streams *streams);

/* ---- For the consumer, on any thread ---- */

/* After this, the plan's sources say which are unchanged. */
void sf_capture_await_diff(struct sf_capture *capture);

/* The next block to write, or NULL once all are released. Failed, torn or unstaged ones never come
 * out. */
struct sf_block *sf_capture_next(struct sf_capture *capture);

/* Both take the outcome of the consumer's own work. A failure stops the capture. */
void sf_capture_release(struct sf_capture *capture, struct sf_block *block, sf_status status);
void sf_capture_report(struct sf_capture *capture, sf_status status);

/* Like a release, but the block's slot stays filled, and `holder`'s. */
void sf_capture_hold(struct sf_capture *capture, struct sf_block *block, const void *holder);

/* The first failure, or SF_TORN with the plan's sources marked, or SF_OK. */
sf_status sf_capture_finish(struct sf_capture *capture);

void sf_capture_add_stats(struct sf_capture *capture, struct sf_stats *stats);
