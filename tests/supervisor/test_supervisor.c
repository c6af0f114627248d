/* The job is this program again, which writes on the board what a checkpointer would, or worse. */
#include "base/system.h"
#include "supervisor/job.h"
#include "supervisor/supervisor.h"
#include "support/fixture.h"

#include <sys/wait.h>
#include <unistd.h>

static struct sf_run_event last_event;

static struct sf_rank_entry *take_entry(uint32_t rank)
{
    static struct sf_shm shms[2];
    size_t number;
    if (sf_shm_open(&shms[rank]) != SF_OK ||
        sf_shm_take_entry(&shms[rank], "/run", rank, &number, &(bool){0}) != SF_OK)
        _exit(99);
    struct sf_rank_entry *entry = &shms[rank].header->entries[number];
    entry->step = 7;
    entry->beats = 1;
    return entry;
}

static _Noreturn void play(const char *role)
{
    struct sf_rank_entry *entry = take_entry(0);
    if (strcmp(role, "outlives a dead rank") == 0)
        take_entry(1);
    entry->stopped_by = strcmp(role, "writes nonsense") == 0 ? 1000 : SIGUSR1;
    entry->pid = 0;
    _exit(1);
}

static void keep_event(const struct sf_run_options *options, const struct sf_run_event *event)
{
    (void)options;
    if (event->kind != SF_RUN_SUMMARY)
        last_event = *event;
}

static int supervise(const char *role)
{
    struct sf_run_options options = SF_RUN_OPTIONS_DEFAULT;
    options.command = (char *[]){"/proc/self/exe", (char *)role, NULL};
    options.max_restarts = 1;
    options.report = keep_event;
    int exit_status;
    OK(sf_supervise(&options, &exit_status));
    return exit_status;
}

TEST(a_job_that_saved_for_a_signal_of_its_own_is_not_restarted)
{
    REQUIRE(supervise("saves") == 128 + SIGUSR1);
    REQUIRE(last_event.kind == SF_RUN_STOPPED && last_event.saved && last_event.step == 7);
    REQUIRE(last_event.restarts == 0);
}

TEST(saving_beside_a_dead_rank_or_for_no_signal_is_not_preemption)
{
    REQUIRE(supervise("outlives a dead rank") == 1 && last_event.restarts == 1);
    REQUIRE(supervise("writes nonsense") == 1 && last_event.restarts == 1);
}

TEST(a_pid_that_is_not_the_jobs_is_not_signalled)
{
    struct sf_shm shm;
    pid_t told[SF_RANK_ENTRIES] = {0};
    OK(sf_shm_create(&shm, 0));
    struct sf_rank_entry *entry = take_entry(0);
    /* Signal 0 delivers nothing. */
    const pid_t strangers[] = {getpid(), getppid(), -1};
    for (size_t i = 0; i < SF_COUNT(strangers); i++) {
        entry->pid = strangers[i];
        REQUIRE(!sf_entries_signal(&shm, 0, told));
    }
    sf_shm_close(&shm);
}

TEST(polling_is_not_work_and_computing_or_reading_is)
{
    struct sf_process then[100], now[100];
    for (int i = 0; i < 100; i++) {
        now[i] = then[i] = (struct sf_process){.pid = i + 1, .cpu_seconds = 500};
        now[i].cpu_seconds += 0.04;
        now[i].io_bytes += 4096;
    }
    struct sf_processes before = {then, 100, 100}, after = {now, 100, 100};
    REQUIRE(!sf_processes_worked(&before, &after, 2));
    now[50].io_bytes += SF_MIB;
    REQUIRE(sf_processes_worked(&before, &after, 2));
    now[50].io_bytes = 0;
    now[60].cpu_seconds += 1;
    REQUIRE(sf_processes_worked(&before, &after, 2));
}

TEST(the_work_of_a_grandchild_in_its_own_session_is_seen)
{
    struct sf_supervised job;
    int refusal;
    struct sf_shm shm;
    OK(sf_shm_create(&shm, 0));
    OK(sf_supervised_open(&job, SF_SHM_VARIABLE));
    char *words[] = {"sh", "-c", "setsid sh -c 'while :; do :; done' & wait", NULL};
    OK(sf_supervised_start(&job, &(struct sf_launch){.words = words}, &job.command, &refusal));
    bool worked = false, rested = false;
    for (int i = 0; i < 500 && !worked; i++) {
        sf_sleep(0.02);
        worked = sf_supervised_worked(&job, 0.1) && i > 5;
    }
    sf_processes_signal(&job.earlier, SIGSTOP);
    for (int i = 0; i < 500 && !rested; i++)
        rested = !sf_supervised_worked(&job, 0.1);
    OK(sf_supervised_kill(&job));
    sf_supervised_close(&job);
    sf_shm_close(&shm);
    REQUIRE(worked && rested && waitpid(-1, NULL, WNOHANG) < 0);
}

int main(int count, char **words)
{
    if (count > 1)
        play(words[1]);
    const struct CMUnitTest tests[] = {
        ENTRY(a_job_that_saved_for_a_signal_of_its_own_is_not_restarted),
        ENTRY(saving_beside_a_dead_rank_or_for_no_signal_is_not_preemption),
        ENTRY(a_pid_that_is_not_the_jobs_is_not_signalled),
        ENTRY(polling_is_not_work_and_computing_or_reading_is),
        ENTRY(the_work_of_a_grandchild_in_its_own_session_is_seen)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
