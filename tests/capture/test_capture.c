/* The drain, the fence and the spare under faults and races. tests/python/gpu has the real GPU. */
#include "checkpointer/checkpointer.h"
#include "shm/shm.h"
#include "support/fake_gpu.h"
#include "support/fixture.h"

#include <signal.h>

static struct model model;

enum { BIAS = 1, NORM = 3, WEIGHT = 4 };

static sf_checkpointer *start(size_t weight_bytes, uint64_t staging_bytes, uint64_t spare_bytes)
{
    fake_gpu_start();
    model_init(&model, weight_bytes);
    model.tensors[BIAS].device = model.tensors[NORM].device = model.tensors[WEIGHT].device = 0;
    model.tensors[BIAS].flags = model.tensors[WEIGHT].flags = SF_TENSOR_STABLE;
    model_set(&model, 1);
    clear_location();
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.every = 1;
    options.keep = 0;
    options.staging_bytes = staging_bytes;
    options.spare_bytes = spare_bytes;
    sf_checkpointer *checkpointer;
    OK(sf_open(location, &options, &checkpointer));
    return checkpointer;
}

static void finish(sf_checkpointer *checkpointer)
{
    OK(sf_close(checkpointer));
    fake_gpu_stop();
    assert_int_equal(fake_gpu.allocated_bytes, 0);
    assert_int_equal(fake_gpu.pinned, 0);
    model_free(&model);
}

static struct sf_stats stats_of(sf_checkpointer *checkpointer)
{
    struct sf_stats stats = {.size = sizeof stats};
    sf_get_stats(checkpointer, &stats);
    return stats;
}

static void set_tensor(void *context, int64_t step)
{
    struct sf_tensor *tensor = context;
    uint64_t number = (uint64_t)(tensor - model.tensors);
    fill_random(tensor->data, (size_t)tensor->shape[0], (uint64_t)step * MODEL_TENSORS + number);
}

/* The forward pass changes what is not stable; the optimizer, after the fence, the rest. */
static void train(sf_checkpointer *checkpointer, int64_t step, unsigned forward_us)
{
    set_tensor(&model.tensors[0], step);
    fake_gpu_queue(set_tensor, &model.tensors[NORM], step, forward_us);
    OK(sf_fence(checkpointer, NULL));
    fake_gpu_queue(set_tensor, &model.tensors[BIAS], step, 0);
    fake_gpu_queue(set_tensor, &model.tensors[WEIGHT], step, 0);
}

static void require_stored(sf_checkpointer *checkpointer, int64_t step)
{
    OK(sf_restore(checkpointer, &model.state, &(struct sf_selector){.step = step}, &step));
    REQUIRE(model_is(&model, step));
}

TEST(whatever_the_limits_and_the_timing_a_snapshot_holds_the_state_at_the_call)
{
    static const uint64_t stagings[] = {SF_AUTO, 1, 4 * SF_MIB};
    static const uint64_t spares[] = {SF_AUTO, 0, 5 * SF_MIB, 64 * SF_KIB};
    for (uint64_t round = 0; round < rounds(24); round++) {
        uint64_t seed = round;
        uint64_t staging = stagings[round % 3];
        uint64_t spare = spares[round % 4];
        sf_checkpointer *checkpointer =
            start(1 + next_random(&seed) % (9 * SF_MIB), staging, spare);
        model.tensors[BIAS].device = (int)(next_random(&seed) % 2);
        fake_gpu.copy_delay_us = next_random(&seed) % 3000;
        for (int64_t step = 1; step <= 4; step++) {
            OK(next_random(&seed) % 4 == 0 ? sf_save(checkpointer, step, &model.state, NULL)
                                           : sf_step(checkpointer, step, &model.state, NULL));
            train(checkpointer, step + 1, (unsigned)(next_random(&seed) % 8000));
        }
        OK(sf_wait(checkpointer, SF_UNTIL_DURABLE, SF_FOREVER));
        struct sf_stats stats = stats_of(checkpointer);
        REQUIRE(stats.committed == 4 && stats.staging_bytes <= sf_max(staging, 2 * SF_MIB));
        REQUIRE(spare == SF_AUTO || stats.spare_peak_bytes <= 2 * spare);
        for (int64_t step = 1; step <= 4; step++)
            require_stored(checkpointer, step);
        finish(checkpointer);
    }
}

TEST(the_fence_uses_the_spare_only_if_the_gpu_would_go_idle_and_the_drain_is_paced)
{
    sf_checkpointer *checkpointer = start(260 * SF_MIB, SF_AUTO, SF_AUTO);
    OK(sf_step(checkpointer, 1, &model.state, NULL));
    fake_gpu.looks_busy = true;
    OK(sf_fence(checkpointer, NULL));
    fake_gpu.looks_busy = false;
    REQUIRE(stats_of(checkpointer).spare_peak_bytes <= 2 * SF_MIB);
    assert_int_equal(fake_gpu.largest_batch_bytes, 32 * SF_MIB);

    fake_gpu.copy_delay_us = 20000;
    model_set(&model, 2);
    OK(sf_step(checkpointer, 2, &model.state, NULL));
    OK(sf_fence(checkpointer, NULL));
    OK(sf_wait(checkpointer, SF_UNTIL_DURABLE, SF_FOREVER));
    struct sf_stats stats = stats_of(checkpointer);
    REQUIRE(stats.spare_peak_bytes > 64 * SF_MIB && stats.spare_bytes == 128 * SF_MIB);
    finish(checkpointer);
}

TEST(blocks_are_checked_just_ahead_of_the_store_and_not_all_at_once)
{
    sf_checkpointer *checkpointer = start(20 * SF_MIB, SF_AUTO, SF_AUTO);
    struct sf_planning planning = {.staging_limit = SF_AUTO};
    const struct sf_plan *plan;
    struct sf_snapshot snapshot;
    struct sf_capture *capture;
    OK(sf_plan_build(&model.state, &planning, &plan));
    OK(sf_snapshot_open(&snapshot, plan));
    OK(sf_capture_open(NULL, SF_AUTO, 0, &capture));
    OK(sf_capture_start(capture, &snapshot, NULL));
    sf_capture_protect(capture, SF_PROTECT_BY_WAITING, NULL);
    sf_sleep(0.1);
    snapshot.blocks[plan->block_count - 2].slot->buffer.data[0] ^= 1;
    struct sf_block_source *source = sf_capture_blocks(capture);
    for (struct sf_block *block; (block = source->ops->next(source));)
        source->ops->release(source, block, SF_OK);
    FAILS(source->ops->finish(source, SF_OK), SF_TORN, "changed");
    sf_capture_close(capture);
    sf_snapshot_close(&snapshot);
    sf_plan_release(plan);
    finish(checkpointer);
}

TEST(the_spare_is_taken_at_the_start_and_no_snapshot_or_restore_takes_more)
{
    for (int chosen = 0; chosen <= 1; chosen++) {
        sf_checkpointer *checkpointer = start(140 * SF_MIB, SF_AUTO, chosen ? 6 * SF_MIB : SF_AUTO);
        OK(sf_prepare(checkpointer, &model.state));
        uint64_t held = fake_gpu.allocated_bytes;
        assert_int_equal(held / SF_MIB, chosen ? 6 : 128);
        OK(sf_step(checkpointer, 1, &model.state, NULL));
        OK(sf_fence(checkpointer, NULL));
        assert_int_equal(fake_gpu.allocated_bytes, held);
        OK(sf_save(checkpointer, 2, &model.state, NULL));
        assert_int_equal(fake_gpu.allocated_bytes, held);
        require_stored(checkpointer, 1);
        assert_int_equal(fake_gpu.allocated_bytes, held);
        finish(checkpointer);
    }
}

TEST(a_chosen_spare_that_does_not_fit_is_refused_before_any_snapshot)
{
    sf_checkpointer *checkpointer = start(SF_MIB, SF_AUTO, 9 * SF_GIB);
    FAILS(sf_prepare(checkpointer, &model.state), SF_NO_MEMORY, "Lower spare_bytes");
    finish(checkpointer);
}

static struct sf_stats stats_of_a_save(uint64_t spare_bytes)
{
    sf_checkpointer *checkpointer = start(20 * SF_MIB, SF_AUTO, spare_bytes);
    fake_gpu.copy_delay_us = 5000;
    OK(sf_save(checkpointer, 1, &model.state, NULL));
    struct sf_stats stats = stats_of(checkpointer);
    finish(checkpointer);
    return stats;
}

TEST(the_stats_name_the_spare_that_would_have_saved_the_wait)
{
    for (uint64_t spare_bytes = 0; spare_bytes <= 5 * SF_MIB; spare_bytes += 5 * SF_MIB) {
        struct sf_stats stats = stats_of_a_save(spare_bytes);
        REQUIRE(stats.spare_wanted_bytes > 20 * SF_MIB && stats.spare_wanted_bytes <= 22 * SF_MIB);
        REQUIRE(stats.spare_would_save_seconds > 0);
        REQUIRE(stats.spare_would_save_seconds <= stats.blocked_seconds);
        stats = stats_of_a_save(stats.spare_wanted_bytes);
        REQUIRE(stats.spare_wanted_bytes == 0 && stats.spare_would_save_seconds == 0);
    }
}

TEST(nothing_is_freed_beside_a_collective_and_what_waits_for_it_does_not_pile_up)
{
    sf_checkpointer *checkpointer = start(5 * SF_MIB, SF_AUTO, SF_AUTO);
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.every = 1;
    fake_gpu.collective_pending = true;
    for (int64_t step = 1; step <= 9; step += 2) {
        model.sizes[WEIGHT] = 5 * SF_MIB;
        model_set(&model, step);
        OK(sf_step(checkpointer, step, &model.state, NULL));
        OK(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER));
        /* A state that shrinks gives up some of its staging memory. */
        model.sizes[WEIGHT] = SF_MIB;
        model_set(&model, step + 1);
        OK(sf_save(checkpointer, step + 1, &model.state, NULL));
        OK(sf_close(checkpointer));
        OK(sf_open(location, &options, &checkpointer));
        require_stored(checkpointer, step + 1);
        REQUIRE(fake_gpu.allocated_bytes / SF_MIB == 128 && fake_gpu.pinned <= 8);
    }
    assert_int_equal(fake_gpu.deadlocks, 0);
    assert_int_equal(take_warnings("pending collective"), 6);

    bool due;
    fake_gpu.collective_pending = false;
    OK(sf_due(checkpointer, 10, SF_FOR_STEP, SF_FOREVER, &due));
    REQUIRE(fake_gpu.allocated_bytes == 0 && fake_gpu.pinned == 0);
    finish(checkpointer);
}

TEST(a_nearly_full_gpu_gives_up_no_memory_and_unpinned_staging_works)
{
    sf_checkpointer *checkpointer = start(5 * SF_MIB, SF_AUTO, SF_AUTO);
    fake_gpu.free_bytes = 900 * SF_MIB;
    fake_gpu.refuse_pinning = true;
    OK(sf_save(checkpointer, 1, &model.state, NULL));
    train(checkpointer, 2, 0);
    require_stored(checkpointer, 1);
    assert_int_equal(stats_of(checkpointer).spare_peak_bytes, 0);
    assert_int_equal(take_warnings(""), 2);
    finish(checkpointer);
}

static void tear(sf_checkpointer *checkpointer, int64_t step)
{
    fake_gpu.copies_held = true;
    OK(sf_step(checkpointer, step, &model.state, NULL));
    fake_gpu_queue(set_tensor, &model.tensors[WEIGHT], 99, 0);
    fake_gpu_queue(set_tensor, &model.tensors[BIAS], 99, 0);
    fake_gpu_synchronize();
    fake_gpu.copies_held = false;
    OK(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER));
}

TEST(a_torn_snapshot_is_dropped_retaken_and_not_torn_again_even_after_a_restart)
{
    sf_checkpointer *checkpointer = start(5 * SF_MIB, SF_AUTO, SF_AUTO);
    OK(sf_close(checkpointer));
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.every = 10;
    OK(sf_open(location, &options, &checkpointer));
    model.tensors[NORM].device = SF_HOST;
    tear(checkpointer, 10);
    assert_int_equal(take_warnings("step 10: bias, weight changed"), 1);
    assert_int_equal(count_files("step-"), 0);
    model_set(&model, 11);
    tear(checkpointer, 11);
    OK(sf_close(checkpointer));

    OK(sf_open(location, &options, &checkpointer));
    require_stored(checkpointer, 11);
    model_set(&model, 20);
    tear(checkpointer, 20);
    require_stored(checkpointer, 20);
    finish(checkpointer);
}

TEST(closing_after_a_drop_that_nothing_retook_fails)
{
    sf_checkpointer *checkpointer = start(SF_MIB, SF_AUTO, SF_AUTO);
    model.tensors[NORM].device = SF_HOST;
    tear(checkpointer, 1);
    FAILS(sf_close(checkpointer), SF_TORN, "step 1 is not in");
    finish(NULL);
}

TEST(digests_made_ahead_are_used_only_if_nothing_moved)
{
    sf_checkpointer *checkpointer = start(4 * SF_MIB, SF_AUTO, SF_AUTO);
    OK(sf_step(checkpointer, 1, &model.state, NULL));
    uint8_t *old_weight = model.tensors[WEIGHT].data;
    for (int64_t step = 2; step <= 3; step++) {
        train(checkpointer, step, 0);
        bool due;
        OK(sf_due(checkpointer, step, SF_FOR_STEP, SF_FOREVER, &due));
        fake_gpu_synchronize();
        fake_gpu.digest_tasks = 0;
        OK(sf_digest_ahead(checkpointer, NULL));
        if (step == 3) {
            model.tensors[WEIGHT].data = malloc(4 * SF_MIB);
            set_tensor(&model.tensors[WEIGHT], step);
            fake_gpu_synchronize();
            memset(old_weight, 0, 4 * SF_MIB);
        }
        OK(sf_take(checkpointer, &model.state, NULL));
        fake_gpu_synchronize();
        assert_int_equal(fake_gpu.digest_tasks, step == 2 ? 6 : 11);
    }
    require_stored(checkpointer, 2);
    require_stored(checkpointer, 3);
    free(old_weight);
    finish(checkpointer);
}

TEST(bytes_that_change_on_the_way_to_the_gpu_are_reported)
{
    sf_checkpointer *checkpointer = start(SF_MIB, SF_AUTO, SF_AUTO);
    OK(sf_save(checkpointer, 1, &model.state, NULL));
    fake_gpu.corrupt_uploads = true;
    int64_t step;
    FAILS(sf_restore(checkpointer, &model.state, NULL, &step), SF_DEVICE, "differ on GPU 0");
    finish(checkpointer);
}

TEST(a_failure_of_each_gpu_call_in_turn_commits_nothing_wrong_and_hangs_nothing)
{
    long call = 1;
    for (bool struck = true; struck; call += case_stride()) {
        sf_checkpointer *checkpointer = start(5 * SF_MIB, SF_AUTO, SF_AUTO);
        fake_gpu.copy_delay_us = 1000;
        fake_gpu.fail_countdown = call;
        sf_status status = sf_step(checkpointer, 1, &model.state, NULL);
        train(checkpointer, 2, 0);
        if (status == SF_OK)
            status = sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER);
        struck = atomic_exchange(&fake_gpu.fail_countdown, 0) <= 0;
        assert_string_equal(listing(), status == SF_OK ? "1" : "");
        REQUIRE(status == SF_OK || status == SF_DEVICE);
        OK(sf_step(checkpointer, 2, &model.state, NULL));
        require_stored(checkpointer, 2);
        if (status == SF_OK)
            require_stored(checkpointer, 1);
        finish(checkpointer);
    }
    REQUIRE(call > 12);
}

static atomic_bool aborted;

static bool check_collectives(char *problem, size_t problem_bytes)
{
    snprintf(problem, problem_bytes, "it was aborted");
    return !aborted;
}

static void abort_collective(void *context, int64_t step)
{
    aborted = true;
    set_tensor(context, step);
}

TEST(what_a_collective_leaves_when_it_is_aborted_after_the_call_is_neither_stored_nor_kept)
{
    for (uint64_t every = 1; every <= 100; every += 99) {
        struct sf_shm shm;
        struct sf_options options = SF_OPTIONS_DEFAULT;
        options.every = every;
        options.check_collectives = check_collectives;
        aborted = false;
        OK(sf_shm_create(&shm, 1));
        sf_checkpointer *checkpointer = start(SF_MIB, SF_AUTO, SF_AUTO);
        OK(sf_close(checkpointer));
        OK(sf_open(location, &options, &checkpointer));
        OK(sf_step(checkpointer, 1, &model.state, NULL));
        OK(sf_wait(checkpointer, SF_UNTIL_DURABLE, SF_FOREVER));
        fake_gpu_queue(abort_collective, &model.tensors[WEIGHT], 77, 100000);
        OK(sf_step(checkpointer, 2, &model.state, NULL));
        sf_status status = sf_wait(checkpointer, SF_UNTIL_DURABLE, SF_FOREVER);
        REQUIRE(status == (every == 1 ? SF_RANKS : SF_OK));
        REQUIRE(take_warnings("no snapshots are kept in memory") == 0);
        int64_t step;
        OK(sf_restore(checkpointer, &model.state, NULL, &step));
        REQUIRE(step == 1 && model_is(&model, 1) && stats_of(checkpointer).resumed_from_memory);
        finish(checkpointer);
        sf_shm_close(&shm);
        unsetenv(SF_SHM_VARIABLE);
    }
}

static sf_checkpointer *reopen(sf_checkpointer *checkpointer, uint64_t every)
{
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.every = every;
    fake_gpu.in_use = true;
    OK(sf_close(checkpointer));
    OK(sf_open(location, &options, &checkpointer));
    return checkpointer;
}

/* Returns the step that took a snapshot. */
static int64_t step_until_taken(sf_checkpointer *checkpointer, int64_t step)
{
    for (bool taken = false; !taken; sf_sleep(0.001)) {
        model_set(&model, ++step);
        OK(sf_step(checkpointer, step, &model.state, &taken));
    }
    return step;
}

TEST(the_automatic_schedule_takes_its_first_snapshot_once_the_pinned_memory_is_there)
{
    for (int supervised = 0; supervised < 2; supervised++) {
        struct sf_shm shm;
        if (supervised)
            OK(sf_shm_create(&shm, SF_AUTO));
        sf_checkpointer *checkpointer = reopen(start(5 * SF_MIB, SF_AUTO, SF_AUTO), SF_AUTO);
        fake_gpu.pinning_held = true;
        for (int64_t step = 1; step <= 3; step++) {
            bool taken;
            OK(sf_step(checkpointer, step, &model.state, &taken));
            REQUIRE(!taken);
        }
        fake_gpu.pinning_held = false;
        int64_t step = step_until_taken(checkpointer, 3);
        REQUIRE(stats_of(checkpointer).staging_bytes >= 5 * SF_MIB);
        require_stored(checkpointer, step);
        finish(checkpointer);
        if (supervised)
            sf_shm_close(&shm);
        unsetenv(SF_SHM_VARIABLE);
    }
}

TEST(a_stop_or_a_minute_of_work_does_not_wait_for_the_pinned_memory)
{
    for (int stops = 0; stops < 2; stops++) {
        sf_checkpointer *checkpointer = reopen(start(SF_MIB, SF_AUTO, SF_AUTO), SF_AUTO);
        if (stops)
            sf_request_stop(checkpointer, SIGTERM);
        else
            checkpointer->started_at -= 61;
        assert_int_equal(step_until_taken(checkpointer, 0), 1);
        require_stored(checkpointer, 1);
        finish(checkpointer);
    }
}

/* An image and a save() both stage every byte, whatever the store has. */
TEST(a_chunk_that_its_slot_still_holds_does_not_cross_pcie_again)
{
    for (int in_memory = 0; in_memory < 2; in_memory++) {
        struct sf_shm shm;
        if (in_memory)
            OK(sf_shm_create(&shm, 1));
        sf_checkpointer *checkpointer = reopen(start(9 * SF_MIB, SF_AUTO, SF_AUTO), 1000);
        model.frozen = true;
        for (int64_t step = 1; step <= 8; step++) {
            model_set(&model, step);
            fake_gpu.copied_bytes = 0;
            OK(in_memory ? sf_step(checkpointer, step, &model.state, NULL)
                         : sf_save(checkpointer, step, &model.state, NULL));
            OK(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER));
            REQUIRE(step > 1 || fake_gpu.copied_bytes > 9 * SF_MIB);
            REQUIRE(step < 7 || fake_gpu.copied_bytes < SF_MIB);
        }
        model_set(&model, 0);
        int64_t step;
        OK(sf_restore(checkpointer, &model.state, NULL, &step));
        REQUIRE(step == 8 && model_is(&model, 8));
        REQUIRE(stats_of(checkpointer).resumed_from_memory == in_memory);
        finish(checkpointer);
        if (in_memory)
            sf_shm_close(&shm);
        unsetenv(SF_SHM_VARIABLE);
    }
}

/* A tensor that goes back to earlier values meets the marks of a copy that was torn or failed. */
TEST(a_slot_that_was_overwritten_is_not_trusted)
{
    sf_checkpointer *checkpointer = start(5 * SF_MIB, SF_AUTO, SF_AUTO);
    tear(checkpointer, 1);
    assert_int_equal(take_warnings("changed"), 1);
    /* The plan stays as it was, as it does when a save() is torn. */
    sf_tensor_set_free(sf_capture_unstable(checkpointer->capture));
    model_set(&model, 1);
    OK(sf_save(checkpointer, 1, &model.state, NULL));
    require_stored(checkpointer, 1);
    for (int64_t step = 2; step < 40; step += 2) {
        model_set(&model, 2);
        fake_gpu.fail_countdown = step / 2;
        (void)sf_save(checkpointer, step, &model.state, NULL);
        (void)sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER);
        fake_gpu.fail_countdown = 0;
        model_set(&model, 1);
        OK(sf_save(checkpointer, step + 1, &model.state, NULL));
        OK(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER));
    }
    finish(checkpointer);
}

MAIN(ENTRY(the_automatic_schedule_takes_its_first_snapshot_once_the_pinned_memory_is_there),
     ENTRY(a_stop_or_a_minute_of_work_does_not_wait_for_the_pinned_memory),
     ENTRY(a_chunk_that_its_slot_still_holds_does_not_cross_pcie_again),
     ENTRY(a_slot_that_was_overwritten_is_not_trusted),
     ENTRY(what_a_collective_leaves_when_it_is_aborted_after_the_call_is_neither_stored_nor_kept),
     ENTRY(whatever_the_limits_and_the_timing_a_snapshot_holds_the_state_at_the_call),
     ENTRY(the_fence_uses_the_spare_only_if_the_gpu_would_go_idle_and_the_drain_is_paced),
     ENTRY(blocks_are_checked_just_ahead_of_the_store_and_not_all_at_once),
     ENTRY(the_spare_is_taken_at_the_start_and_no_snapshot_or_restore_takes_more),
     ENTRY(a_chosen_spare_that_does_not_fit_is_refused_before_any_snapshot),
     ENTRY(the_stats_name_the_spare_that_would_have_saved_the_wait),
     ENTRY(nothing_is_freed_beside_a_collective_and_what_waits_for_it_does_not_pile_up),
     ENTRY(a_nearly_full_gpu_gives_up_no_memory_and_unpinned_staging_works),
     ENTRY(a_torn_snapshot_is_dropped_retaken_and_not_torn_again_even_after_a_restart),
     ENTRY(closing_after_a_drop_that_nothing_retook_fails),
     ENTRY(digests_made_ahead_are_used_only_if_nothing_moved),
     ENTRY(bytes_that_change_on_the_way_to_the_gpu_are_reported),
     ENTRY(a_failure_of_each_gpu_call_in_turn_commits_nothing_wrong_and_hangs_nothing))
