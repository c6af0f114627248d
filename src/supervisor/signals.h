/* The signals that the supervisor takes. They stay blocked, and are waited for. */
#pragma once

#include "base/util.h"

#include <signal.h>

struct sf_signals {
    sigset_t taken;
    sigset_t original; /* the mask that the job gets */
};

struct sf_signal {
    int number;       /* 0 if none came, or only news of a child */
    bool whole_group; /* the terminal sent it to every process of this group */
};

void sf_signals_take(struct sf_signals *signals);
struct sf_signal sf_signals_wait(const struct sf_signals *signals, double seconds);

static inline bool sf_signal_preempts(int number)
{
    return number == SIGTERM || number == SIGUSR1;
}

/* Such as "SIGKILL". */
struct sf_short_text sf_signal_name(int number);
