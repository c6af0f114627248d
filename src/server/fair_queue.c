/* Admits the oldest waiting transfer whenever there is room. */
#include "server/fair_queue.h"

#include "base/system.h"

struct sf_queued_transfer {
    struct sf_fair_queue *queue;
    double began_at, patience_seconds;
    struct sf_queued_transfer *next;
    bool held; /* set under both locks */
    struct sf_monitor monitor;
};

/* The caller holds the lock. */
static void admit(struct sf_queued_transfer *transfer)
{
    struct sf_queued_transfer **link = &transfer->queue->first;
    while (*link != transfer)
        link = &(*link)->next;
    *link = transfer->next;
    transfer->queue->taken++;
    sf_announce(&transfer->monitor, &transfer->held);
}

static void take(struct sf_queued_transfer *transfer)
{
    struct sf_fair_queue *queue = transfer->queue;
    pthread_mutex_lock(&queue->lock);
    struct sf_queued_transfer **link = &queue->first;
    while (*link && (*link)->began_at <= transfer->began_at)
        link = &(*link)->next;
    transfer->held = false;
    transfer->next = *link;
    *link = transfer;
    if (queue->taken < queue->count)
        admit(transfer);
    pthread_mutex_unlock(&queue->lock);

    double deadline = sf_now_seconds() + transfer->patience_seconds;
    sf_lock(&transfer->monitor);
    while (!transfer->held && sf_await_until(&transfer->monitor, deadline))
        continue;
    sf_unlock(&transfer->monitor);

    pthread_mutex_lock(&queue->lock);
    if (!transfer->held)
        admit(transfer);
    pthread_mutex_unlock(&queue->lock);
}

static void give(struct sf_fair_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    if (--queue->taken < queue->count && queue->first)
        admit(queue->first);
    pthread_mutex_unlock(&queue->lock);
}

static void on_wait(void *context, bool waiting)
{
    struct sf_queued_transfer *transfer = context;
    if (waiting)
        give(transfer->queue);
    else
        take(transfer);
}

sf_status sf_fair_queue_receive(struct sf_fair_queue *queue, double patience_seconds,
                                struct sf_channel *channel, void *data, size_t size)
{
    struct sf_queued_transfer transfer = {
        .queue = queue, .began_at = sf_now_seconds(), .patience_seconds = patience_seconds};
    sf_monitor_init(&transfer.monitor);
    take(&transfer);
    channel->on_wait = on_wait;
    channel->waiter = &transfer;
    sf_status status = sf_channel_receive(channel, data, size);
    channel->on_wait = NULL;
    channel->waiter = NULL;
    give(queue);
    sf_monitor_destroy(&transfer.monitor);
    return status;
}
