/* Starts the job's command, and ends every process that descends from it. */
#include "supervisor/job.h"

#include "base/system.h"

#include <sys/prctl.h>
#include <sys/wait.h>

/* A killed process may take long to give back pinned memory and its GPU. */
enum { KILL_SECONDS = 120 };
#define POLL_SECONDS 0.01

static sf_status list_members(const struct sf_supervised *job, struct sf_processes *list)
{
    SF_TRY(sf_processes_list(list));
    pid_t self = getpid();
    for (size_t i = 0; i < list->count; i++) {
        struct sf_process *process = &list->items[i];
        process->chosen = process->parent == self && process->pid != job->standby &&
                          !sf_processes_include(&job->bystanders, process);
    }
    sf_processes_keep_families(list);
    return SF_OK;
}

sf_status sf_supervised_open(struct sf_supervised *job, const char *variable)
{
    *job = (struct sf_supervised){.sweeper.lifeline = -1};
    getrlimit(RLIMIT_NOFILE, &job->open_files);
    sf_raise_limit(RLIMIT_NOFILE);
    SF_TRY(sf_processes_check());
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        return sf_fail_errno(errno, "cannot adopt the job's orphans");
    SF_TRY(sf_sweeper_start(&job->sweeper, variable));
    return sf_processes_list(&job->bystanders);
}

static _Noreturn void become(const struct sf_supervised *job, const struct sf_launch *launch,
                             pid_t parent, int report)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() == parent) {
        for (size_t i = 0; i < SF_COUNT(launch->settings) && launch->settings[i]; i++)
            putenv(launch->settings[i]);
        if (launch->inherited)
            fcntl(launch->inherited, F_SETFD, 0);
        setrlimit(RLIMIT_NOFILE, &job->open_files);
        sigprocmask(SIG_SETMASK, &launch->mask, NULL);
        execvp(launch->words[0], launch->words);
    }
    int number = errno;
    _exit(write(report, &number, sizeof number) < 0 ? 126 : 127);
}

sf_status sf_supervised_start(const struct sf_supervised *job, const struct sf_launch *launch,
                              pid_t *started, int *refusal)
{
    int report[2];
    *refusal = 0;
    if (pipe2(report, O_CLOEXEC) != 0)
        return sf_fail_errno(errno, "cannot make a pipe");
    pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        become(job, launch, parent, report[1]);
    sf_status status = pid > 0 ? SF_OK : sf_fail_errno(errno, "cannot start a process");
    close(report[1]);
    if (read(report[0], refusal, sizeof *refusal) != sizeof *refusal)
        *refusal = 0;
    close(report[0]);
    *started = pid > 0 ? pid : 0;
    return status;
}

void sf_supervised_reap(struct sf_supervised *job)
{
    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
        if (pid == job->sweeper.pid)
            job->sweeper.pid = 0;
        if (pid == job->standby)
            job->standby = 0;
        if (pid == job->command) {
            job->command = 0;
            job->wait_status = wait_status;
        }
    }
}

bool sf_supervised_worked(struct sf_supervised *job, double seconds)
{
    bool listed = list_members(job, &job->members) == SF_OK;
    sf_processes_read_io(&job->members);
    bool worked = !listed || sf_processes_worked(&job->earlier, &job->members, seconds);
    struct sf_processes latest = job->members;
    job->members = job->earlier;
    job->earlier = latest;
    return worked;
}

bool sf_supervised_was_frozen(const struct sf_supervised *job)
{
    for (size_t i = 0; i < job->earlier.count; i++)
        if (job->earlier.items[i].state == 'T')
            return true;
    return false;
}

/* Looks twice, since a listing can miss the child of a process that forks and exits. */
static bool is_gone(struct sf_supervised *job)
{
    for (int look = 0; look < 2; look++) {
        sf_supervised_reap(job);
        if (list_members(job, &job->members) != SF_OK || job->members.count > 0)
            return false;
    }
    return true;
}

bool sf_supervised_ask_to_end(struct sf_supervised *job, int signal, double seconds)
{
    double deadline = sf_now_seconds() + seconds;
    for (; !is_gone(job); signal = 0) {
        if (sf_now_seconds() >= deadline)
            return false;
        if (signal) {
            sf_processes_signal(&job->members, signal);
            sf_processes_signal(&job->members, SIGCONT);
        }
        sf_sleep(POLL_SECONDS);
    }
    return true;
}

sf_status sf_supervised_kill(struct sf_supervised *job)
{
    /* Counts rounds and not the clock, which runs on while this process is suspended. */
    for (int round = 0; !is_gone(job); round++) {
        if (round * POLL_SECONDS > KILL_SECONDS)
            return job->members.count == 0
                       ? SF_IO
                       : sf_fail(SF_IO,
                                 "process %d of the job outlived SIGKILL by %d s: it is stuck in "
                                 "a driver, or is another user's. End it, or restart the machine",
                                 job->members.items[0].pid, KILL_SECONDS);
        sf_processes_signal(&job->members, SIGKILL);
        sf_sleep(POLL_SECONDS);
    }
    return SF_OK;
}

void sf_supervised_close(struct sf_supervised *job)
{
    sf_sweeper_stop(&job->sweeper);
    sf_processes_free(&job->bystanders);
    sf_processes_free(&job->members);
    sf_processes_free(&job->earlier);
}
