#include "support/faults.h"
#include "support/fixture.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static struct model model;
static _Atomic int64_t *reported_durable;

static pid_t start_job(int64_t steps)
{
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child > 0)
        return child;
    sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
    int64_t done;
    if (sf_restore(checkpointer, &model.state, NULL, &done) != SF_OK)
        _exit(1);
    for (int64_t step = done + 1; step <= done + steps; step++) {
        model_set(&model, step);
        if (sf_step(checkpointer, step, &model.state, NULL) != SF_OK ||
            sf_wait(checkpointer, SF_UNTIL_DURABLE, SF_FOREVER) != SF_OK)
            _exit(1);
        *reported_durable = step;
    }
    _exit(sf_close(checkpointer) != SF_OK);
}

/* Returns whether the job was killed. */
static bool reap_and_check(pid_t child)
{
    int status;
    REQUIRE(waitpid(child, &status, 0) == child);
    REQUIRE(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    int64_t step = restored_step(&model);
    REQUIRE(step == *reported_durable || step == *reported_durable + 1);
    assert_int_equal(take_warnings("damaged"), 0);
    *reported_durable = step;
    return status != 0;
}

TEST(kill_9_at_seeded_moments_leaves_the_old_or_the_new_snapshot)
{
    uint64_t seed = 5;
    size_t caught_writing = 0;
    *reported_durable = 0;
    for (size_t round = 0; round < rounds(200); round++) {
        int64_t before = *reported_durable;
        pid_t child = start_job(1000);
        /* Most rounds first let it get going, however slow the machine is. */
        while (round % 4 != 0 && *reported_durable == before && kill(child, 0) == 0 &&
               waitpid(child, NULL, WNOHANG) == 0)
            usleep(100);
        usleep((unsigned)(next_random(&seed) % 20000));
        kill(child, SIGKILL);
        REQUIRE(reap_and_check(child));
        caught_writing += count_files(".part") > 0;
    }
    print_message("%zu kills, %zu with a file half written\n", rounds(200), caught_writing);
    REQUIRE(caught_writing > 0);
}

TEST(so_does_kill_9_at_each_call)
{
    long call = 1;
    for (bool killed = true; killed; call++) {
        clear_location();
        *reported_durable = 0;
        faults_arm(call, DIE, 0);
        pid_t child = start_job(2);
        faults_arm(0, FAIL_ONCE, 0);
        killed = reap_and_check(child);
        REQUIRE(!reap_and_check(start_job(1)));
        REQUIRE(count_files("step-") == 3 && count_files(".part") == 0);
    }
    REQUIRE(call > 60);
}

__attribute__((constructor)) static void make_model(void)
{
    model_init(&model, 3 * SF_MIB);
    reported_durable = mmap(NULL, sizeof *reported_durable, PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

MAIN(ENTRY(kill_9_at_seeded_moments_leaves_the_old_or_the_new_snapshot),
     ENTRY(so_does_kill_9_at_each_call))
