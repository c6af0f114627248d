/*
 * Calls that run on worker threads, so that their callers can give up on them.
 *
 * A call that is given up is abandoned: it goes on in the kernel, and uses only memory of its own.
 * No other starts until all of those have ended, so none can overtake it. A commit that is sealed
 * late thus never lands after its data has been cleared away.
 *
 *   calls.c       the workers, and the thread that gives up
 *   operations.c  the volume's functions, as such calls
 */
#pragma once

#include "volume/volume.h"

struct sf_calls;

enum sf_mount_call_kind {
    SF_MOUNT_WORK,
    SF_MOUNT_SYNC,     /* may keep the whole mount busy for as long as its bytes take */
    SF_MOUNT_QUESTION, /* its answer shows that the mount lives, but not that any work moves */
    SF_MOUNT_TRANSFER, /* started in order, one at a time; it ends with sf_call_end() */
    SF_MOUNT_CLEANUP   /* is never dropped, and is left to run later if the mount hangs */
};

/* The start of a malloc'd block, which is freed after release(). */
struct sf_mount_call {
    enum sf_mount_call_kind kind;
    uint64_t bytes; /* that it may have to move */
    sf_status (*run)(struct sf_mount_call *call);
    /* May be NULL. Frees what it holds, on a worker if it has run and was `abandoned`. */
    void (*release)(struct sf_mount_call *call);
    /* May be NULL. Runs under the lock as it is abandoned. False if its owner must wait for it. */
    bool (*let_go)(struct sf_mount_call *call);
    /* For a transfer: its owner's, which is completed once. */
    struct sf_io *io;

    /* Under the lock. */
    struct sf_calls *calls;
    struct sf_mount_call *next;
    bool started, abandoned;
    struct sf_call_waiter *waiter;
};

/* `path` is where to ask whether the mount still answers. */
sf_status sf_calls_open(const char *path, struct sf_calls **calls);

/* For once the volume is open, and knows its absolute path. */
void sf_calls_move(struct sf_calls *calls, const char *path);

/* If calls still hang, the threads end and free it after the last. */
void sf_calls_close(struct sf_calls *calls);

/* SF_UNREACHABLE while any call is abandoned. If `patient`, it first waits for the timeout. */
sf_status sf_calls_check(struct sf_calls *calls, bool patient);

/*
 * Runs the call and waits. With `kept`, the caller takes its results and frees it. Without, the
 * call was given up, and is no longer the caller's.
 */
sf_status sf_call_run(struct sf_calls *calls, struct sf_mount_call *call, bool *kept);

/* Queues a transfer. Its run() starts it, and uses the call no more after that. */
void sf_call_submit(struct sf_calls *calls, struct sf_mount_call *call);

/* Ends a transfer. Unless it was given up, `deliver` first hands over its bytes. */
void sf_call_end(struct sf_mount_call *call, sf_status status,
                 void (*deliver)(struct sf_mount_call *call));
