/* The memory tier's thread: it takes a capture's blocks, and leaves them where they are, as an
 * image. */
#pragma once

#include "capture/capture.h"
#include "save/request.h"
#include "shm/image.h"
#include "store/attempt.h"

struct sf_kept {
    struct sf_image image;
    bool whole;
};

struct sf_keeper {
    /* Set these before opening. They are only read while an order is under way. */
    struct sf_capture *capture;
    const struct sf_attempt *attempt;
    struct sf_names *restless;
    char *meta;

    struct sf_board board;
    struct sf_seat *seat; /* NULL if the job has no supervisor */
    size_t seat_number;
    bool restarted; /* an earlier start of the job had this seat */
    uint32_t ranks;
    struct sf_id own; /* of this job's attempt */
    uint64_t budget_bytes;

    /* The training thread's. Images that must go are first superseded by a durable snapshot. */
    enum { SF_AT_EASE, SF_WANTS_DURABLE, SF_AWAITS_DURABLE } retreat;
    double pressure_checked_at;

    /* The thread's while it has an order, and else the caller's. */
    struct sf_kept images[SF_IMAGES];
    size_t image_count; /* 0 until staging has moved into the room */
    struct sf_kept *filling, *for_writer;

    bool started;
    pthread_t thread;
    struct sf_monitor monitor;
    struct sf_order *order;
    bool off, stopping;
    struct sf_error outcome; /* of the latest durable order's capture */
    uint64_t kept;
    int64_t kept_step;
};

/* With no supervisor, or no `location`, it is off. So it is, with a warning, after a failure. */
void sf_keeper_open(struct sf_keeper *keeper, const char *location, const struct sf_team *team,
                    const struct sf_options *options);

/* The staging_bytes to go by, given the user's. */
uint64_t sf_keeper_staging_limit(const struct sf_keeper *keeper, uint64_t given_bytes);

/* Once the capture is open: shares out the host's memory, for images and for staging alone. */
void sf_keeper_set_budget(struct sf_keeper *keeper, struct sf_neighbours neighbours);

/* The capture must be closed. Images that are no newer than `durable` are freed. */
void sf_keeper_close(struct sf_keeper *keeper, struct sf_id durable);

bool sf_keeper_is_on(struct sf_keeper *keeper);

/* Whether it came to be idle in time. */
bool sf_keeper_wait(struct sf_keeper *keeper, int timeout_ms);

/* ---- These need it to be idle. `writing` says whether a durable order is still under way ---- */

/*
 * Gives memory back if the host is short of it: the images for good, and staging memory until the
 * next snapshot. It may be called at every step, and does nothing unless the keeper is idle.
 */
void sf_keeper_relieve(struct sf_keeper *keeper, bool writing);

/* What a plan's slots must measure, or 0. */
size_t sf_keeper_slot_bytes(struct sf_keeper *keeper);

/* Moves staging into the room, or out of it if the plan does not fit. Returns whether it does. */
bool sf_keeper_settle(struct sf_keeper *keeper, const struct sf_plan *plan, bool writing);

/* Settles, and frees an image for the order. False if there is none. */
bool sf_keeper_admit(struct sf_keeper *keeper, struct sf_order *order, bool writing);

/* For an admitted order whose capture has started. It takes over one that is not durable. */
void sf_keeper_submit(struct sf_keeper *keeper, struct sf_order *order);

/* ---- For any thread ---- */

/* Waits until a durable order's blocks are all in their slots, and returns the judged outcome. */
sf_status sf_keeper_await(struct sf_keeper *keeper, const struct sf_order *order);

void sf_keeper_add_stats(struct sf_keeper *keeper, struct sf_stats *stats);
