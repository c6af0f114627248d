/* The capture copies one snapshot at a time into staging memory, and checks each block. */
#pragma once

#include "capture/block_source.h"
#include "capture/gpu_capture.h"

struct sf_capture;

sf_status sf_capture_open(struct sf_volume *volume, uint64_t staging_limit, uint64_t spare_limit,
                          struct sf_capture **capture);
void sf_capture_close(struct sf_capture *capture);

/* ---- For the training thread, between snapshots ---- */

/*
 * If the process uses one GPU, takes its spare and loads the kernels there, before training takes
 * the memory or starts a collective. Other GPUs follow when a plan first has tensors on them.
 */
sf_status sf_capture_open_gpu(struct sf_capture *capture);

/* Opens the plan's devices and starts making its staging memory. */
sf_status sf_capture_prepare(struct sf_capture *capture, const struct sf_plan *plan);

bool sf_capture_has_gpu(const struct sf_capture *capture);

/* Whether the staging memory of the latest plan is still being made. */
bool sf_capture_is_preparing(struct sf_capture *capture);

/* For the memory writer, which decides where slots lie and how long they are held. */
struct sf_staging *sf_capture_staging(struct sf_capture *capture);

/* The tensors that were called stable, and have been caught changing before the fence. */
struct sf_tensor_set *sf_capture_unstable(struct sf_capture *capture);

/* As sf_gpu_capture_digest_ahead() and sf_gpu_capture_forget_ahead(), for every GPU. */
sf_status sf_capture_digest_ahead(struct sf_capture *capture, const struct sf_streams *streams);
void sf_capture_forget_ahead(struct sf_capture *capture);

/* After SF_OK, a writer must finish the block source. The snapshot must last until then. */
sf_status sf_capture_start(struct sf_capture *capture, struct sf_snapshot *snapshot,
                           const struct sf_streams *streams);

/* ---- While a snapshot is under way ---- */

/* For the training thread. As sf_gpu_capture_protect(), for every GPU and the host. */
double sf_capture_protect(struct sf_capture *capture, enum sf_protection protection,
                          const struct sf_streams *streams);

struct sf_block_source *sf_capture_blocks(struct sf_capture *capture);

/* Releases a block, but leaves its slot filled, and held by `holder`. */
void sf_capture_hold(struct sf_capture *capture, struct sf_block *block, const void *holder);

/* Any thread may call these two. A `status` other than SF_OK fails the snapshot. */
void sf_capture_report(struct sf_capture *capture, sf_status status);
void sf_capture_add_stats(struct sf_capture *capture, struct sf_stats *stats);
