#include "support/faults.h"
#include "support/fixture.h"

#include <errno.h>

static struct model model;

/* One job's life: resume, save the next step with keep=1, and close. */
static sf_status save_next_step(void)
{
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.keep = 1;
    sf_checkpointer *checkpointer;
    SF_TRY(sf_open(location, &options, &checkpointer));
    int64_t step;
    sf_status status = sf_restore(checkpointer, &model.state, NULL, &step);
    if (status == SF_OK)
        status = save_step(checkpointer, &model, step + 1, NULL);
    OK(sf_close(checkpointer));
    return status;
}

static void fail_each_call(enum fault_kind kind, int number, int64_t old_step)
{
    long call = 1;
    for (bool struck = true; struck; call += case_stride()) {
        clear_location();
        if (old_step > 0)
            OK(save_next_step());
        take_warnings("");
        faults_arm(call, kind, number);
        sf_status status = save_next_step();
        struck = faults.struck;
        faults_arm(0, FAIL_ONCE, 0);
        bool warned = take_warnings("") > 0;
        REQUIRE(!struck || status != SF_OK || warned);

        int64_t step = restored_step(&model);
        REQUIRE(step == old_step + 1 || (status != SF_OK && step == old_step));
        if (status != SF_OK && kind == FAIL_ONCE)
            REQUIRE(step == old_step && count_files("step-") == 3 * (size_t)old_step);
        OK(save_next_step());
        REQUIRE(restored_step(&model) == step + 1 && count_files("step-") == 3);
    }
    REQUIRE(call > 30);
}

TEST(failing_each_call_in_turn_leaves_the_old_or_the_new_snapshot)
{
    fail_each_call(FAIL_ONCE, EIO, 1);
    fail_each_call(FAIL_ONCE, ENOSPC, 0);
}

TEST(so_does_a_drive_that_dies_at_each_call)
{
    fail_each_call(FAIL_FROM_THEN_ON, EIO, 1);
}

TEST(so_does_each_call_of_the_thread_pool)
{
    faults.no_uring = true;
    fail_each_call(FAIL_ONCE, ENOSPC, 1);
}

/* A power cut on ext4 cannot show a missing sync of the directory, so this watches the calls. */
TEST(nothing_is_published_removed_or_reported_before_what_precedes_it_is_synced)
{
    sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
    for (int64_t step = 1; step <= 3; step++) {
        OK(save_step(checkpointer, &model, step, NULL));
        REQUIRE(!faults.directory_dirty && !faults.data_dirty && faults.unsafe_steps == 0);
    }
    OK(sf_close(checkpointer));
}

__attribute__((constructor)) static void make_model(void)
{
    model_init(&model, 2 * SF_MIB + 1);
}

MAIN(ENTRY(failing_each_call_in_turn_leaves_the_old_or_the_new_snapshot),
     ENTRY(so_does_a_drive_that_dies_at_each_call), ENTRY(so_does_each_call_of_the_thread_pool),
     ENTRY(nothing_is_published_removed_or_reported_before_what_precedes_it_is_synced))
