/* The threads that fill windows of a segment in order, and the copies out of those windows. */
#include "store/read_ahead.h"

#include "base/util.h"

enum { MAX_THREADS = 4, MAX_WINDOWS = 32 };

struct window {
    struct sf_segment *segment;
    uint64_t offset;
    size_t size, taken_bytes, takers;
    struct sf_region buffer; /* empty after a failure, and once all of it is taken */
    bool done;
};

struct sf_read_ahead {
    struct sf_monitor monitor;
    struct window windows[MAX_WINDOWS];
    size_t count, started;
    pthread_t threads[MAX_THREADS];
    size_t thread_count;
};

static void fill(struct window *window)
{
    struct sf_region *buffer = &window->buffer;
    if (sf_region_open_host(buffer, window->size, NULL) != SF_OK ||
        sf_segment_transfer(window->segment, (struct sf_io){.data = buffer->data,
                                                            .offset = window->offset,
                                                            .size = window->size,
                                                            .region = buffer}) != SF_OK)
        sf_region_close(buffer);
}

/* The caller holds the lock. */
static void start_no_more(struct sf_read_ahead *self)
{
    self->count = self->started;
}

static void *fill_windows(void *context)
{
    struct sf_read_ahead *self = context;
    sf_lock(&self->monitor);
    while (self->started < self->count) {
        struct window *window = &self->windows[self->started++];
        sf_unlock(&self->monitor);
        fill(window);
        sf_lock(&self->monitor);
        window->done = true;
        if (!window->buffer.data)
            start_no_more(self);
        sf_notify(&self->monitor);
    }
    sf_unlock(&self->monitor);
    return NULL;
}

struct sf_read_ahead *sf_read_ahead_start(struct sf_segment *const *segments, size_t count,
                                          uint64_t most_bytes)
{
    size_t most = sf_min(MAX_WINDOWS, most_bytes / SF_READ_AHEAD_WINDOW_BYTES);
    struct sf_read_ahead *self = most > 0 ? sf_allocate(1, sizeof *self) : NULL;
    if (!self)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        uint64_t end = segments[i]->size / SF_IO_ALIGN * SF_IO_ALIGN;
        for (uint64_t at = 0; at < end && self->count < most; at += SF_READ_AHEAD_WINDOW_BYTES)
            self->windows[self->count++] =
                (struct window){.segment = segments[i],
                                .offset = at,
                                .size = sf_min(SF_READ_AHEAD_WINDOW_BYTES, end - at)};
    }
    sf_monitor_init(&self->monitor);
    /* Fresh memory takes CPU time, and the caller needs a core meanwhile. */
    (void)sf_threads_start(self->threads, sf_min(MAX_THREADS, sf_divide_up(sf_cpu_count(), 2)),
                           &self->thread_count, "sf-ahead", fill_windows, self);
    return self;
}

/* Waits for the window that has this byte, if one was started. */
static struct window *borrow(struct sf_read_ahead *self, const struct sf_segment *segment,
                             uint64_t offset)
{
    struct window *found = NULL;
    sf_lock(&self->monitor);
    for (struct window *at = self->windows; at < self->windows + self->started; at++)
        if (at->segment == segment && offset >= at->offset && offset - at->offset < at->size)
            found = at;
    if (!found)
        start_no_more(self);
    while (found && !found->done)
        sf_await(&self->monitor);
    if (found && found->buffer.data)
        found->takers++;
    else
        found = NULL;
    sf_unlock(&self->monitor);
    return found;
}

static void give_back(struct sf_read_ahead *self, struct window *window, size_t taken_bytes)
{
    struct sf_region spent = {0};
    sf_lock(&self->monitor);
    window->taken_bytes += taken_bytes;
    if (--window->takers == 0 && window->taken_bytes >= window->size) {
        spent = window->buffer;
        window->buffer = (struct sf_region){0};
    }
    sf_unlock(&self->monitor);
    sf_region_close(&spent);
}

size_t sf_read_ahead_take(struct sf_read_ahead *self, const struct sf_segment *segment,
                          const struct sf_io *io)
{
    size_t done = 0;
    for (struct window *window;
         self && done < io->size && (window = borrow(self, segment, io->offset + done));) {
        size_t skip = io->offset + done - window->offset;
        size_t size = sf_min(io->size - done, window->size - skip);
        memcpy(io->data + done, window->buffer.data + skip, size);
        give_back(self, window, size);
        done += size;
    }
    return done;
}

void sf_read_ahead_close(struct sf_read_ahead *self)
{
    if (!self)
        return;
    sf_lock(&self->monitor);
    start_no_more(self);
    sf_unlock(&self->monitor);
    sf_threads_join(self->threads, self->thread_count);
    for (size_t i = 0; i < self->count; i++)
        sf_region_close(&self->windows[i].buffer);
    sf_monitor_destroy(&self->monitor);
    free(self);
}
