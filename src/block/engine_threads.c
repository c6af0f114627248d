/* Blocking I/O on a few threads, for systems that refuse io_uring. */
#include "base/system.h"
#include "base/util.h"
#include "block/engine.h"

enum { THREADS = 8 };

struct thread_engine {
    struct sf_engine base;
    struct sf_monitor monitor;
    pthread_t threads[THREADS];
    size_t thread_count;
    struct sf_io *first, *last;
    bool stopping;
};

static void submit(struct sf_engine *engine, struct sf_io *io)
{
    struct thread_engine *self = (struct thread_engine *)engine;
    io->next = NULL;
    sf_lock(&self->monitor);
    *(self->first ? &self->last->next : &self->first) = io;
    self->last = io;
    sf_notify_and_unlock(&self->monitor);
}

static void *serve(void *context)
{
    struct thread_engine *self = context;
    for (;;) {
        sf_lock(&self->monitor);
        while (!self->first && !self->stopping)
            sf_await(&self->monitor);
        struct sf_io *io = self->first;
        if (io)
            self->first = io->next;
        sf_unlock(&self->monitor);
        if (!io)
            return NULL;
        sf_file_transfer(io);
    }
}

static void destroy(struct sf_engine *engine)
{
    struct thread_engine *self = (struct thread_engine *)engine;
    sf_announce(&self->monitor, &self->stopping);
    sf_threads_join(self->threads, self->thread_count);
    sf_monitor_destroy(&self->monitor);
    free(self);
}

sf_status sf_engine_open_threads(struct sf_engine **engine)
{
    struct thread_engine *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    self->base = (struct sf_engine){submit, destroy, false};
    sf_monitor_init(&self->monitor);
    sf_status status =
        sf_threads_start(self->threads, THREADS, &self->thread_count, "sf-io", serve, self);
    if (status != SF_OK) {
        destroy(&self->base);
        return status;
    }
    *engine = &self->base;
    return SF_OK;
}
