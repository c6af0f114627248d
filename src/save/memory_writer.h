/*
 * The memory writer keeps snapshots in the supervisor's shared memory, where they outlive the job.
 * Its thread takes a capture's blocks, leaves them in their slots, and publishes them as an image.
 */
#pragma once

#include "capture/capture.h"
#include "save/image_source.h"
#include "save/request.h"
#include "shm/image.h"
#include "shm/rank.h"
#include "store/attempt.h"

struct sf_kept_image {
    struct sf_image image;
    bool whole;
};

struct sf_memory_writer {
    /* The caller sets these four before sf_memory_writer_open(). */
    struct sf_capture *capture;
    const struct sf_attempt *attempt;
    struct sf_shm_rank *rank;
    uint32_t ranks;

    /* The training thread's. Before images are given up, a durable snapshot takes their place. */
    enum { SF_NO_PRESSURE, SF_WANTS_DURABLE, SF_AWAITS_DURABLE } pressure;
    double pressure_checked_at;
    struct sf_id own; /* the id of this job's attempt */
    uint64_t budget_bytes;

    /* These are the thread's while it has a request, and otherwise the caller's. */
    struct sf_kept_image images[SF_IMAGES];
    size_t image_count; /* 0 until staging has moved into the arena */
    struct sf_kept_image *filling, *for_writer;
    struct sf_image_source source; /* the store's writer reads `for_writer` through this */

    bool started;
    pthread_t thread;
    struct sf_monitor monitor; /* guards the rest */
    struct sf_save_request *request;
    bool off, stopping;
    uint64_t kept;
    int64_t kept_step;
};

/* Call this first, so that the memory writer can be closed. It leaves it off. */
void sf_memory_writer_init(struct sf_memory_writer *self);

/* Shares the host's memory out between the ranks, and starts the thread if the supervisor wants
 * images. */
void sf_memory_writer_open(struct sf_memory_writer *self, struct sf_neighbours neighbours);

/* Close the capture first. The images are freed, unless one is newer than `durable`. */
void sf_memory_writer_close(struct sf_memory_writer *self, struct sf_id durable);

/* Turns it off, with a warning that gives this thread's failure as the cause. */
void sf_memory_writer_give_up(struct sf_memory_writer *self);
void sf_memory_writer_turn_off(struct sf_memory_writer *self);
bool sf_memory_writer_is_on(struct sf_memory_writer *self);

/* Returns whether it became idle in time. */
bool sf_memory_writer_wait(struct sf_memory_writer *self, int timeout_ms);

void sf_memory_writer_add_stats(struct sf_memory_writer *self, struct sf_stats *stats);

/*
 * For an admitted request whose capture has started. It frees a request that is not durable. One
 * that is durable gets the image as its block source, and goes on to the store's writer.
 */
void sf_memory_writer_submit(struct sf_memory_writer *self, struct sf_save_request *request);

/* ---- arena.c, for the training thread. `writing` is whether a durable request is under way ----
 */

/*
 * If the host is short of memory, gives up the images for good, or staging memory until the next
 * snapshot. It may be called at every step. The other functions need the thread to be idle.
 */
void sf_arena_relieve(struct sf_memory_writer *self, bool writing);

/* Tells the supervisor that this rank takes no part in copies. Any thread may call it. */
void sf_arena_leave_ring(struct sf_memory_writer *self, uint64_t lacking_bytes);

/* The size that a plan's slots must have, or 0 if any will do. */
size_t sf_arena_slot_bytes(struct sf_memory_writer *self);

/* Moves staging into the arena, or out of it if the plan does not fit. Returns whether it fits. */
bool sf_arena_fit(struct sf_memory_writer *self, const struct sf_plan *plan, bool writing);

/* Does the same, and frees an image for the request. Returns false if none can be freed. */
bool sf_arena_admit(struct sf_memory_writer *self, const struct sf_save_request *request,
                    bool writing);
