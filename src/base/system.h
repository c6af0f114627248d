/* Clocks, threads and randomness. */
#pragma once

#include "base/error.h"

#include <pthread.h>

double sf_now_seconds(void);
int64_t sf_wall_time_ms(void);

/* On the clock of sf_now_seconds(). It is now if the system does not say. */
double sf_process_started_at(void);

uint64_t sf_random(void);

/* From 0 to 1. */
static inline double sf_random_share(void)
{
    return (double)(uint32_t)sf_random() / UINT32_MAX;
}

size_t sf_cpu_count(void);
void sf_sleep(double seconds);

/* Raises a soft limit, such as RLIMIT_NOFILE, to the hard one, and returns it. */
uint64_t sf_raise_limit(unsigned resource);

static inline double sf_earlier(double a, double b)
{
    return a < b ? a : b;
}

static inline double sf_later(double a, double b)
{
    return a > b ? a : b;
}

/* The thread blocks signals, which belong to the program, except those of its own faults. */
sf_status sf_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context);

/* The same with a small stack, for threads that come in thousands. */
sf_status sf_thread_start_small(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *context);

/* Starts `wanted` alike. Join the `started` ones even after a failure. */
sf_status sf_threads_start(pthread_t *threads, size_t wanted, size_t *started, const char *name,
                           void *(*run)(void *), void *context);
void sf_threads_join(const pthread_t *threads, size_t count);

/* A lock, and a condition that is signalled whenever anything under the lock changes. */
struct sf_monitor {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
};

void sf_monitor_init(struct sf_monitor *monitor);
void sf_monitor_destroy(struct sf_monitor *monitor);

static inline void sf_lock(struct sf_monitor *monitor)
{
    pthread_mutex_lock(&monitor->mutex);
}

static inline void sf_unlock(struct sf_monitor *monitor)
{
    pthread_mutex_unlock(&monitor->mutex);
}

static inline void sf_notify(struct sf_monitor *monitor)
{
    pthread_cond_broadcast(&monitor->changed);
}

static inline void sf_notify_and_unlock(struct sf_monitor *monitor)
{
    sf_notify(monitor);
    sf_unlock(monitor);
}

/* Sets a flag that the lock guards, and wakes the threads that wait for it. */
static inline void sf_announce(struct sf_monitor *monitor, bool *flag)
{
    sf_lock(monitor);
    *flag = true;
    sf_notify_and_unlock(monitor);
}

static inline void sf_await(struct sf_monitor *monitor)
{
    pthread_cond_wait(&monitor->changed, &monitor->mutex);
}

/* Returns false once sf_now_seconds() has passed `deadline`. */
bool sf_await_until(struct sf_monitor *monitor, double deadline);

/* The same, with no deadline if `timeout_ms` is SF_FOREVER. */
static inline bool sf_await_within(struct sf_monitor *monitor, int timeout_ms, double deadline)
{
    if (timeout_ms >= 0)
        return timeout_ms > 0 && sf_await_until(monitor, deadline);
    sf_await(monitor);
    return true;
}
