/* Blocks, waits for and names signals. */
#include "supervisor/signals.h"

void sf_signals_take(struct sf_signals *signals)
{
    static const int always[] = {SIGCHLD, SIGTERM, SIGUSR1, SIGUSR2};
    /* `nohup` and a script's `&` ignore these, for the job as well. */
    static const int unless_ignored[] = {SIGINT, SIGHUP, SIGQUIT};
    sigemptyset(&signals->taken);
    for (size_t i = 0; i < SF_COUNT(always); i++)
        sigaddset(&signals->taken, always[i]);
    for (size_t i = 0; i < SF_COUNT(unless_ignored); i++) {
        struct sigaction action;
        if (sigaction(unless_ignored[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&signals->taken, unless_ignored[i]);
    }
    /* If it were ignored, the kernel would discard the command's status. */
    signal(SIGCHLD, SIG_DFL);
    /* A log that has gone away is no reason to stop watching. */
    sigset_t blocked = signals->taken;
    sigaddset(&blocked, SIGPIPE);
    sigprocmask(SIG_BLOCK, &blocked, &signals->original);
}

struct sf_signal sf_signals_wait(const struct sf_signals *signals, double seconds)
{
    struct timespec timeout = {.tv_sec = (time_t)seconds};
    timeout.tv_nsec = (long)((seconds - (double)timeout.tv_sec) * 1e9);
    siginfo_t info;
    int number = sigtimedwait(&signals->taken, &info, &timeout);
    if (number < 0 || number == SIGCHLD)
        return (struct sf_signal){0};
    /* A terminal that hangs up tells only the leader of its session. */
    bool leader_only = number == SIGHUP && getsid(0) == getpid();
    return (struct sf_signal){number, info.si_code == SI_KERNEL && !leader_only};
}

struct sf_short_text sf_signal_name(int number)
{
#define NAMED(signal) [signal] = #signal
    static const char *const names[] = {
        NAMED(SIGHUP),  NAMED(SIGINT),  NAMED(SIGQUIT), NAMED(SIGILL),  NAMED(SIGTRAP),
        NAMED(SIGABRT), NAMED(SIGBUS),  NAMED(SIGFPE),  NAMED(SIGKILL), NAMED(SIGUSR1),
        NAMED(SIGSEGV), NAMED(SIGUSR2), NAMED(SIGPIPE), NAMED(SIGALRM), NAMED(SIGTERM),
        NAMED(SIGXCPU), NAMED(SIGXFSZ), NAMED(SIGSYS)};
    struct sf_short_text out;
    if ((size_t)number < SF_COUNT(names) && names[number])
        snprintf(out.text, sizeof out.text, "%s", names[number]);
    else
        snprintf(out.text, sizeof out.text, "signal %d", number);
    return out;
}
