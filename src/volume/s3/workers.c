/* Runs tasks in the order in which they come. */
#include "volume/s3/workers.h"

static void *work(void *context)
{
    struct sf_s3_workers *self = context;
    sf_lock(&self->monitor);
    while (self->first || !self->stopping) {
        struct sf_s3_task *task = self->first;
        if (!task) {
            sf_await(&self->monitor);
            continue;
        }
        self->first = task->next;
        self->queued--;
        self->idle--;
        sf_unlock(&self->monitor);
        task->run(task);
        sf_lock(&self->monitor);
        self->idle++;
    }
    sf_unlock(&self->monitor);
    return NULL;
}

sf_status sf_s3_workers_add(struct sf_s3_workers *self, struct sf_s3_task *task)
{
    sf_status status = SF_OK;
    sf_lock(&self->monitor);
    if (self->queued >= self->idle && self->count < self->most) {
        status = sf_thread_start(&self->threads[self->count], "sf-s3", work, self);
        self->count += status == SF_OK;
        self->idle += status == SF_OK;
    }
    if (self->count > 0) {
        task->next = NULL;
        *(self->first ? &self->last->next : &self->first) = task;
        self->last = task;
        self->queued++;
        status = SF_OK;
        pthread_cond_signal(&self->monitor.changed);
    }
    sf_unlock(&self->monitor);
    return status;
}

void sf_s3_workers_open(struct sf_s3_workers *self, size_t most)
{
    *self = (struct sf_s3_workers){.most = most};
    sf_monitor_init(&self->monitor);
}

void sf_s3_workers_close(struct sf_s3_workers *self)
{
    sf_announce(&self->monitor, &self->stopping);
    sf_threads_join(self->threads, self->count);
    sf_monitor_destroy(&self->monitor);
}
