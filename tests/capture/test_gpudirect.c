/* Bytes between the spare and a NIC, both simulated. tests/python/gpu has the real GPU. */
#include "support/fake_gpu.h"
#include "support/faults.h"
#include "support/served.h"

enum { BIAS = 1, NORM = 3, WEIGHT = 4, WEIGHT_BYTES = (20 << 20) + 12345 };

static struct model model;
static enum sf_compress compress;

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
    options.compress = compress;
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

/* Tensors of many sizes, of which those in `changing` differ at each step. */
enum { PATCHES = 40 };
static struct patchwork {
    struct sf_tensor tensors[PATCHES];
    int64_t sizes[PATCHES];
    char names[PATCHES][8];
    struct sf_state state;
    uint64_t changing, changing_bytes;
} patchwork;

static void patchwork_init(uint64_t seed)
{
    static const uint64_t most_bytes[] = {40, 5000, 20000, 300000, 1500000};
    patchwork = (struct patchwork){.state = {.tensors = patchwork.tensors, .tensor_count = PATCHES},
                                   .changing = next_random(&seed)};
    patchwork.changing &= next_random(&seed) & ~UINT64_C(1);
    for (size_t i = 0; i < PATCHES; i++) {
        uint64_t most = most_bytes[next_random(&seed) % SF_COUNT(most_bytes)];
        size_t size = i == 0 ? 5 * SF_MIB + 1000 : 1 + next_random(&seed) % most;
        patchwork.sizes[i] = (int64_t)size;
        patchwork.changing_bytes += patchwork.changing >> i & 1 ? size : 0;
        snprintf(patchwork.names[i], sizeof patchwork.names[i], "t%zu", i);
        patchwork.tensors[i] = (struct sf_tensor){.name = patchwork.names[i],
                                                  .dtype = "uint8",
                                                  .data = sf_allocate(size, 1),
                                                  .shape = &patchwork.sizes[i],
                                                  .dimensions = 1,
                                                  .item_bytes = 1,
                                                  .flags = i % 8 != 7 ? SF_TENSOR_STABLE : 0,
                                                  .device = i % 18 == 8 ? SF_HOST : 0};
    }
}

static void patch_at(uint8_t *data, size_t i, int64_t step)
{
    uint64_t version = patchwork.changing >> i & 1 ? (uint64_t)step : step > 0;
    fill_random(data, (size_t)patchwork.sizes[i], version * PATCHES + i);
}

static void patchwork_set(int64_t step)
{
    for (size_t i = 0; i < PATCHES; i++)
        patch_at(patchwork.tensors[i].data, i, step);
}

/* Returns how many bytes the snapshot passed through the host. */
static uint64_t patchwork_save(sf_checkpointer *checkpointer, int64_t step, bool by_step)
{
    patchwork_set(step);
    uint64_t before = fake_gpu.copied_bytes;
    OK(by_step ? sf_step(checkpointer, step, &patchwork.state, NULL)
               : sf_save(checkpointer, step, &patchwork.state, NULL));
    OK(sf_fence(checkpointer, NULL));
    OK(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER));
    return fake_gpu.copied_bytes - before;
}

static void patchwork_check(sf_checkpointer *checkpointer, int64_t step)
{
    int64_t found;
    uint8_t *expected = sf_allocate(6, SF_MIB);
    patchwork_set(0);
    OK(sf_restore(checkpointer, &patchwork.state, NULL, &found));
    assert_int_equal(found, step);
    for (size_t i = 0; i < PATCHES; i++) {
        patch_at(expected, i, step);
        REQUIRE(memcmp(expected, patchwork.tensors[i].data, (size_t)patchwork.sizes[i]) == 0);
    }
    free(expected);
}

static void patchwork_free(void)
{
    for (size_t i = 0; i < PATCHES; i++)
        free(patchwork.tensors[i].data);
}

static struct sf_stats stats_of(sf_checkpointer *checkpointer)
{
    struct sf_stats stats = {.size = sizeof stats};
    sf_get_stats(checkpointer, &stats);
    return stats;
}

TEST(an_incremental_snapshot_sends_only_its_changed_chunks_and_none_through_the_host)
{
    for (uint64_t seed = 1; seed <= rounds(4); seed++) {
        sf_checkpointer *checkpointer = start(64 * SF_MIB, 1);
        patchwork_init(seed);
        int64_t step = 10 * (int64_t)seed;
        for (int i = 0; i < 5; i++) {
            uint64_t before = stats_of(checkpointer).written_bytes;
            assert_int_equal(patchwork_save(checkpointer, ++step, i % 2), 0);
            if (i >= 3)
                assert_in_range(stats_of(checkpointer).written_bytes - before,
                                patchwork.changing_bytes,
                                patchwork.changing_bytes + (uint64_t)2 * SF_IO_ALIGN * PATCHES);
        }
        patchwork_check(checkpointer, step);
        assert_int_equal(take_warnings(""), 0);
        patchwork_free();
        finish(checkpointer, "GPUDirect");
    }
}

TEST(stretches_from_the_spare_and_batches_from_the_host_share_a_file)
{
    for (uint64_t seed = 1; seed <= rounds(2); seed++) {
        sf_checkpointer *checkpointer = start(4 * SF_MIB, 1);
        patchwork_init(seed);
        int64_t step = 10 * (int64_t)seed;
        for (int i = 0; i < 5; i++)
            patchwork_save(checkpointer, ++step, i % 2);
        REQUIRE(stats_of(checkpointer).unchanged_bytes > 0);
        patchwork_check(checkpointer, step);
        assert_int_equal(take_warnings(""), 0);
        patchwork_free();
        finish(checkpointer, "GPUDirect");
    }
}

TEST(unchanged_chunks_that_the_store_has_lost_are_sent_from_the_spare_after_all)
{
    sf_checkpointer *checkpointer = start(64 * SF_MIB, 1);
    patchwork_init(3);
    for (int64_t step = 1; step <= 4; step++)
        patchwork_save(checkpointer, step, true);
    char address[PATH_MAX];
    memcpy(address, location, sizeof address);
    REQUIRE(snprintf(location, sizeof location, "%s/alice/run", drive) > 0);
    for (size_t i = 0; i < count_files(".data"); i++)
        REQUIRE(truncate(file_path(".data", i), SF_IO_ALIGN) == 0);
    memcpy(location, address, sizeof address);
    assert_int_equal(patchwork_save(checkpointer, 5, false), 0);
    REQUIRE(take_warnings("shares no data") > 0);
    patchwork_check(checkpointer, 5);
    patchwork_free();
    finish(checkpointer, "GPUDirect");
}

TEST(auto_compresses_only_if_that_costs_no_gpudirect)
{
    compress = SF_COMPRESS_AUTO;
    faults.idle_cores = 8;
    for (int64_t on_host = 0; on_host < 2; on_host++) {
        sf_checkpointer *checkpointer = start(64 * SF_MIB, 9 * SF_MIB);
        for (size_t i = 0; on_host && i < MODEL_TENSORS; i++)
            model.tensors[i].device = SF_HOST;
        for (int64_t step = 1; step <= 3; step++) {
            model_set(&model, 3 * on_host + step);
            OK(sf_save(checkpointer, 3 * on_host + step, &model.state, NULL));
            OK(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER));
        }
        assert_int_equal(stats_of(checkpointer).compressed, on_host);
        finish(checkpointer, "RDMA");
    }
    compress = SF_COMPRESS_OFF;
    faults.idle_cores = 0;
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
     SERVED(an_incremental_snapshot_sends_only_its_changed_chunks_and_none_through_the_host),
     SERVED(stretches_from_the_spare_and_batches_from_the_host_share_a_file),
     SERVED(unchanged_chunks_that_the_store_has_lost_are_sent_from_the_spare_after_all),
     SERVED(auto_compresses_only_if_that_costs_no_gpudirect),
     SERVED(a_server_that_encrypts_is_reached_through_the_host_and_the_route_names_the_option),
     SERVED(what_has_no_room_in_the_spare_goes_through_the_host),
     SERVED(it_tries_dma_buf_then_peermem_then_the_host_and_says_which),
     SERVED(blocks_in_the_spare_still_arrive_when_the_nic_dies_under_them),
     SERVED(a_nic_that_registers_the_spare_and_cannot_reach_it_goes_on_through_the_host),
     SERVED(the_gpu_catches_damage_on_the_way_in_and_in_the_store),
     SERVED(a_tensor_that_changes_between_its_digest_and_the_spare_is_never_committed),
     SERVED(a_failure_of_each_gpu_call_in_turn_commits_nothing_wrong_and_hangs_nothing))
