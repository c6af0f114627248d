/* The polling thread, and its queue of tasks. */
#include "block/spdk/loop.h"

#include <spdk/env.h>
#include <spdk/thread.h>

/* Far less than a full queue takes, so the drive stays busy without a core spinning for it. */
#define NAP_SECONDS 50e-6
/* SPDK's threads send each other messages, as in a reset, and those wake no one. */
#define LONGEST_SLEEP_SECONDS 0.1

/* Returns how long the thread may then sleep. */
static double poll_once(const struct sf_loop *loop)
{
    struct spdk_thread *thread = spdk_get_thread();
    if (!thread)
        return LONGEST_SLEEP_SECONDS;
    if (spdk_thread_poll(thread, 0, 0) > 0)
        return 0;
    if (loop->in_flight > 0)
        return NAP_SECONDS;
    uint64_t due = spdk_thread_next_poller_expiration(thread);
    if (due == 0)
        return LONGEST_SLEEP_SECONDS;
    double ticks = (double)(int64_t)(due - spdk_get_ticks());
    return sf_earlier(ticks / (double)spdk_get_ticks_hz(), LONGEST_SLEEP_SECONDS);
}

static void poll_or_nap(void)
{
    if (spdk_thread_poll(spdk_get_thread(), 0, 0) <= 0)
        sf_sleep(NAP_SECONDS);
}

static void leave_spdk(void)
{
    struct spdk_thread *thread = spdk_get_thread();
    if (!thread)
        return;
    spdk_thread_exit(thread);
    while (!spdk_thread_is_exited(thread))
        poll_or_nap();
    spdk_thread_destroy(thread);
}

static void *run(void *context)
{
    struct sf_loop *loop = context;
    for (bool stopping = false; !stopping;) {
        double pause = poll_once(loop);
        sf_lock(&loop->monitor);
        if (!loop->first && !loop->stopping && pause > 0)
            sf_await_until(&loop->monitor, sf_now_seconds() + pause);
        struct sf_spdk_task *tasks = loop->first;
        loop->first = NULL;
        loop->end = &loop->first;
        stopping = loop->stopping;
        sf_unlock(&loop->monitor);
        while (tasks) {
            struct sf_spdk_task *task = tasks;
            tasks = task->next;
            task->run(task);
        }
    }
    leave_spdk();
    return NULL;
}

sf_status sf_loop_start(struct sf_loop *loop, const char *name)
{
    *loop = (struct sf_loop){.end = &loop->first};
    sf_monitor_init(&loop->monitor);
    sf_status status = sf_thread_start(&loop->thread, name, run, loop);
    if (status != SF_OK)
        sf_monitor_destroy(&loop->monitor);
    return status;
}

void sf_loop_stop(struct sf_loop *loop)
{
    sf_announce(&loop->monitor, &loop->stopping);
    pthread_join(loop->thread, NULL);
    sf_monitor_destroy(&loop->monitor);
}

void sf_loop_post(struct sf_loop *loop, struct sf_spdk_task *task)
{
    task->next = NULL;
    sf_lock(&loop->monitor);
    *loop->end = task;
    loop->end = &task->next;
    sf_notify_and_unlock(&loop->monitor);
}

struct call {
    struct sf_spdk_task task;
    struct sf_loop *loop;
    sf_status (*function)(void *context);
    void *context;
    bool returned;
    struct sf_error error;
};

static void run_call(struct sf_spdk_task *task)
{
    struct call *call = (struct call *)task;
    struct sf_monitor *monitor = &call->loop->monitor;
    sf_error_keep(&call->error, call->function(call->context));
    sf_announce(monitor, &call->returned);
}

sf_status sf_loop_call(struct sf_loop *loop, sf_status (*function)(void *context), void *context)
{
    struct call call = {
        .task.run = run_call, .loop = loop, .function = function, .context = context};
    sf_loop_post(loop, &call.task);
    sf_lock(&loop->monitor);
    while (!call.returned)
        sf_await(&loop->monitor);
    sf_unlock(&loop->monitor);
    return sf_error_raise(&call.error);
}

sf_status sf_loop_enter_spdk(const char *name)
{
    struct spdk_thread *thread = spdk_thread_create(name, NULL);
    spdk_set_thread(thread);
    return thread ? SF_OK : sf_fail_memory();
}

void sf_outcome_set(void *outcome, int result)
{
    *(struct sf_outcome *)outcome = (struct sf_outcome){true, result};
}

int sf_outcome_await(const struct sf_outcome *outcome)
{
    while (!outcome->known)
        poll_or_nap();
    return outcome->result;
}
