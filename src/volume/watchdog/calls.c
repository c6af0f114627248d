/* The workers that run calls, and the thread that gives up on them. */
#include "volume/watchdog/calls.h"

#include "base/environment.h"
#include "base/log.h"
#include "base/util.h"

#include <limits.h>
#include <sys/statvfs.h>

enum { DEFAULT_TIMEOUT_SECONDS = 60, MAX_TIMEOUT_SECONDS = 86400, MAX_WORKERS = 8 };

/* Time is counted in ticks, so that a process which was suspended does not blame the mount. */
enum { TICKS_IN_TIMEOUT = 8, TICKS_BEFORE_PROBE = 2 };

/* A mount that answers but finishes nothing gets as long as a server whose drive is stuck. */
enum { TIMEOUTS_WHILE_ANSWERING = 15 };

/* The slowest that a large call is believed to move, on a mount that is silent or that answers. */
#define SILENT_BYTES_PER_SECOND (16.0 * SF_MIB)
#define ANSWERING_BYTES_PER_SECOND (1.0 * SF_MIB)

struct sf_call_waiter {
    pthread_cond_t ended;
    bool done, kept;
    struct sf_error error;
};

struct sf_calls {
    char path[PATH_MAX];
    double timeout_seconds;

    struct sf_monitor monitor; /* signalled only for the end of a hang, and for stopping */
    pthread_cond_t wanted;
    pthread_t watcher, workers[MAX_WORKERS];
    size_t worker_count, idle_workers;
    struct sf_mount_call *queued, **queue_end, *running;
    size_t abandoned_count;
    bool submitting, warned, stopping, detached;
    uint64_t stuck_ticks, silent_ticks; /* since any work ended, and since any answer */
    double hung_since;
};

/* ---- The caller holds the lock ---- */

static void *work(void *context);

static void unlink_call(struct sf_calls *self, struct sf_mount_call *call)
{
    struct sf_mount_call **link = call->started ? &self->running : &self->queued;
    while (*link && *link != call)
        link = &(*link)->next;
    *link = call->next;
    if (!call->started && !call->next)
        self->queue_end = link;
}

static struct sf_mount_call *next_call(const struct sf_calls *self)
{
    if (self->abandoned_count > 0 && self->running)
        return NULL;
    struct sf_mount_call *call = self->queued;
    while (call && call->kind == SF_MOUNT_TRANSFER && self->submitting)
        call = call->next;
    return call;
}

static sf_status add_worker(struct sf_calls *self)
{
    SF_TRY(sf_thread_start(&self->workers[self->worker_count], "sf-mount", work, self));
    self->worker_count++;
    self->idle_workers++;
    return SF_OK;
}

/* If no further thread can be started, the call waits for one of those that there are. */
static void wake_worker(struct sf_calls *self)
{
    if (!next_call(self))
        return;
    if (self->idle_workers > 0)
        pthread_cond_signal(&self->wanted);
    else if (self->worker_count < MAX_WORKERS && !self->stopping)
        (void)add_worker(self);
}

static void enqueue(struct sf_calls *self, struct sf_mount_call *call)
{
    call->calls = self;
    *self->queue_end = call;
    self->queue_end = &call->next;
    wake_worker(self);
}

static sf_status fail_as_hung(const struct sf_calls *self)
{
    return sf_fail(SF_UNREACHABLE,
                   "the file system of %s has hung for %.0f s. Check its mount and the server or "
                   "drive behind it, or raise STILLFRAME_TIMEOUT",
                   self->path, sf_now_seconds() - self->hung_since);
}

static void wake_waiter(struct sf_mount_call *call, sf_status status, bool kept)
{
    struct sf_call_waiter *waiter = call->waiter;
    call->waiter = NULL;
    if (!waiter)
        return;
    sf_error_keep(&waiter->error, status);
    waiter->done = true;
    waiter->kept = kept;
    pthread_cond_signal(&waiter->ended);
}

/* Takes a call that has ended off the books. */
static void retire(struct sf_calls *self, struct sf_mount_call *call, bool answered)
{
    unlink_call(self, call);
    if (answered)
        self->silent_ticks = 0;
    if (call->kind != SF_MOUNT_QUESTION || (!self->running && !self->queued)) {
        self->stuck_ticks = self->silent_ticks = 0;
        self->warned = false;
    }
    if ((call->abandoned && --self->abandoned_count == 0) || self->stopping)
        sf_notify(&self->monitor);
}

/* ---- Workers ---- */

static void free_call(struct sf_mount_call *call)
{
    if (call->release)
        call->release(call);
    free(call);
}

/* The caller holds the lock, which this lets go of meanwhile. */
static void carry_out(struct sf_calls *self, struct sf_mount_call *call)
{
    bool transfer = call->kind == SF_MOUNT_TRANSFER;
    self->submitting |= transfer;
    wake_worker(self);
    sf_unlock(&self->monitor);
    sf_status status = call->run(call);
    sf_lock(&self->monitor);
    if (transfer) {
        self->submitting = false;
        return;
    }
    if (call->waiter) {
        retire(self, call, true);
        wake_waiter(call, status, true);
        return;
    }
    /* What it has made, such as an unsealed file, goes before any other call may run. */
    sf_unlock(&self->monitor);
    if (call->release)
        call->release(call);
    sf_lock(&self->monitor);
    retire(self, call, status == SF_OK);
    free(call);
}

static void *work(void *context)
{
    struct sf_calls *self = context;
    sf_lock(&self->monitor);
    while (!self->stopping || self->queued || self->running) {
        struct sf_mount_call *call = next_call(self);
        if (!call) {
            pthread_cond_wait(&self->wanted, &self->monitor.mutex);
            continue;
        }
        unlink_call(self, call);
        call->started = true;
        call->next = self->running;
        self->running = call;
        self->idle_workers--;
        carry_out(self, call);
        self->idle_workers++;
    }
    sf_unlock(&self->monitor);
    return NULL;
}

void sf_call_end(struct sf_mount_call *call, sf_status status,
                 void (*deliver)(struct sf_mount_call *call))
{
    struct sf_calls *self = call->calls;
    sf_lock(&self->monitor);
    struct sf_io *io = call->io;
    retire(self, call, true);
    if (call->abandoned)
        pthread_cond_signal(&self->wanted);
    sf_unlock(&self->monitor);
    if (io && status == SF_OK)
        deliver(call);
    free_call(call);
    if (io)
        io->done(io, status);
}

/* ---- Giving up ---- */

static void abandon(struct sf_calls *self, struct sf_mount_call *call)
{
    self->abandoned_count += !call->abandoned;
    call->abandoned = true;
}

/* The caller holds the lock, which this lets go of meanwhile. */
static void give_up(struct sf_calls *self)
{
    struct sf_io *failed = NULL;
    sf_status status = fail_as_hung(self);
    for (struct sf_mount_call *call = self->queued, *next; call; call = next) {
        next = call->next;
        wake_waiter(call, status, false);
        if (call->kind == SF_MOUNT_CLEANUP) {
            abandon(self, call);
            continue;
        }
        if (call->io) {
            call->io->next = failed;
            failed = call->io;
        }
        unlink_call(self, call);
        free_call(call);
    }
    for (struct sf_mount_call *call = self->running; call; call = call->next) {
        abandon(self, call);
        wake_waiter(call, status, false);
        bool loose = !call->let_go || call->let_go(call);
        if (call->io && loose) {
            call->io->next = failed;
            failed = call->io;
            call->io = NULL;
        } else if (call->io) {
            sf_warn_once("%s. A read from it cannot be called off, and waits", sf_error_message());
        }
    }
    struct sf_error error = {0};
    sf_error_keep(&error, status);
    sf_unlock(&self->monitor);
    for (struct sf_io *next; failed; failed = next) {
        next = failed->next;
        failed->done(failed, sf_error_raise(&error));
    }
    sf_lock(&self->monitor);
}

struct probe {
    struct sf_mount_call base;
    char path[PATH_MAX];
};

/* Network and FUSE file systems ask their servers for this, and keep no answer for long. */
static sf_status run_probe(struct sf_mount_call *call)
{
    struct statvfs unused;
    return statvfs(((struct probe *)call)->path, &unused) == 0 ? SF_OK : SF_IO;
}

static bool is_probing(const struct sf_mount_call *call)
{
    while (call && call->run != run_probe)
        call = call->next;
    return call;
}

static void start_probe(struct sf_calls *self)
{
    struct probe *probe = is_probing(self->running) || is_probing(self->queued)
                              ? NULL
                              : sf_allocate(1, sizeof *probe);
    if (!probe)
        return;
    probe->base = (struct sf_mount_call){.kind = SF_MOUNT_QUESTION, .run = run_probe};
    memcpy(probe->path, self->path, sizeof probe->path);
    enqueue(self, &probe->base);
}

static void tick(struct sf_calls *self)
{
    if (self->abandoned_count > 0 || (!self->running && !self->queued))
        return;
    double tick_seconds = self->timeout_seconds / TICKS_IN_TIMEOUT;
    double silent = (double)self->silent_ticks++ * tick_seconds;
    double stuck = (double)self->stuck_ticks++ * tick_seconds;
    double bytes = 0, syncing_bytes = 0;
    for (const struct sf_mount_call *call = self->running; call; call = call->next) {
        bytes += (double)call->bytes;
        syncing_bytes += call->kind == SF_MOUNT_SYNC ? (double)call->bytes : 0;
    }
    double limit = self->timeout_seconds + syncing_bytes / SILENT_BYTES_PER_SECOND;
    if (silent >= limit || stuck >= TIMEOUTS_WHILE_ANSWERING * self->timeout_seconds +
                                        bytes / ANSWERING_BYTES_PER_SECOND) {
        self->hung_since = sf_now_seconds() - stuck;
        give_up(self);
        return;
    }
    if (!self->warned && (stuck >= limit || silent > 2 * self->timeout_seconds)) {
        self->warned = true;
        sf_warn("the file system of %s has finished nothing for %.0f s. It may be slow or stuck; "
                "still waiting",
                self->path, stuck);
    }
    if (self->stuck_ticks >= TICKS_BEFORE_PROBE)
        start_probe(self);
}

static void free_calls(struct sf_calls *self)
{
    pthread_cond_destroy(&self->wanted);
    sf_monitor_destroy(&self->monitor);
    free(self);
}

static void *watch(void *context)
{
    struct sf_calls *self = context;
    sf_lock(&self->monitor);
    while (!self->stopping || self->queued || self->running)
        if (!sf_await_until(&self->monitor,
                            sf_now_seconds() + self->timeout_seconds / TICKS_IN_TIMEOUT) &&
            !self->stopping)
            tick(self);
    pthread_cond_broadcast(&self->wanted);
    bool detached = self->detached;
    sf_unlock(&self->monitor);
    sf_threads_join(self->workers, self->worker_count);
    if (detached)
        free_calls(self);
    return NULL;
}

/* ---- Callers ---- */

sf_status sf_calls_open(const char *path, struct sf_calls **calls)
{
    uint64_t timeout = DEFAULT_TIMEOUT_SECONDS;
    SF_TRY(sf_seconds_from_environment("STILLFRAME_TIMEOUT", 1, MAX_TIMEOUT_SECONDS, &timeout));
    struct sf_calls *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    snprintf(self->path, sizeof self->path, "%s", path);
    self->timeout_seconds = (double)timeout;
    self->queue_end = &self->queued;
    sf_monitor_init(&self->monitor);
    pthread_cond_init(&self->wanted, NULL);
    sf_status status = sf_thread_start(&self->watcher, "sf-watchdog", watch, self);
    if (status != SF_OK) {
        free_calls(self);
        return status;
    }
    sf_lock(&self->monitor);
    status = add_worker(self);
    sf_unlock(&self->monitor);
    if (status == SF_OK)
        *calls = self;
    else
        sf_calls_close(self);
    return status;
}

void sf_calls_move(struct sf_calls *self, const char *path)
{
    sf_lock(&self->monitor);
    snprintf(self->path, sizeof self->path, "%s", path);
    sf_unlock(&self->monitor);
}

void sf_calls_close(struct sf_calls *self)
{
    sf_lock(&self->monitor);
    pthread_t watcher = self->watcher;
    bool detached = self->detached = self->queued || self->running;
    self->stopping = true;
    sf_notify_and_unlock(&self->monitor);
    if (detached) {
        pthread_detach(watcher);
    } else {
        pthread_join(watcher, NULL);
        free_calls(self);
    }
}

sf_status sf_calls_check(struct sf_calls *self, bool patient)
{
    sf_lock(&self->monitor);
    double deadline = patient ? sf_now_seconds() + self->timeout_seconds : 0;
    while (self->abandoned_count > 0 && sf_await_until(&self->monitor, deadline))
        continue;
    sf_status status = self->abandoned_count > 0 ? fail_as_hung(self) : SF_OK;
    sf_unlock(&self->monitor);
    return status;
}

sf_status sf_call_run(struct sf_calls *self, struct sf_mount_call *call, bool *kept)
{
    struct sf_call_waiter waiter = {0};
    sf_lock(&self->monitor);
    if (self->abandoned_count > 0) {
        sf_status status = fail_as_hung(self);
        *kept = call->kind != SF_MOUNT_CLEANUP;
        if (!*kept) {
            abandon(self, call);
            enqueue(self, call);
        }
        sf_unlock(&self->monitor);
        return status;
    }
    pthread_cond_init(&waiter.ended, NULL);
    call->waiter = &waiter;
    enqueue(self, call);
    while (!waiter.done)
        pthread_cond_wait(&waiter.ended, &self->monitor.mutex);
    sf_unlock(&self->monitor);
    pthread_cond_destroy(&waiter.ended);
    *kept = waiter.kept;
    return sf_error_raise(&waiter.error);
}

void sf_call_submit(struct sf_calls *self, struct sf_mount_call *call)
{
    sf_lock(&self->monitor);
    sf_status status = self->abandoned_count > 0 ? fail_as_hung(self) : SF_OK;
    if (status == SF_OK)
        enqueue(self, call);
    sf_unlock(&self->monitor);
    if (status == SF_OK)
        return;
    struct sf_io *io = call->io;
    free_call(call);
    io->done(io, status);
}
