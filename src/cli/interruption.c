/* Holds back a signal to end, so that a command can clean up. A second one ends it. */
#include "cli/cli.h"

#include <signal.h>

static const int signals[] = {SIGHUP, SIGINT, SIGTERM};
static struct sigaction before[SF_COUNT(signals)];
static bool deferring;
atomic_int deferred_signal;

static void note_signal(int number)
{
    deferred_signal = number;
}

void defer_signals(void)
{
    struct sigaction once = {.sa_handler = note_signal,
                             .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    for (size_t i = 0; i < SF_COUNT(signals); i++)
        if (sigaction(signals[i], NULL, &before[i]) == 0 && before[i].sa_handler != SIG_IGN)
            sigaction(signals[i], &once, NULL);
    deferring = true;
}

void deliver_signals(void)
{
    for (size_t i = 0; deferring && i < SF_COUNT(signals); i++)
        sigaction(signals[i], &before[i], NULL);
    deferring = false;
    if (!deferred_signal)
        return;
    fflush(stdout);
    raise(deferred_signal);
}
