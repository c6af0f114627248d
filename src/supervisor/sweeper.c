/* The sweeper's process. */
#include "supervisor/sweeper.h"

#include "base/system.h"
#include "supervisor/processes.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MOST_ROUNDS = 500 };

static void sweep(const char *setting)
{
    struct sf_processes list = {0};
    for (int round = 0; round < MOST_ROUNDS && sf_processes_list(&list) == SF_OK; round++) {
        for (size_t i = 0; i < list.count; i++)
            list.items[i].chosen = sf_process_has_setting(list.items[i].pid, setting);
        sf_processes_keep_families(&list);
        if (list.count == 0)
            break;
        sf_processes_signal(&list, SIGKILL);
        sf_sleep(0.02);
    }
    sf_processes_free(&list);
}

static _Noreturn void wait_and_sweep(int lifeline, const char *setting)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    /*
     * This puts it out of reach of a kill that is aimed at the supervisor's group, or at its name.
     */
    setsid();
    prctl(PR_SET_NAME, "sf-sweeper");
    for (char byte; read(lifeline, &byte, 1) < 0 && errno == EINTR;)
        continue;
    sweep(setting);
    _exit(0);
}

sf_status sf_sweeper_start(struct sf_sweeper *sweeper, const char *variable)
{
    *sweeper = (struct sf_sweeper){.lifeline = -1};
    char *setting = sf_join(variable, "=", getenv(variable));
    SF_CHECK_MEMORY(setting);
    int ends[2] = {-1, -1};
    pid_t pid = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (pid == 0) {
        close(ends[1]);
        wait_and_sweep(ends[0], setting);
    }
    sf_status status = pid > 0 ? SF_OK : sf_fail_errno(errno, "cannot start a process");
    *sweeper = (struct sf_sweeper){pid > 0 ? pid : 0, ends[1]};
    if (ends[0] >= 0)
        close(ends[0]);
    free(setting);
    return status;
}

void sf_sweeper_stop(struct sf_sweeper *sweeper)
{
    if (sweeper->lifeline >= 0)
        close(sweeper->lifeline);
    if (sweeper->pid > 0) {
        kill(sweeper->pid, SIGCONT);
        waitpid(sweeper->pid, NULL, 0);
    }
    *sweeper = (struct sf_sweeper){.lifeline = -1};
}
