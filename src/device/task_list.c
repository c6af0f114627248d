/* The pool of task lists. */
#include "device/task_list.h"

#include <pthread.h>

/* Capacities are powers of two, so the pool holds a few times the most that was ever in use. */
enum { LEAST_CAPACITY = 64 };

/* This lies in the memory of the tasks that it stands for. */
static struct pooled {
    struct pooled *next;
    struct sf_device *device;
    size_t capacity;
} * pool;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool = NULL;
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(NULL, NULL, in_child);
}

static struct sf_kernel_task *take(const struct sf_device *device, size_t capacity)
{
    pthread_mutex_lock(&lock);
    struct pooled **link = &pool;
    while (*link && ((*link)->device != device || (*link)->capacity != capacity))
        link = &(*link)->next;
    struct pooled *found = *link;
    if (found)
        *link = found->next;
    pthread_mutex_unlock(&lock);
    return (struct sf_kernel_task *)found;
}

sf_status sf_task_list_reserve(struct sf_task_list *list, struct sf_device *device, size_t count)
{
    if (list->tasks && count <= list->capacity)
        return SF_OK;
    sf_task_list_free(list, device);
    size_t capacity = LEAST_CAPACITY;
    while (capacity < count)
        capacity *= 2;
    if (!(list->tasks = take(device, capacity)))
        SF_TRY(device->ops->allocate_tasks(device, capacity, &list->tasks));
    list->capacity = capacity;
    return SF_OK;
}

void sf_task_list_free(struct sf_task_list *list, struct sf_device *device)
{
    struct pooled *pooled = (struct pooled *)list->tasks;
    if (pooled) {
        pthread_mutex_lock(&lock);
        *pooled = (struct pooled){pool, device, list->capacity};
        pool = pooled;
        pthread_mutex_unlock(&lock);
    }
    *list = (struct sf_task_list){0};
}
