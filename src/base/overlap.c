/* Starts threads that share some tasks with their caller, and joins them. */
#include "base/overlap.h"

#include "base/system.h"
#include "base/util.h"

#include <stdatomic.h>

/* In the whole process, since each of a server's sessions may ask for some. */
enum { MAX_THREADS = 512 };
static atomic_size_t thread_count;

struct tasks {
    sf_numbered_task task;
    void *context;
    size_t count;
    atomic_size_t next;
    atomic_bool failed;
    struct sf_error error; /* written by the thread that sets `failed` */
};

static void *work(void *context)
{
    struct tasks *self = context;
    for (size_t number; !self->failed && (number = self->next++) < self->count;) {
        sf_status status = self->task(self->context, number);
        if (status != SF_OK && !atomic_exchange(&self->failed, true))
            sf_error_keep(&self->error, status);
    }
    return NULL;
}

static bool start(pthread_t *thread, struct tasks *tasks)
{
    bool started =
        thread_count++ < MAX_THREADS && sf_thread_start(thread, "sf-overlap", work, tasks) == SF_OK;
    thread_count -= !started;
    return started;
}

sf_status sf_overlap(size_t count, size_t width, sf_numbered_task task, void *context)
{
    struct tasks tasks = {.task = task, .context = context, .count = count};
    pthread_t threads[SF_MAX_OVERLAP];
    size_t started = 0, most = sf_min(sf_min(count, width), SF_MAX_OVERLAP);
    while (started + 1 < most && start(&threads[started], &tasks))
        started++;
    work(&tasks);
    sf_threads_join(threads, started);
    thread_count -= started;
    return sf_error_raise(&tasks.error);
}
