/* The queues of warnings and notices. */
#include "base/log.h"

#include <pthread.h>
#include <stdarg.h>

enum { QUEUE_LENGTH = 256 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct queue {
    char texts[QUEUE_LENGTH][SF_MESSAGE_BYTES];
    size_t oldest, count, left_out;
} warnings, notices;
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
    warnings.count = notices.count = warnings.left_out = notices.left_out = 0;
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

static void post(struct queue *queue, const char *format, va_list arguments)
{
    char text[SF_MESSAGE_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    pthread_mutex_lock(&lock);
    bool queued = queueing;
    if (queued && queue->count == QUEUE_LENGTH)
        queue->left_out++;
    else if (queued)
        memcpy(queue->texts[(queue->oldest + queue->count++) % QUEUE_LENGTH], text,
               strlen(text) + 1);
    pthread_mutex_unlock(&lock);
    if (!queued)
        fprintf(stderr, "stillframe: %s%s\n", queue == &warnings ? "warning: " : "", text);
}

void sf_warn(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    post(&warnings, format, arguments);
    va_end(arguments);
}

void sf_note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    post(&notices, format, arguments);
    va_end(arguments);
}

static const char *take(struct queue *queue)
{
    static _Thread_local char text[SF_MESSAGE_BYTES];
    pthread_mutex_lock(&lock);
    bool found = queue->count > 0;
    if (found) {
        memcpy(text, queue->texts[queue->oldest], sizeof text);
        queue->oldest = (queue->oldest + 1) % QUEUE_LENGTH;
        queue->count--;
    } else if (queue->left_out > 0) {
        found = true;
        snprintf(text, sizeof text, "%zu more messages came faster than they were collected",
                 queue->left_out);
        queue->left_out = 0;
    }
    pthread_mutex_unlock(&lock);
    return found ? text : NULL;
}

const char *sf_next_warning(void)
{
    return take(&warnings);
}

const char *sf_next_notice(void)
{
    return take(&notices);
}
