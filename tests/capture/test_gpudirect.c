/* Bytes between the spare and a NIC, both simulated. tests/python/gpu has the real GPU. */
#include "support/fake_gpu.h"
#include "support/served.h"

enum { BIAS = 1, NORM = 3, WEIGHT = 4, WEIGHT_BYTES = (20 << 20) + 12345 };

static struct model model;

static sf_checkpointer *start(uint64_t spare_bytes, size_t weight_bytes)
{
    if (!server) {
        use_loopback_nics(1);
        serving.plain_data = true;
        start_server();
    }
    fake_gpu_start();
    model_init(&model, weight_bytes);
    for (size_t i = 0; i < MODEL_TENSORS; i++)
        model.tensors[i].device = 0;
    model.tensors[BIAS].flags = model.tensors[WEIGHT].flags = SF_TENSOR_STABLE;
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.every = 1;
    options.spare_bytes = spare_bytes;
    options.start = SF_START_FRESH;
    sf_checkpointer *checkpointer;
    OK(sf_open(location, &options, &checkpointer));
    return checkpointer;
}

static void step_and_restore(sf_checkpointer *checkpointer, int64_t step)
{
    model_set(&model, step);
    OK(sf_step(checkpointer, step, &model.state, NULL));
    OK(sf_fence(checkpointer, NULL));
    fake_gpu_synchronize();
    model_set(&model, 0);
    int64_t found;
    OK(sf_restore(checkpointer, &model.state, NULL, &found));
    REQUIRE(found == step && model_is(&model, step));
}

static void finish(sf_checkpointer *checkpointer, const char *route)
{
    struct sf_stats stats = {.size = sizeof stats};
    sf_get_stats(checkpointer, &stats);
    if (!strstr(stats.route, route))
        fail_msg("the route is: %s", stats.route);
    (void)sf_close(checkpointer);
    fake_gpu_stop();
    assert_int_equal(fake_gpu.allocated_bytes, 0);
    model_free(&model);
}

TEST(with_room_in_the_spare_no_byte_passes_through_the_host)
{
    sf_checkpointer *checkpointer = start(64 * SF_MIB, WEIGHT_BYTES);
    step_and_restore(checkpointer, 1);
    step_and_restore(checkpointer, 2);
    assert_int_equal(fake_gpu.copied_bytes, 0);
    REQUIRE(fake_gpu.flushes > 0 && nic->dma_bufs > 0);
    assert_int_equal(take_warnings(""), 0);
    finish(checkpointer, "GPUDirect by dma-buf");
}

TEST(a_server_that_encrypts_is_reached_through_the_host_and_the_route_names_the_option)
{
    use_loopback_nics(1);
    start_server();
    sf_checkpointer *checkpointer = start(64 * SF_MIB, WEIGHT_BYTES);
    step_and_restore(checkpointer, 1);
    REQUIRE(fake_gpu.copied_bytes > WEIGHT_BYTES && nic->dma_bufs == 0);
    assert_int_equal(server->tenants.first->moved_bytes[true][false], 0);
    finish(checkpointer, "GPUDirect needs a server with --plain-data");
}

TEST(what_has_no_room_in_the_spare_goes_through_the_host)
{
    for (uint64_t spare = 0; spare <= 8 * SF_MIB; spare += 8 * SF_MIB) {
        sf_checkpointer *checkpointer = start(spare, WEIGHT_BYTES);
        step_and_restore(checkpointer, 1);
        REQUIRE(fake_gpu.copied_bytes > WEIGHT_BYTES && fake_gpu.flushes == 0);
        finish(checkpointer, spare ? "GPUDirect" : "through host memory");
    }
}

TEST(it_tries_dma_buf_then_peermem_then_the_host_and_says_which)
{
    nic->refuse_dma_buf = true;
    sf_checkpointer *checkpointer = start(64 * SF_MIB, WEIGHT_BYTES);
    step_and_restore(checkpointer, 1);
    assert_int_equal(fake_gpu.copied_bytes, 0);
    finish(checkpointer, "GPUDirect by nvidia-peermem");

    nic->refuse_peermem = true;
    checkpointer = start(64 * SF_MIB, WEIGHT_BYTES);
    fake_gpu.no_dma_buf = true;
    step_and_restore(checkpointer, 1);
    step_and_restore(checkpointer, 2);
    assert_int_equal(take_warnings("GPUDirect is refused"), 1);
    finish(checkpointer, "refused (dma-buf: no dma-buf; nvidia-peermem: registration is refused)");
}

TEST(blocks_in_the_spare_still_arrive_when_the_nic_dies_under_them)
{
    sf_checkpointer *checkpointer = start(64 * SF_MIB, WEIGHT_BYTES);
    step_and_restore(checkpointer, 1);
    nic->dead[0] = true;
    step_and_restore(checkpointer, 2);
    finish(checkpointer, "TCP");
}

TEST(a_nic_that_registers_the_spare_and_cannot_reach_it_goes_on_through_the_host)
{
    for (nic->gpu_fails = 1; nic->gpu_fails <= 2; nic->gpu_fails++) {
        sf_checkpointer *checkpointer = start(64 * SF_MIB, WEIGHT_BYTES);
        step_and_restore(checkpointer, 1);
        assert_int_equal(server->tenants.first->moved_bytes[true][false], 0);
        finish(checkpointer, "through host memory since GPUDirect fails");
    }
    assert_int_equal(take_warnings("lost touch"), 0);
}

TEST(the_gpu_catches_damage_on_the_way_in_and_in_the_store)
{
    sf_checkpointer *checkpointer = start(64 * SF_MIB, 100000);
    step_and_restore(checkpointer, 1);
    step_and_restore(checkpointer, 2);
    int64_t step;
    for (long transfer = 1; nic->corrupt_countdown == 0; transfer++) {
        nic->corrupt_countdown = transfer;
        model_set(&model, 0);
        OK(sf_restore(checkpointer, &model.state, NULL, &step));
        REQUIRE(step == 2 && model_is(&model, 2));
    }
    nic->corrupt_countdown = 0;

    char address[PATH_MAX];
    memcpy(address, location, sizeof address);
    REQUIRE(snprintf(location, sizeof location, "%s/alice/run", drive) > 0);
    flip_bit(file_path(".data", 1), 400000);
    memcpy(location, address, sizeof address);
    OK(sf_restore(checkpointer, &model.state, NULL, &step));
    REQUIRE(step == 1 && model_is(&model, 1) && take_warnings("passing over step 2") == 1);
    finish(checkpointer, "GPUDirect");
}

static void scribble(void *tensor, int64_t value)
{
    *(uint8_t *)((struct sf_tensor *)tensor)->data ^= (uint8_t)value;
}

TEST(a_tensor_that_changes_between_its_digest_and_the_spare_is_never_committed)
{
    sf_checkpointer *checkpointer = start(64 * SF_MIB, 100000);
    step_and_restore(checkpointer, 1);
    bool due;
    OK(sf_due(checkpointer, 2, SF_FOR_STEP, SF_FOREVER, &due));
    OK(sf_digest_ahead(checkpointer, NULL));
    fake_gpu_queue(scribble, &model.tensors[WEIGHT], 1, 0);
    OK(sf_take(checkpointer, &model.state, NULL));
    OK(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER));
    assert_int_equal(take_warnings("weight changed"), 1);
    assert_string_equal(listing(), "1");
    assert_int_equal(fake_gpu.copied_bytes, 0);
    finish(checkpointer, "GPUDirect");
}

TEST(a_failure_of_each_gpu_call_in_turn_commits_nothing_wrong_and_hangs_nothing)
{
    for (long call = 1, left = 0; left == 0; call++) {
        sf_checkpointer *checkpointer = start(64 * SF_MIB, 100000);
        int64_t step;
        model_set(&model, call);
        fake_gpu.fail_countdown = call;
        if (sf_save(checkpointer, call, &model.state, NULL) == SF_OK &&
            sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER) == SF_OK) {
            model_set(&model, 0);
            if (sf_restore(checkpointer, &model.state, NULL, &step) == SF_OK)
                REQUIRE(step == call && model_is(&model, call));
        }
        left = fake_gpu.fail_countdown;
        REQUIRE(left == 0 || call > 15);
        finish(checkpointer, "RDMA");
    }
}

MAIN(SERVED(with_room_in_the_spare_no_byte_passes_through_the_host),
     SERVED(a_server_that_encrypts_is_reached_through_the_host_and_the_route_names_the_option),
     SERVED(what_has_no_room_in_the_spare_goes_through_the_host),
     SERVED(it_tries_dma_buf_then_peermem_then_the_host_and_says_which),
     SERVED(blocks_in_the_spare_still_arrive_when_the_nic_dies_under_them),
     SERVED(a_nic_that_registers_the_spare_and_cannot_reach_it_goes_on_through_the_host),
     SERVED(the_gpu_catches_damage_on_the_way_in_and_in_the_store),
     SERVED(a_tensor_that_changes_between_its_digest_and_the_spare_is_never_committed),
     SERVED(a_failure_of_each_gpu_call_in_turn_commits_nothing_wrong_and_hangs_nothing))
