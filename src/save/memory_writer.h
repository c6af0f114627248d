/* The memory tier's thread: it takes a capture's blocks, and leaves them where they are, as an
 * image. */
#pragma once

#include "capture/capture.h"
#include "save/request.h"
#include "shm/image.h"
#include "store/attempt.h"

struct sf_kept_image {
    struct sf_image image;
    bool whole;
};

struct sf_memory_writer {
    /* Set these before opening. They are only read while an order is under way. */
    struct sf_capture *capture;
    const struct sf_attempt *attempt;
    struct sf_tensor_set *unstable;
    char *meta;

    struct sf_shm shm;
    struct sf_rank_entry *entry; /* NULL if the job has no supervisor */
    size_t entry_number;
    bool restarted; /* an earlier start of the job had this seat */
    uint32_t ranks;
    struct sf_id own; /* of this job's attempt */
    uint64_t budget_bytes;

    /* The training thread's. Images that must go are first superseded by a durable snapshot. */
    enum { SF_NO_PRESSURE, SF_WANTS_DURABLE, SF_AWAITS_DURABLE } pressure;
    double pressure_checked_at;

    /* The thread's while it has an order, and else the caller's. */
    struct sf_kept_image images[SF_IMAGES];
    size_t image_count; /* 0 until staging has moved into the room */
    struct sf_kept_image *filling, *for_writer;

    bool started;
    pthread_t thread;
    struct sf_monitor monitor;
    struct sf_save_request *request;
    bool off, stopping;
    struct sf_error outcome; /* of the latest durable order's capture */
    uint64_t kept;
    int64_t kept_step;
};

/* With no supervisor, or no `location`, it is off. So it is, with a warning, after a failure. */
void sf_memory_writer_open(struct sf_memory_writer *memory_writer, const char *location,
                           const struct sf_team *team, const struct sf_options *options);

/* The staging_bytes to go by, given the user's. */
uint64_t sf_memory_writer_staging_limit(const struct sf_memory_writer *memory_writer,
                                        uint64_t given_bytes);

/* Once the capture is open: shares out the host's memory, for images and for staging alone. */
void sf_memory_writer_set_budget(struct sf_memory_writer *memory_writer,
                                 struct sf_neighbours neighbours);

/* The capture must be closed. Images that are no newer than `durable` are freed. */
void sf_memory_writer_close(struct sf_memory_writer *memory_writer, struct sf_id durable);

bool sf_memory_writer_is_on(struct sf_memory_writer *memory_writer);

/* Whether it came to be idle in time. */
bool sf_memory_writer_wait(struct sf_memory_writer *memory_writer, int timeout_ms);

/* ---- These need it to be idle. `writing` says whether a durable order is still under way ---- */

/*
 * Gives memory back if the host is short of it: the images for good, and staging memory until the
 * next snapshot. It may be called at every step, and does nothing unless the keeper is idle.
 */
void sf_memory_writer_relieve(struct sf_memory_writer *memory_writer, bool writing);

/* What a plan's slots must measure, or 0. */
size_t sf_memory_writer_slot_bytes(struct sf_memory_writer *memory_writer);

/* Moves staging into the room, or out of it if the plan does not fit. Returns whether it does. */
bool sf_memory_writer_fit(struct sf_memory_writer *memory_writer, const struct sf_plan *plan,
                          bool writing);

/* Settles, and frees an image for the order. False if there is none. */
bool sf_memory_writer_admit(struct sf_memory_writer *memory_writer, struct sf_save_request *request,
                            bool writing);

/* For an admitted order whose capture has started. It takes over one that is not durable. */
void sf_memory_writer_submit(struct sf_memory_writer *memory_writer,
                             struct sf_save_request *request);

/* ---- For any thread ---- */

/* Waits until a durable order's blocks are all in their slots, and returns the judged outcome. */
sf_status sf_memory_writer_await(struct sf_memory_writer *memory_writer,
                                 const struct sf_save_request *request);

void sf_memory_writer_add_stats(struct sf_memory_writer *memory_writer, struct sf_stats *stats);
