/* A job's first step and its last: taking the run, and leaving nothing unstored. */
#include "checkpointer/checkpointer.h"
#include "support/faults.h"
#include "support/fixture.h"

#include <errno.h>
#include <unistd.h>

static struct model model;

static sf_checkpointer *start(uint64_t every, int64_t from)
{
    struct sf_options options = SF_OPTIONS_DEFAULT;
    sf_checkpointer *checkpointer;
    options.every = every;
    options.keep = 2;
    OK(sf_open(location, &options, &checkpointer));
    OK(sf_restore(checkpointer, &model.state, &(struct sf_selector){.step = from}, &from));
    return checkpointer;
}

static sf_status step(sf_checkpointer *checkpointer, int64_t number)
{
    model_set(&model, number);
    return sf_step(checkpointer, number, &model.state, NULL);
}

static void train(int64_t first, int64_t last)
{
    sf_checkpointer *checkpointer = start(1, -1);
    for (int64_t number = first; number <= last; number++)
        OK(step(checkpointer, number));
    OK(sf_close(checkpointer));
}

static void write_empty(const char *name)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", location, name);
    write_text(path, "");
}

TEST(a_living_job_keeps_its_run_though_it_has_no_snapshot_yet)
{
    sf_checkpointer *first = start(1000, -1);
    OK(step(first, 1));
    size_t files = count_files("");
    sf_checkpointer *second = start(1000, -1);
    FAILS(step(second, 1), SF_SUPERSEDED, "another job is running there");
    assert_int_equal(count_files(""), files);
    OK(sf_close(second));
    OK(sf_finish(first, &model.state));
    assert_string_equal(listing(), "1");
    assert_int_equal(count_files("holder"), 0);
}

TEST(a_job_on_another_machine_is_replaced_only_once_its_silence_has_lasted)
{
    train(1, 1);
    write_empty("holder-1-00000001-0000000000000001.sf");
    sf_checkpointer *checkpointer = start(1, -1);
    bool due;
    checkpointer->lease.silent_since -= 10;
    assert_int_equal(sf_due(checkpointer, 2, SF_FOR_STEP, 0, &due), SF_PENDING);
    REQUIRE(count_files("attempt") == 1 && take_warnings("has fallen silent") == 1);
    checkpointer->lease.silent_since -= 10;
    OK(step(checkpointer, 2));
    OK(sf_close(checkpointer));
    assert_string_equal(listing(), "1 2");
    assert_int_equal(count_files("holder"), 0);
}

TEST(a_death_on_this_machine_is_not_waited_for)
{
    sf_checkpointer *dead = start(1000, -1);
    OK(step(dead, 1));
    lose_presence(dead);
    sf_checkpointer *checkpointer = start(1000, -1);
    bool due;
    OK(sf_due(checkpointer, 1, SF_FOR_STEP, 0, &due));
    OK(sf_close(checkpointer));
    OK(sf_close(dead));
}

TEST(a_job_that_ends_after_another_has_restored_is_not_buried)
{
    sf_checkpointer *first = start(1, -1);
    OK(step(first, 1));
    OK(sf_wait(first, SF_UNTIL_PRUNED, SF_FOREVER));
    sf_checkpointer *second = start(1, -1);
    OK(step(first, 2));
    OK(sf_close(first));
    FAILS(step(second, 2), SF_EXISTS, "has stored step 2");
    int64_t done;
    OK(sf_restore(second, &model.state, NULL, &done));
    OK(step(second, done + 1));
    OK(sf_close(second));
    assert_string_equal(listing(), "2 3");
}

TEST(a_rollback_is_durable_when_its_first_step_returns)
{
    train(1, 5);
    sf_checkpointer *checkpointer = start(1000, 4);
    assert_string_equal(listing(), "4 5");
    OK(step(checkpointer, 5));
    assert_string_equal(listing(), "4 5* 5");
    OK(step(checkpointer, 6));
    OK(sf_close(checkpointer));
    assert_string_equal(listing(), "4 5* 5");
}

TEST(finishing_stores_the_last_step_once_and_closing_says_what_it_leaves)
{
    sf_checkpointer *checkpointer = start(2, -1);
    for (int64_t number = 1; number <= 3; number++)
        OK(step(checkpointer, number));
    OK(sf_close(checkpointer));
    assert_int_equal(take_warnings("after step 2, up to step 3, is not stored"), 1);
    for (int64_t number = 3; number <= 4; number++) {
        checkpointer = start(2, -1);
        OK(step(checkpointer, number));
        OK(sf_finish(checkpointer, &model.state));
        REQUIRE(take_warnings("") == 0 && restored_step(&model) == number);
    }
    REQUIRE(count_files(".3-1-") == 3 && count_files(".3-2-") == 0);
}

/* Each call in turn is the last before a kill, so some fall between a commit and its pruning. */
TEST(whatever_a_killed_job_left_is_gone_before_the_next_one_writes)
{
    bool struck = true, saw_excess = false;
    for (long call = 1; struck; call++) {
        clear_location();
        train(1, 2);
        sf_checkpointer *checkpointer = start(1000, -1);
        OK(step(checkpointer, 3));
        faults_arm(call, FAIL_FROM_THEN_ON, EIO);
        (void)save_step(checkpointer, &model, 3, NULL);
        (void)sf_close(checkpointer);
        struck = faults.struck;
        faults_reset();
        saw_excess |= count_files(".commit") > 2;

        checkpointer = start(1000, -1);
        OK(step(checkpointer, 4));
        REQUIRE(count_files(".commit") == 2 && count_files("step-") == 6);
        OK(sf_close(checkpointer));
    }
    REQUIRE(saw_excess);
}

__attribute__((constructor)) static void make_model(void)
{
    model_init(&model, 100);
}

MAIN(ENTRY(a_living_job_keeps_its_run_though_it_has_no_snapshot_yet),
     ENTRY(a_job_on_another_machine_is_replaced_only_once_its_silence_has_lasted),
     ENTRY(a_death_on_this_machine_is_not_waited_for),
     ENTRY(a_job_that_ends_after_another_has_restored_is_not_buried),
     ENTRY(a_rollback_is_durable_when_its_first_step_returns),
     ENTRY(finishing_stores_the_last_step_once_and_closing_says_what_it_leaves),
     ENTRY(whatever_a_killed_job_left_is_gone_before_the_next_one_writes))
