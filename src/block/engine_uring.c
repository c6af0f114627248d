/* Callers submit to the ring, under a lock; one thread reaps. */
#include "base/log.h"
#include "base/system.h"
#include "base/util.h"
#include "block/engine.h"

#include <liburing.h>

enum { DEPTH = 16, SUBMIT_TRIES = 100, PAUSE_US = 1000 };

struct uring_engine {
    struct sf_engine base;
    struct io_uring ring;
    struct sf_monitor monitor;
    pthread_cond_t room; /* apart, since a server has hundreds of threads waiting for it */
    pthread_t reaper;
    size_t in_flight;
    bool broken, stopping;
};

static bool queue(struct uring_engine *self, struct sf_io *io)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&self->ring);
    int fd = sf_file_of(io)->descriptor.fd;
    /* sf_file_finish() does whatever is left of a larger request. */
    unsigned size = (unsigned)sf_min(io->size, SF_GIB);
    if (io->write)
        io_uring_prep_write(entry, fd, io->data, size, io->offset);
    else
        io_uring_prep_read(entry, fd, io->data, size, io->offset);
    io_uring_sqe_set_data(entry, io);
    int result = io_uring_submit(&self->ring);
    /* The kernel is short of memory, which requests give back as they end. */
    for (int tries = 1; result == -EAGAIN && tries < SUBMIT_TRIES; tries++) {
        usleep(PAUSE_US);
        result = io_uring_submit(&self->ring);
    }
    if (result == 1)
        return true;
    /* The entry stays in the ring, so nothing may be submitted to it again. */
    self->broken = true;
    sf_warn_once("io_uring stopped taking requests (error %d); using blocking I/O", -result);
    return false;
}

static void submit(struct sf_engine *engine, struct sf_io *io)
{
    struct uring_engine *self = (struct uring_engine *)engine;
    sf_lock(&self->monitor);
    while (self->in_flight == DEPTH)
        pthread_cond_wait(&self->room, &self->monitor.mutex);
    bool queued = !self->broken && queue(self, io);
    self->in_flight += queued;
    if (!queued)
        pthread_cond_signal(&self->room);
    sf_notify_and_unlock(&self->monitor);
    if (!queued)
        sf_file_transfer(io);
}

static void *reap(void *context)
{
    struct uring_engine *self = context;
    for (;;) {
        sf_lock(&self->monitor);
        while (self->in_flight == 0 && !self->stopping)
            sf_await(&self->monitor);
        bool idle = self->in_flight == 0;
        sf_unlock(&self->monitor);
        if (idle)
            return NULL;

        struct io_uring_cqe *completion;
        while (io_uring_wait_cqe(&self->ring, &completion) != 0)
            usleep(PAUSE_US);
        struct sf_io *io = io_uring_cqe_get_data(completion);
        int result = completion->res;
        io_uring_cqe_seen(&self->ring, completion);

        /* The lock also orders this thread's use of `io` after the submitter's. */
        sf_lock(&self->monitor);
        self->in_flight--;
        pthread_cond_signal(&self->room);
        sf_unlock(&self->monitor);
        /* A request is cancelled when the kernel cannot start a worker for it: do it here. */
        sf_file_finish(io, result == -ECANCELED ? -EINTR : result);
    }
}

static void free_engine(struct uring_engine *self)
{
    io_uring_queue_exit(&self->ring);
    pthread_cond_destroy(&self->room);
    sf_monitor_destroy(&self->monitor);
    free(self);
}

static void destroy(struct sf_engine *engine)
{
    struct uring_engine *self = (struct uring_engine *)engine;
    sf_announce(&self->monitor, &self->stopping);
    pthread_join(self->reaper, NULL);
    free_engine(self);
}

sf_status sf_engine_open_uring(struct sf_engine **engine)
{
    struct uring_engine *self = sf_allocate(1, sizeof *self);
    SF_CHECK_MEMORY(self);
    int result = io_uring_queue_init(DEPTH, &self->ring, 0);
    if (result != 0) {
        char buffer[128];
        free(self);
        return sf_fail(SF_UNSUPPORTED, "%s", strerror_r(-result, buffer, sizeof buffer));
    }
    sf_monitor_init(&self->monitor);
    pthread_cond_init(&self->room, NULL);
    /* This feature came in the same kernel as plain reads and writes. */
    sf_status status = self->ring.features & IORING_FEAT_RW_CUR_POS
                           ? sf_thread_start(&self->reaper, "sf-reap", reap, self)
                           : sf_fail(SF_UNSUPPORTED, "Linux is older than 5.6");
    if (status != SF_OK) {
        free_engine(self);
        return status;
    }
    self->base = (struct sf_engine){submit, destroy, true};
    *engine = &self->base;
    return SF_OK;
}
