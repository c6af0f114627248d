/*
 * A fair queue for the processor, for payload that comes over TCP. If all slots filled side by side
 * they would all be full at once, and the drive and the processor would each idle while the other
 * worked. So the oldest transfers go first. One that waits for its client gives up its place
 * meanwhile.
 */
#pragma once

#include "net/channel.h"

#include <pthread.h>

struct sf_fair_queue {
    pthread_mutex_t lock;
    size_t count, taken;
    struct sf_queued_transfer *first; /* of those that wait, the oldest */
};

/* As sf_channel_receive(). After `patience_seconds` in the queue it goes ahead anyway. */
sf_status sf_fair_queue_receive(struct sf_fair_queue *queue, double patience_seconds,
                                struct sf_channel *channel, void *data, size_t size);
