/* Keeps the list of descriptors that a forked child closes. */
#include "base/descriptor.h"

#include <errno.h>
#include <pthread.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sf_descriptor all = {.previous = &all, .next = &all};

static void lock_all(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_all(void)
{
    pthread_mutex_unlock(&lock);
}

/* The list is dropped too: it may run through the stacks of threads that the child lacks. */
static void close_all_in_child(void)
{
    while (all.next != &all) {
        struct sf_descriptor *descriptor = all.next;
        all.next = descriptor->next;
        close(descriptor->fd);
        *descriptor = (struct sf_descriptor){-1, descriptor, descriptor};
    }
    all.previous = &all;
    unlock_all();
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(lock_all, unlock_all, close_all_in_child);
}

void sf_descriptor_adopt(struct sf_descriptor *descriptor, int fd)
{
    lock_all();
    *descriptor = (struct sf_descriptor){fd, &all, all.next};
    all.next->previous = descriptor;
    all.next = descriptor;
    unlock_all();
}

void sf_descriptor_close(struct sf_descriptor *descriptor)
{
    lock_all();
    descriptor->previous->next = descriptor->next;
    descriptor->next->previous = descriptor->previous;
    unlock_all();
    close(descriptor->fd);
}

int sf_move_at(int fd, bool write, void *data, size_t size, uint64_t offset)
{
    for (size_t done = 0; done < size;) {
        uint8_t *at = (uint8_t *)data + done;
        ssize_t moved = write ? pwrite(fd, at, size - done, (off_t)(offset + done))
                              : pread(fd, at, size - done, (off_t)(offset + done));
        if (moved > 0)
            done += (size_t)moved;
        else if (moved == 0 || errno != EINTR)
            return moved < 0 ? errno : EIO;
    }
    return 0;
}
