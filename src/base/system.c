/* Clocks, threads, monitors and random numbers, on POSIX. */
#include "base/system.h"

#include <sched.h>
#include <signal.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <time.h>

double sf_now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int64_t sf_wall_time_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

double sf_process_started_at(void)
{
    enum { FIELDS_AFTER_NAME = 20 };
    char text[1024] = "";
    FILE *file = fopen("/proc/self/stat", "re");
    const char *at = file && fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
    if (file)
        fclose(file);
    for (int field = 0; at && field < FIELDS_AFTER_NAME; field++)
        at = strchr(at + 1, ' ');
    struct timespec uptime;
    if (!at || clock_gettime(CLOCK_BOOTTIME, &uptime) != 0)
        return sf_now_seconds();
    double born = (double)strtoull(at, NULL, 10) / (double)sysconf(_SC_CLK_TCK);
    return sf_now_seconds() -
           sf_later(0, (double)uptime.tv_sec + (double)uptime.tv_nsec / 1e9 - born);
}

uint64_t sf_random(void)
{
    /* Only uniqueness matters, so the clock and the process id do if the kernel gives nothing. */
    uint64_t value = 0;
    if (getrandom(&value, sizeof value, GRND_NONBLOCK) != sizeof value)
        value = (uint64_t)(sf_now_seconds() * 1e9) ^ (uint64_t)getpid() << 8;
    return value;
}

size_t sf_cpu_count(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        return (size_t)CPU_COUNT(&allowed);
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (size_t)online : 1;
}

void sf_sleep(double seconds)
{
    usleep((useconds_t)(seconds * 1e6));
}

static sf_status start(pthread_t *thread, const pthread_attr_t *attributes, const char *name,
                       void *(*run)(void *), void *context)
{
    sigset_t all, before;
    sigfillset(&all);
    /* A fault whose signal is blocked kills the process, and no handler gets to say why. */
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, attributes, run, context);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure)
        return sf_fail_errno(failure, "cannot start the thread %s", name);
    pthread_setname_np(*thread, name);
    return SF_OK;
}

sf_status sf_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context)
{
    return start(thread, NULL, name, run, context);
}

sf_status sf_thread_start_small(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *context)
{
    /* Under a huge page, so that the kernel never backs a stack with one. */
    enum { STACK_BYTES = 1 << 20 };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sf_status status = start(thread, &attributes, name, run, context);
    pthread_attr_destroy(&attributes);
    return status;
}

sf_status sf_threads_start(pthread_t *threads, size_t wanted, size_t *started, const char *name,
                           void *(*run)(void *), void *context)
{
    for (*started = 0; *started < wanted; ++*started)
        SF_TRY(sf_thread_start(&threads[*started], name, run, context));
    return SF_OK;
}

void sf_threads_join(const pthread_t *threads, size_t count)
{
    for (size_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

void sf_monitor_init(struct sf_monitor *monitor)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&monitor->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&monitor->mutex, NULL);
}

void sf_monitor_destroy(struct sf_monitor *monitor)
{
    pthread_cond_destroy(&monitor->changed);
    pthread_mutex_destroy(&monitor->mutex);
}

bool sf_await_until(struct sf_monitor *monitor, double deadline)
{
    if (sf_now_seconds() >= deadline)
        return false;
    struct timespec until = {.tv_sec = (time_t)deadline};
    until.tv_nsec = (long)((deadline - (double)until.tv_sec) * 1e9);
    return pthread_cond_timedwait(&monitor->changed, &monitor->mutex, &until) != ETIMEDOUT;
}

uint64_t sf_raise_limit(unsigned resource)
{
    struct rlimit limit = {0};
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
    return limit.rlim_cur;
}
