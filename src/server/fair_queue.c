#include "server/fair_queue.h"

#include "base/system.h"

struct sf_turn {
    struct sf_turns *turns;
    double began_at, patience_seconds;
    struct sf_turn *next;
    bool held; /* set under both locks */
    struct sf_monitor monitor;
};

/* Needs the lock. */
static void admit(struct sf_turn *turn)
{
    struct sf_turn **link = &turn->turns->first;
    while (*link != turn)
        link = &(*link)->next;
    *link = turn->next;
    turn->turns->taken++;
    sf_lock(&turn->monitor);
    turn->held = true;
    sf_notify(&turn->monitor);
    sf_unlock(&turn->monitor);
}

static void take(struct sf_turn *turn)
{
    struct sf_turns *turns = turn->turns;
    pthread_mutex_lock(&turns->lock);
    struct sf_turn **link = &turns->first;
    while (*link && (*link)->began_at <= turn->began_at)
        link = &(*link)->next;
    turn->held = false;
    turn->next = *link;
    *link = turn;
    if (turns->taken < turns->count)
        admit(turn);
    pthread_mutex_unlock(&turns->lock);

    double deadline = sf_now_seconds() + turn->patience_seconds;
    sf_lock(&turn->monitor);
    while (!turn->held && sf_await_until(&turn->monitor, deadline))
        continue;
    sf_unlock(&turn->monitor);

    pthread_mutex_lock(&turns->lock);
    if (!turn->held)
        admit(turn);
    pthread_mutex_unlock(&turns->lock);
}

static void give(struct sf_turns *turns)
{
    pthread_mutex_lock(&turns->lock);
    if (--turns->taken < turns->count && turns->first)
        admit(turns->first);
    pthread_mutex_unlock(&turns->lock);
}

static void on_wait(void *context, bool waiting)
{
    struct sf_turn *turn = context;
    if (waiting)
        give(turn->turns);
    else
        take(turn);
}

sf_status sf_receive_in_turn(struct sf_turns *turns, double patience_seconds,
                             struct sf_channel *channel, void *data, size_t size)
{
    struct sf_turn turn = {
        .turns = turns, .began_at = sf_now_seconds(), .patience_seconds = patience_seconds};
    sf_monitor_init(&turn.monitor);
    take(&turn);
    channel->on_wait = on_wait;
    channel->waiter = &turn;
    sf_status status = sf_channel_receive(channel, data, size);
    channel->on_wait = NULL;
    channel->waiter = NULL;
    give(turns);
    sf_monitor_destroy(&turn.monitor);
    return status;
}
