#include "base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { QUEUE_LENGTH = 64 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char queue[QUEUE_LENGTH][SF_MESSAGE_BYTES];
static size_t oldest, count;
static bool queueing;

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
    count = 0;
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}

void sf_queue_warnings(void)
{
    pthread_mutex_lock(&lock);
    queueing = true;
    pthread_mutex_unlock(&lock);
}

void sf_warn(const char *format, ...)
{
    char text[SF_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    pthread_mutex_lock(&lock);
    bool queued = queueing && count < QUEUE_LENGTH;
    if (queued)
        memcpy(queue[(oldest + count++) % QUEUE_LENGTH], text, strlen(text) + 1);
    pthread_mutex_unlock(&lock);
    if (!queued)
        fprintf(stderr, "stillframe: warning: %s\n", text);
}

const char *sf_next_warning(void)
{
    static _Thread_local char text[SF_MESSAGE_BYTES];
    pthread_mutex_lock(&lock);
    bool found = count > 0;
    if (found) {
        memcpy(text, queue[oldest], sizeof text);
        oldest = (oldest + 1) % QUEUE_LENGTH;
        count--;
    }
    pthread_mutex_unlock(&lock);
    return found ? text : NULL;
}
