/* Starts a credential process, and reads its answer. Nothing that it prints is ever quoted. */
#include "volume/s3/process.h"

#include "base/environment.h"
#include "base/system.h"

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>

enum { MAX_ANSWER_BYTES = 64 << 10 };

/* The build makes it from ask_botocore.py. */
extern const char sf_ask_botocore[];

/* Returns an errno. In a session of its own, it outlives the signal that asks a job for a last
 * snapshot, and cannot wait at the terminal. */
static int start(char *const *words, char *const *environment, int output, pid_t *pid)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    int cause = posix_spawnp(pid, words[0], &files, &attributes, words, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return cause;
}

/* It stops at a whole answer, since a forked child or a daemon may keep the pipe open. */
static json_t *read_answer(int pipe, double deadline)
{
    char text[MAX_ANSWER_BYTES];
    size_t size = 0;
    json_t *answer = NULL;
    while (!answer && size < sizeof text && sf_now_seconds() < deadline) {
        if (poll(&(struct pollfd){.fd = pipe, .events = POLLIN}, 1, 100) <= 0)
            continue;
        ssize_t got = read(pipe, text + size, sizeof text - size);
        if (got == 0 || (got < 0 && errno != EINTR))
            break;
        size += got > 0 ? (size_t)got : 0;
        answer = json_loadb(text, size, 0, NULL);
    }
    explicit_bzero(text, size);
    return answer;
}

/* It has a second in which to end by itself, since it may be caching what it printed. */
static void end(pid_t pid)
{
    for (double deadline = sf_now_seconds() + 1; sf_now_seconds() < deadline; sf_sleep(0.002))
        if (waitpid(pid, NULL, WNOHANG) != 0)
            return;
    kill(-pid, SIGKILL);
    waitpid(pid, NULL, 0);
}

sf_status sf_s3_process_ask(char *const *environment, double patience_seconds, json_t **answer)
{
    char *own = (char *)sf_variable_in(environment, "STILLFRAME_CREDENTIAL_PROCESS");
    char *python = (char *)sf_variable_in(environment, "STILLFRAME_PYTHON");
    char *by_shell[] = {"/bin/sh", "-c", own, NULL};
    char *by_python[] = {*python ? python : "python3", "-c", (char *)sf_ask_botocore, NULL};
    char *const *words = *own ? by_shell : by_python;
    int ends[2];
    pid_t pid;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return sf_fail_errno(errno, "cannot ask for keys");
    double deadline = sf_now_seconds() + patience_seconds;
    int cause = start(words, environment, ends[1], &pid);
    close(ends[1]);
    *answer = cause == 0 ? read_answer(ends[0], deadline) : NULL;
    close(ends[0]);
    if (cause != 0)
        return sf_fail(cause == ENOENT ? SF_UNSUPPORTED : SF_IO, "%.300s does not start (%s)",
                       words[0], strerror(cause));
    bool late = sf_now_seconds() >= deadline;
    end(pid);
    const char *name = *own ? "STILLFRAME_CREDENTIAL_PROCESS" : "botocore";
    const char *problem = *own ? NULL : json_string_value(json_object_get(*answer, "Problem"));
    if (json_is_object(*answer) && !problem)
        return SF_OK;
    sf_status status =
        json_object_get(*answer, "Missing")
            ? sf_fail(SF_UNSUPPORTED, "%.300s has no botocore", words[0])
        : problem ? sf_fail(SF_DENIED, "botocore gives no keys: %.600s", problem)
        : late    ? sf_fail(SF_UNREACHABLE, "%s gave no keys within %.0f s", name, patience_seconds)
                  : sf_fail(SF_DENIED, "%s printed no JSON object. Run %s by hand to see why", name,
                         *own ? "it" : "`aws sts get-caller-identity`");
    json_decref(*answer);
    *answer = NULL;
    return status;
}
