/* A remote volume under faults. tests/python kills real servers, and tests/rdma has real verbs. */
#include "support/contract.h"
#include "support/faults.h"
#include "support/served.h"
#include "volume/record.h"

#include <errno.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LARGE_BYTES = 64 << 20 };

static struct sf_volume *open_volume(void)
{
    struct sf_volume *volume;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    return volume;
}

static void require_route(struct sf_stats stats, const char *transport, const char *words)
{
    assert_string_equal(stats.transport, transport);
    if (!strstr(stats.route, words))
        fail_msg("the route is: %s", stats.route);
}

TEST(tcp_keeps_the_contract)
{
    start_server();
    struct sf_stats stats = check_volume_contract(location);
    require_route(stats, "tcp", "TCP, because the server has no RDMA");
    require_route(stats, "tcp", "The payload is encrypted");
}

TEST(tcp_in_the_clear_keeps_the_contract)
{
    serving.plain_data = true;
    start_server();
    require_route(check_volume_contract(location), "tcp",
                  "not encrypted, as the server has --plain-data");
}

TEST(the_stand_in_nic_keeps_the_contract)
{
    use_loopback_nics(1);
    start_server();
    require_route(check_volume_contract(location), "rdma", "from loop0 to 127.0.0.1");
    assert_int_equal(server->tenants.first->moved_bytes[true][false], 0);
    REQUIRE(nic->moved_bytes[0] > 2L * CONTRACT_BULK_BYTES);
}

TEST(the_stand_in_nic_in_the_clear_keeps_the_contract)
{
    serving.plain_data = true;
    use_loopback_nics(1);
    start_server();
    require_route(check_volume_contract(location), "rdma", "RDMA, not encrypted");
}

TEST(a_forced_transport_fails_rather_than_fall_back)
{
    struct sf_volume *volume;
    setenv("STILLFRAME_TRANSPORT", "rdma", 1);
    start_server();
    FAILS(sf_volume_open(location, SF_VOLUME_CREATE, &volume), SF_UNSUPPORTED,
          "the server has no RDMA");
    stop_server();
    use_loopback_nics(1);
    start_server();
    nic->dead[0] = true;
    FAILS(sf_volume_open(location, SF_VOLUME_CREATE, &volume), SF_UNSUPPORTED,
          "from loop0 to 127.0.0.1 failed");
    setenv("STILLFRAME_TRANSPORT", "tcp", 1);
    nic->dead[0] = false;
    volume = open_volume();
    OK(sf_record_write(volume, "one", "text", 4));
    sf_volume_close(volume);
    assert_int_equal(nic->moved_bytes[0], 0);
}

/* ---- A whole checkpointer ---- */

static struct model model;

static sf_checkpointer *start_saving(size_t bytes)
{
    start_server();
    model_init(&model, bytes);
    return open_run(1, SF_START_RESUME);
}

static struct sf_stats finish(sf_checkpointer *checkpointer, int64_t step)
{
    struct sf_stats stats = {.size = sizeof stats};
    sf_get_stats(checkpointer, &stats);
    OK(sf_close(checkpointer));
    assert_int_equal(restored_step(&model), step);
    model_free(&model);
    return stats;
}

TEST(memory_is_registered_once_or_else_bounced)
{
    serving.plain_data = true;
    use_loopback_nics(1);
    sf_checkpointer *checkpointer = start_saving(LARGE_BYTES);
    for (int64_t step = 1; step <= 4; step++)
        OK(save_step(checkpointer, &model, step, NULL));
    REQUIRE(nic->registrations <= 1 + LARGE_BYTES / (8 << 20) + 2);
    nic->refuse_bytes_over = 2 << 20;
    finish(checkpointer, 4);
    assert_int_equal(take_warnings("copying through a smaller buffer"), 1);
    assert_int_equal(server->tenants.first->moved_bytes[false][false], 0);
}

TEST(a_dead_nic_gets_nothing_until_it_is_back)
{
    setenv("STILLFRAME_TIMEOUT", "8", 1);
    use_loopback_nics(2);
    sf_checkpointer *checkpointer = start_saving(LARGE_BYTES);
    int64_t step = 0;
    EVENTUALLY(save_step(checkpointer, &model, ++step, NULL) == SF_OK && nic->moved_bytes[0] > 0 &&
               nic->moved_bytes[1] > 0);

    nic->dead[0] = true;
    OK(save_step(checkpointer, &model, ++step, NULL));
    REQUIRE(take_warnings("RDMA from loop0 to 127.0.0.1 failed") > 0);
    assert_int_equal(server->tenants.first->moved_bytes[true][false], 0);
    struct sf_stats stats = {.size = sizeof stats};
    sf_get_stats(checkpointer, &stats);
    require_route(stats, "rdma", "from loop0 to 127.0.0.1 (down) and");
    nic->dead[1] = true;
    OK(save_step(checkpointer, &model, ++step, NULL));
    sf_get_stats(checkpointer, &stats);
    require_route(stats, "tcp", "because RDMA from loop");

    nic->dead[0] = nic->dead[1] = false;
    nic->moved_bytes[0] = nic->moved_bytes[1] = 0;
    EVENTUALLY(save_step(checkpointer, &model, ++step, NULL) == SF_OK && nic->moved_bytes[0] > 0 &&
               nic->moved_bytes[1] > 0);
    require_route(finish(checkpointer, step), "rdma", "and from loop1 to ::1");
}

TEST(a_path_that_slows_gets_fewer_pieces)
{
    enum { PIECES = 200 };
    /* Or the slow path's streams would hold all the slots. */
    serving.pool_bytes *= 2;
    use_loopback_nics(2);
    start_server();
    struct sf_volume *volume = open_volume();
    struct sf_segment *segment;
    struct sf_region region;
    OK(sf_region_open_host(&region, SF_MIB, NULL));
    OK(volume->ops->create(volume, "one", SF_MIB, &segment));
    nic->delay_us[1] = 900000;
    struct sf_io ios[PIECES];
    for (size_t i = 0; i < PIECES; i++)
        ios[i] = (struct sf_io){
            .write = true, .data = region.data, .size = 16 * SF_KIB, .region = &region};
    transfer_all_at_once(segment, ios, PIECES);
    REQUIRE(nic->moved_bytes[1] > 0 && nic->moved_bytes[0] > 4 * nic->moved_bytes[1]);
    sf_segment_close(segment);
    sf_volume_close(volume);
    sf_region_close(&region);
}

TEST(a_bit_flipped_on_the_way_is_sent_again_and_blames_no_snapshot)
{
    use_loopback_nics(1);
    sf_checkpointer *checkpointer = start_saving(100000);
    int64_t step = 0;
    for (long transfer = 1; nic->corrupt_countdown == 0; transfer++) {
        nic->corrupt_countdown = transfer;
        OK(save_step(checkpointer, &model, ++step, NULL));
        assert_int_equal(restored_step(&model), step);
        assert_int_equal(take_warnings("lost touch"), nic->corrupt_countdown == 0);
    }
    nic->corrupt_countdown = 0;
    REQUIRE(server->metrics.troubles[SF_TROUBLE_DIGEST] >= 6 && step > 12);
    finish(checkpointer, step);
}

static void restart_in_each_snapshot(void)
{
    sf_checkpointer *checkpointer = start_saving(LARGE_BYTES / 4);
    uint64_t seed = 3;
    int64_t steps = (int64_t)rounds(10);
    for (int64_t step = 1; step <= steps; step++) {
        model_set(&model, step);
        uint64_t enough = bytes_taken() + next_random(&seed) % (LARGE_BYTES / 4);
        OK(sf_save(checkpointer, step, &model.state, NULL));
        EVENTUALLY(bytes_taken() >= enough);
        stop_server();
        start_server();
        OK(sf_wait(checkpointer, SF_UNTIL_PRUNED, SF_FOREVER));
    }
    assert_int_equal(finish(checkpointer, steps).committed, steps);
}

TEST(a_snapshot_is_finished_with_the_next_server_over_tcp)
{
    restart_in_each_snapshot();
}

TEST(a_snapshot_is_finished_with_the_next_server_over_rdma)
{
    use_loopback_nics(1);
    restart_in_each_snapshot();
}

static sf_status count_parts(void *count, const char *name, bool sealed)
{
    (void)name;
    *(size_t *)count += !sealed;
    return SF_OK;
}

TEST(what_the_server_lost_of_an_unsealed_segment_is_never_sealed)
{
    start_server();
    struct sf_volume *volume = open_volume();
    uint8_t *data = sf_allocate_for_io(SF_MIB);
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/alice/run/one.sf.part", drive);
    for (int loss = 0; loss < 3; loss++) {
        struct sf_segment *segment;
        OK(volume->ops->create(volume, "one", SF_MIB, &segment));
        OK(sf_segment_write(segment, 0, data, SF_MIB));
        stop_server();
        if (loss == 0)
            flip_bit(path, 6222222);
        else
            REQUIRE((loss == 1 ? truncate(path, SF_IO_ALIGN) : unlink(path)) == 0);
        start_server();
        REQUIRE(volume->ops->seal(segment) == SF_LOST);
        sf_segment_close(segment);
        size_t parts = 0;
        OK(volume->ops->list(volume, count_parts, &parts));
        REQUIRE(parts == 0 && volume->ops->open(volume, "one", &segment) == SF_NOT_FOUND);
    }
    free(data);
    sf_volume_close(volume);
}

TEST(a_client_gives_up_once_for_all_of_a_segments_writes)
{
    static _Alignas(SF_IO_ALIGN) uint8_t page[SF_IO_ALIGN];
    struct sf_volume *volume;
    struct sf_segment *segment;
    setenv("STILLFRAME_TIMEOUT", "4", 1);
    start_server();
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    OK(volume->ops->create(volume, "one", sizeof page, &segment));
    stop_server();
    struct sf_error first = {0};
    sf_error_keep(&first, sf_segment_write(segment, 0, page, sizeof page));
    FAILS(sf_error_raise(&first), SF_UNREACHABLE, "gave up on the server");
    assert_int_equal(sf_segment_write(segment, 0, page, sizeof page), SF_UNREACHABLE);
    assert_string_equal(sf_error_message(), first.message);
    sf_segment_close(segment);
    sf_volume_close(volume);
}

TEST(a_seal_whose_answer_was_lost_stands)
{
    start_server();
    struct sf_volume *volume = open_volume();
    struct sf_segment *segment;
    char from[2 * PATH_MAX], to[2 * PATH_MAX];
    snprintf(from, sizeof from, "%s/alice/run/one.sf.part", drive);
    snprintf(to, sizeof to, "%s/alice/run/one.sf", drive);
    OK(volume->ops->create(volume, "one", 0, &segment));
    stop_server();
    REQUIRE(rename(from, to) == 0);
    start_server();
    OK(volume->ops->seal(segment));
    sf_segment_close(segment);
    REQUIRE(access(to, F_OK) == 0);
    sf_volume_close(volume);
}

TEST(a_server_that_comes_back_with_an_empty_drive_is_no_new_run)
{
    sf_checkpointer *checkpointer = start_saving(1000);
    OK(save_step(checkpointer, &model, 1, NULL));
    stop_server();
    char other[2 * PATH_MAX];
    snprintf(other, sizeof other, "%s-unmounted", drive);
    serving.drives[0] = other;
    start_server();
    FAILS(save_step(checkpointer, &model, 2, NULL), SF_IO, "has no run");
    stop_server();
    serving.drives[0] = drive;
    start_server();
    finish(checkpointer, 1);
}

TEST(a_failure_of_each_of_the_servers_io_calls_leaves_the_old_or_the_new_snapshot)
{
    sf_checkpointer *checkpointer = start_saving(1000);
    int64_t durable = 1;
    OK(save_step(checkpointer, &model, durable, NULL));
    bool struck = true;
    for (int64_t step = 2; struck; step++) {
        faults_arm(step - 1, FAIL_ONCE, EIO);
        sf_status status = save_step(checkpointer, &model, step, NULL);
        struck = faults.struck;
        faults.countdown = 0;
        int64_t found = restored_step(&model);
        REQUIRE(found == step || (status != SF_OK && found == durable));
        durable = found;
    }
    REQUIRE(durable > 20);
    finish(checkpointer, durable);
}

TEST(a_forked_child_holds_no_connection_and_the_parent_carries_on)
{
    sf_checkpointer *checkpointer = start_saving(1000);
    OK(save_step(checkpointer, &model, 1, NULL));
    if (fork() == 0) {
        int connected = 0;
        union sf_address peer;
        for (int fd = 3; fd < 1024; fd++)
            connected += getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) == 0 &&
                         sf_address_port(&peer) == sf_address_port(&server->facts.address);
        _exit(connected);
    }
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    OK(save_step(checkpointer, &model, 2, NULL));
    assert_int_equal(take_warnings("lost touch"), 0);
    finish(checkpointer, 2);
}

MAIN(SERVED(tcp_keeps_the_contract), SERVED(tcp_in_the_clear_keeps_the_contract),
     SERVED(the_stand_in_nic_keeps_the_contract),
     SERVED(the_stand_in_nic_in_the_clear_keeps_the_contract),
     SERVED(a_forced_transport_fails_rather_than_fall_back),
     SERVED(memory_is_registered_once_or_else_bounced),
     SERVED(a_dead_nic_gets_nothing_until_it_is_back), SERVED(a_path_that_slows_gets_fewer_pieces),
     SERVED(a_bit_flipped_on_the_way_is_sent_again_and_blames_no_snapshot),
     SERVED(a_snapshot_is_finished_with_the_next_server_over_tcp),
     SERVED(a_snapshot_is_finished_with_the_next_server_over_rdma),
     SERVED(what_the_server_lost_of_an_unsealed_segment_is_never_sealed),
     SERVED(a_client_gives_up_once_for_all_of_a_segments_writes),
     SERVED(a_seal_whose_answer_was_lost_stands),
     SERVED(a_server_that_comes_back_with_an_empty_drive_is_no_new_run),
     SERVED(a_failure_of_each_of_the_servers_io_calls_leaves_the_old_or_the_new_snapshot),
     SERVED(a_forked_child_holds_no_connection_and_the_parent_carries_on))
