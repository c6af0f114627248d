/* Runs a fetch on a thread of its own, so that the watcher is called even if the store stalls. */
#include "restore/watch.h"

#include "base/system.h"

#define CALL_SECONDS 0.05

static _Thread_local sf_watcher watcher;
static _Thread_local void *watcher_context;

void sf_watch_reads(sf_watcher watch, void *context)
{
    watcher = watch;
    watcher_context = context;
}

struct watching {
    struct sf_fetch fetch; /* the caller's, with the hooks below */
    const struct sf_fetch *given;
    uint64_t total_bytes; /* of the targets */
    double stored_bytes;  /* that those take in the store */
    struct sf_monitor monitor;
    uint64_t read_bytes;
    size_t delivering;
    bool cancelled, ended;
    struct sf_error error;
};

static sf_status fail_cancelled(void)
{
    return sf_fail(SF_CANCELLED, "it was cancelled, and the tensors may be partly filled");
}

static sf_status deliver(void *context, const struct sf_extent *extent)
{
    struct watching *self = context;
    sf_lock(&self->monitor);
    bool cancelled = self->cancelled;
    self->delivering += !cancelled;
    sf_unlock(&self->monitor);
    if (cancelled)
        return fail_cancelled();
    sf_status status = self->given->deliver(self->given->context, extent);
    sf_lock(&self->monitor);
    if (--self->delivering == 0 && self->cancelled)
        sf_notify(&self->monitor);
    sf_unlock(&self->monitor);
    return status;
}

static void advance(void *context, uint64_t bytes)
{
    struct watching *self = context;
    sf_lock(&self->monitor);
    self->read_bytes += bytes;
    /*
     * What a NIC writes to the GPU does not pass through deliver(). The fetch's lock is held here.
     */
    if (self->cancelled)
        self->fetch.piece_count = 0;
    sf_unlock(&self->monitor);
}

static void *run_fetch(void *context)
{
    struct watching *self = context;
    sf_status status = sf_fetch_run(&self->fetch);
    sf_lock(&self->monitor);
    sf_error_keep(&self->error, status);
    self->ended = true;
    sf_notify_and_unlock(&self->monitor);
    return NULL;
}

/* Waits a moment. Returns whether the fetch has ended. */
static bool look(struct watching *self, uint64_t *done_bytes)
{
    sf_lock(&self->monitor);
    if (!self->ended)
        sf_await_until(&self->monitor, sf_now_seconds() + CALL_SECONDS);
    bool ended = self->ended;
    double read = (double)self->read_bytes;
    *done_bytes = read >= self->stored_bytes || (ended && self->error.status == SF_OK)
                      ? self->total_bytes
                      : (uint64_t)(read / self->stored_bytes * (double)self->total_bytes);
    sf_unlock(&self->monitor);
    return ended;
}

static void cancel(struct watching *self)
{
    sf_lock(&self->monitor);
    self->cancelled = true;
    while (self->delivering > 0)
        sf_await(&self->monitor);
    sf_unlock(&self->monitor);
}

static sf_status follow(struct watching *self)
{
    pthread_t thread;
    uint64_t done_bytes = 0;
    bool wanted = watcher(watcher_context, done_bytes, self->total_bytes), started = wanted;
    if (started)
        SF_TRY(sf_thread_start(&thread, "sf-fetch", run_fetch, self));
    for (bool ended = false; wanted && !ended;) {
        ended = look(self, &done_bytes);
        wanted = watcher(watcher_context, done_bytes, self->total_bytes);
    }
    if (!wanted) {
        cancel(self);
        (void)watcher(watcher_context, done_bytes, self->total_bytes);
    }
    if (started)
        pthread_join(thread, NULL);
    return wanted ? sf_error_raise(&self->error) : fail_cancelled();
}

sf_status sf_fetch_watched(struct sf_fetch *fetch)
{
    if (!watcher)
        return sf_fetch_run(fetch);
    struct watching self = {.fetch = *fetch, .given = fetch};
    self.fetch.deliver = deliver;
    self.fetch.context = &self;
    self.fetch.progress = (struct sf_progress){.advance = advance, .context = &self};
    for (size_t i = 0; i < fetch->piece_count; i++) {
        const struct sf_piece *piece = &fetch->pieces[i];
        self.total_bytes += piece->size_bytes;
        self.stored_bytes +=
            (double)piece->chunk.stored_bytes * piece->size_bytes / piece->whole_bytes;
    }
    sf_monitor_init(&self.monitor);
    sf_status status = follow(&self);
    sf_monitor_destroy(&self.monitor);
    fetch->dirty_padding = self.fetch.dirty_padding;
    return status;
}
