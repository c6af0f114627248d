#include "support/contract.h"
#include "support/faults.h"
#include "support/members.h"
#include "volume/mirror/group.h"
#include "volume/raw/raw.h"
#include "volume/record.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#define LARGE_BYTES (13 * SF_MIB + 77)
#define VERIFY ((struct sf_volume_options){0})
#define REPAIR ((struct sf_volume_options){.repairing = true})
#define REPLACE ((struct sf_volume_options){.repairing = true, .replace = true})

static struct model model;

static void save(uint64_t copies, int64_t step)
{
    sf_checkpointer *checkpointer = open_with_copies(copies, 1);
    OK(save_step(checkpointer, &model, step, NULL));
    OK(sf_close(checkpointer));
}

static struct sf_volume *open_mirror(uint64_t copies)
{
    struct sf_volume *volume;
    OK(sf_volume_open_with(location,
                           &(struct sf_volume_options){.mode = SF_VOLUME_CREATE, .copies = copies},
                           &volume));
    return volume;
}

static sf_status try_to_open(struct sf_volume_options options)
{
    struct sf_volume *volume = NULL;
    sf_status status = sf_volume_open_with(location, &options, &volume);
    sf_volume_close(volume);
    return status;
}

static uint64_t size_of(const char *path)
{
    struct stat about;
    REQUIRE(stat(path, &about) == 0);
    return (uint64_t)about.st_size;
}

static void flip_at(const char *path, uint64_t byte)
{
    if (size_of(path) > 0)
        flip_bit(path, 8 * (byte % size_of(path)));
}

static void flip_start(const char *path)
{
    flip_at(path, 5);
}

static void flip_later(const char *path)
{
    flip_at(path, 3 * SF_MIB);
}

static void flip_end(const char *path)
{
    flip_at(path, size_of(path) - 70);
}

static void cut_short(const char *path)
{
    REQUIRE(truncate(path, (off_t)(size_of(path) > SF_MIB ? SF_MIB : 0)) == 0);
}

static void erase(const char *path)
{
    REQUIRE(unlink(path) == 0);
}

static void make_unopenable(const char *path)
{
    REQUIRE(unlink(path) == 0 && symlink(strrchr(path, '/') + 1, path) == 0);
}

/* Whole in itself, as after a careless `cp`. */
static void make_anothers(const char *path)
{
    struct sf_volume *volume;
    OK(sf_volume_open(member_paths[5], SF_VOLUME_CREATE, &volume));
    OK(sf_record_write(volume, "other", "text", 4));
    char other[PATH_MAX + 16];
    snprintf(other, sizeof other, "%s/other.sf", member_paths[5]);
    REQUIRE(rename(other, path) == 0);
    sf_volume_close(volume);
}

static uint64_t bytes_seen;

static void add_size(const char *path)
{
    bytes_seen += size_of(path);
}

static uint64_t bytes_on(size_t member)
{
    bytes_seen = 0;
    each_file_of(member, "", add_size);
    return bytes_seen;
}

TEST(a_mirror_keeps_the_contract)
{
    name_directories("012");
    assert_non_null(strstr(check_volume_contract(location).route, "1 copy on 3 members"));
    name_directories("345");
    check_contract_of(open_mirror(2));
    assert_int_equal(take_warnings("going"), 0);
}

TEST(a_mirror_of_raw_drives_and_servers_that_have_mirrors_keeps_the_contract)
{
    struct sf_raw_header header;
    for (size_t i = 0; i < 2; i++) {
        make_blank_file(member_paths[i], 192 * SF_MIB);
        OK(sf_raw_format(member_paths[i], SF_RAW_EXTENT_BYTES, false, &header));
    }
    start_member_server(0, "023", 2, "a");
    start_member_server(1, "1", 0, "b");
    start_member_server(2, "45", 0, "c");
    name_servers("012");
    check_contract_of(open_mirror(2));
    save(2, 1);
    assert_int_equal(restored_step(&model), 1);
    assert_int_equal(check_up(VERIFY).health, SF_WHOLE);
}

TEST(each_member_takes_an_even_share)
{
    struct model large;
    model_init(&large, 48 * SF_MIB);
    for (uint64_t copies = 1; copies <= 3; copies++) {
        name_directories("0123");
        sf_checkpointer *checkpointer = open_with_copies(copies, 1);
        OK(save_step(checkpointer, &large, 1, NULL));
        OK(sf_close(checkpointer));
        for (size_t i = 0; i < 4; i++) {
            assert_int_equal(bytes_on(i) / SF_MIB, 12 * copies);
            remove_tree(member_paths[i]);
        }
    }
    model_free(&large);
}

TEST(any_damage_to_any_one_member_is_gone_round_and_repaired)
{
    void (*const harms[])(const char *) = {flip_start, flip_later,      flip_end,     cut_short,
                                           erase,      make_unopenable, make_anothers};
    name_directories("012");
    save(2, 1);
    for (size_t i = 0; i < rounds(1) * SF_COUNT(harms); i++) {
        void (*harm)(const char *) = harms[i % SF_COUNT(harms)];
        /* Repairs move copies, and may have left this member none. */
        save(2, 1);
        REQUIRE(each_file_of(i % 3, i % SF_COUNT(harms) >= 4 ? "step" : "", harm) > 0);
        take_warnings("");
        name_directories(i % 2 ? "201" : "120");
        assert_int_equal(restored_step(&model), 1);
        /* A flipped bit is met only if that copy happens to be read. */
        REQUIRE(take_warnings("`stillframe repair`") > 0 || (harm != cut_short && harm != erase));
        assert_int_equal(check_up(VERIFY).health, SF_SHORT);
        REQUIRE(check_up(REPAIR).repaired > 0);
        struct sf_verdict after = check_up(VERIFY);
        REQUIRE(after.health == SF_WHOLE && !*after.finding);
    }
}

TEST(two_damaged_copies_make_a_whole_one_unless_the_same_part_is_gone)
{
    name_directories("01");
    save(2, 1);
    each_file_of(0, ".data", flip_start);
    each_file_of(1, ".data", flip_later);
    assert_int_equal(restored_step(&model), 1);
    REQUIRE(take_warnings("going round the copy on") > 0);
    assert_int_equal(check_up(REPAIR).repaired, 2);
    assert_int_equal(check_up(VERIFY).health, SF_WHOLE);
    for (size_t i = 0; i < 2; i++)
        each_file_of(i, ".data", flip_later);
    assert_int_equal(check_up(REPAIR).health, SF_BROKEN);
    REQUIRE(each_file_of(0, ".data", NULL) == 1 && each_file_of(1, ".data", NULL) == 1);
}

static void flip_second_chunk(const char *path)
{
    flip_at(path, SF_MIB + 50000);
}

TEST(a_repair_that_dies_at_any_call_keeps_what_only_the_damaged_copies_had)
{
    enum { BYTES = 1200000 };
    uint8_t *written = sf_allocate(BYTES, 1), *data;
    size_t size;
    struct sf_region buffer;
    OK(sf_region_open_host(&buffer, SF_AUDIT_BUFFER_BYTES, NULL));
    name_directories("01");
    struct sf_volume *volume = open_mirror(2);
    bool struck = true;
    for (long call = 1; struck; call++) {
        OK(sf_record_write(volume, "one", written, BYTES));
        each_file_of(0, "one", flip_start);
        each_file_of(1, "one", flip_second_chunk);
        faults_arm(call, FAIL_FROM_THEN_ON, EIO);
        (void)sf_audit_segment(volume, "one",
                               &(struct sf_audit){.repair = true, .buffer = &buffer});
        struck = faults.struck;
        faults_reset();
        sf_volume_close(volume);
        volume = open_mirror(2);
        OK(sf_record_read(volume, "one", BYTES, &data, &size));
        free(data);
        for (size_t i = 0; i < 2; i++)
            each_file_of(i, "one", erase);
        take_warnings("");
    }
    sf_volume_close(volume);
    sf_region_close(&buffer);
    free(written);
}

TEST(one_failed_call_does_not_have_a_repair_give_up_on_the_only_copy)
{
    struct sf_region buffer;
    OK(sf_region_open_host(&buffer, SF_AUDIT_BUFFER_BYTES, NULL));
    name_directories("01");
    struct sf_volume *volume = open_mirror(2);
    bool struck = true;
    for (long call = 1; struck; call++) {
        OK(sf_record_write(volume, "one", "text", 4));
        each_file_of(1, "one", erase);
        struct sf_audit audit = {.repair = true, .buffer = &buffer};
        faults_arm(call, FAIL_ONCE, EIO);
        sf_status status = sf_audit_segment(volume, "one", &audit);
        struck = faults.struck;
        faults_reset();
        REQUIRE(status != SF_OK || audit.verdict.health != SF_BROKEN);
        sf_volume_close(volume);
        volume = open_mirror(2);
        for (size_t i = 0; i < 2; i++)
            each_file_of(i, "one", erase);
        take_warnings("");
    }
    sf_volume_close(volume);
    sf_region_close(&buffer);
}

TEST(a_running_job_keeps_the_copies_that_a_repair_has_just_asked_for)
{
    name_directories("012");
    sf_checkpointer *checkpointer = open_with_copies(1, 1);
    OK(save_step(checkpointer, &model, 1, NULL));
    REQUIRE(check_up((struct sf_volume_options){.repairing = true, .copies = 2}).repaired > 0);
    OK(save_step(checkpointer, &model, 2, NULL));
    assert_int_equal(check_up(VERIFY).health, SF_WHOLE);
    OK(sf_close(checkpointer));
}

static void start_a_copy(const char *path)
{
    char part[PATH_MAX];
    snprintf(part, sizeof part, "%.4000s.part", path);
    if (!strstr(path, ".part"))
        write_text(part, "");
}

TEST(a_running_job_leaves_alone_the_copy_that_a_repair_is_making)
{
    name_directories("012");
    sf_checkpointer *checkpointer = open_with_copies(2, 2);
    OK(save_step(checkpointer, &model, 1, NULL));
    each_file_of(0, "step", start_a_copy);
    size_t parts = each_file_of(0, ".part", NULL);
    OK(save_step(checkpointer, &model, 2, NULL));
    REQUIRE(parts > 0 && each_file_of(0, ".part", NULL) == parts);
    OK(save_step(checkpointer, &model, 3, NULL));
    assert_int_equal(each_file_of(0, ".part", NULL), 0);
    OK(sf_close(checkpointer));
}

TEST(an_unmounted_member_is_never_taken_for_an_empty_one)
{
    name_directories("012");
    save(2, 1);
    for (size_t i = 0; i < 3; i++) {
        unmount_member(i);
        assert_int_equal(restored_step(&model), 1 + i);
        save(1, 2 + (int64_t)i);
        REQUIRE(take_warnings("nothing is deleted while a member is absent") > 0);
        REQUIRE(check_up(REPAIR).health == SF_WHOLE && strchr(listing(), ' '));
        unmount_member((i + 1) % 3);
        FAILS(try_to_open((struct sf_volume_options){.mode = SF_VOLUME_CREATE}), SF_IO,
              "as if its drive were not mounted");
        FAILS(try_to_open(REPLACE), SF_IO, "--accept-loss");
        mount_member(i);
        mount_member((i + 1) % 3);
    }
    save(1, 5);
    assert_string_equal(listing(), "5");
}

TEST(a_member_is_replaced_only_when_asked_and_may_then_return)
{
    name_directories("01");
    save(2, 1);
    unmount_member(0);
    assert_int_equal(check_up(REPAIR).health, SF_SHORT);
    sf_checkpointer *checkpointer = open_with_copies(2, 1);
    FAILS(save_step(checkpointer, &model, 2, NULL), SF_IO,
          "too few members are there to keep 2 copies");
    OK(sf_close(checkpointer));
    name_directories("21");
    assert_int_equal(check_up(REPLACE).health, SF_WHOLE);
    remove_tree(member_paths[1]);
    mount_member(0);
    name_directories("012");
    take_warnings("");
    assert_int_equal(restored_step(&model), 1);
    REQUIRE(take_warnings("it has been replaced") > 0);
    name_directories("02");
    assert_int_equal(check_up(REPLACE).health, SF_WHOLE);
    unmount_member(2);
    assert_int_equal(restored_step(&model), 1);
}

TEST(a_plain_run_grows_into_a_mirror_and_is_trusted_once_repaired)
{
    snprintf(location, sizeof location, "%s", member_paths[1]);
    save(1, 1);
    name_directories("01");
    assert_string_equal(listing(), "1");
    sf_volume_close(open_mirror(2));
    assert_int_equal(take_warnings("may have fewer than 2 copies"), 1);
    unmount_member(1);
    FAILS(try_to_open(VERIFY), SF_IO, "the only copy");
    mount_member(1);
    REQUIRE(check_up(REPAIR).repaired > 0);
    name_directories("2310");
    sf_volume_close(open_mirror(1));
    unmount_member(1);
    assert_int_equal(restored_step(&model), 1);
    save(1, 2);
    REQUIRE(bytes_on(2) > SF_MIB && bytes_on(3) > SF_MIB);
}

static char older_label[PATH_MAX], set_aside[PATH_MAX + 8];

static void link_aside(const char *path)
{
    snprintf(older_label, sizeof older_label, "%s", path);
    snprintf(set_aside, sizeof set_aside, "%s.label", member_paths[5]);
    REQUIRE(link(path, set_aside) == 0);
}

TEST(a_rotten_label_is_replaced_even_if_an_older_one_stands_in_for_it)
{
    name_directories("01");
    sf_volume_close(open_mirror(1));
    assert_int_equal(each_file_of(1, "label-", link_aside), 1);
    sf_volume_close(open_mirror(2));
    assert_int_equal(each_file_of(1, "label-", flip_start), 1);
    REQUIRE(rename(set_aside, older_label) == 0);
    save(2, 1);
    unmount_member(0);
    assert_int_equal(restored_step(&model), 1);
}

TEST(wrong_lists_of_members_are_refused_with_the_remedy)
{
    struct sf_volume_options create = {.mode = SF_VOLUME_CREATE, .copies = 3};
    name_directories("01");
    FAILS(try_to_open(create), SF_INVALID, "too few for 3 copies");
    REQUIRE(access(member_paths[0], F_OK) != 0);
    save(2, 1);
    name_directories("23");
    save(2, 1);
    name_directories("03");
    FAILS(try_to_open(VERIFY), SF_INVALID, "different mirrors");
    name_directories("010");
    FAILS(try_to_open(VERIFY), SF_INVALID, "named twice");
    FAILS(sf_list(member_paths[0], NULL, NULL), SF_INVALID, "one member of a mirror");
    snprintf(location, sizeof location, "%s", strstr(sf_error_message(), SF_MIRROR_SCHEME));
    assert_string_equal(listing(), "1");
    for (size_t i = 4; i < 6; i++) {
        snprintf(location, sizeof location, "%s", member_paths[i]);
        FAILS(try_to_open(create), SF_INVALID, "is one place");
        save(1, 1);
    }
    name_directories("45");
    FAILS(try_to_open(REPAIR), SF_INVALID, "both hold files");
    name_directories("014");
    OK(try_to_open(REPLACE));
    assert_int_equal(each_file_of(4, "label", NULL), 0);
    const char *const malformed[] = {"mirror:", "mirror:a,,b", "mirror:a,mirror:b", "sf://a,/run",
                                     "sf://a:1,2/run"};
    for (size_t i = 0; i < SF_COUNT(malformed); i++)
        REQUIRE(sf_list(malformed[i], NULL, NULL) == SF_INVALID);
}

static void *race_for_markers(void *wins)
{
    struct sf_volume *volume = NULL;
    struct sf_volume_options options = {.mode = SF_VOLUME_CREATE, .copies = 2};
    if (sf_volume_open_with(location, &options, &volume) != SF_OK)
        return print_error("ERROR: %s\n", sf_error_message()), wins;
    for (size_t i = 0; i < 30; i++) {
        char name[32];
        snprintf(name, sizeof name, "marker-%zu", i);
        ((atomic_int *)wins)[i] += sf_record_write(volume, name, NULL, 0) == SF_OK;
    }
    sf_volume_close(volume);
    return NULL;
}

TEST(jobs_that_race_make_one_mirror_and_never_both_win_a_marker)
{
    atomic_int wins[30] = {0};
    pthread_t threads[3];
    name_directories("0123");
    for (size_t i = 0; i < SF_COUNT(threads); i++)
        REQUIRE(pthread_create(&threads[i], NULL, race_for_markers, wins) == 0);
    size_t failed = 0, won = 0;
    for (size_t i = 0; i < SF_COUNT(threads); i++) {
        void *failure;
        pthread_join(threads[i], &failure);
        failed += failure != NULL;
    }
    for (size_t i = 0; i < SF_COUNT(wins); won += (size_t)wins[i++])
        REQUIRE(wins[i] <= 1);
    REQUIRE(failed == 0 && won > 0);
}

/* ---- Members that fail in mid-transfer ---- */

static const struct sf_volume_ops *real_ops;
static struct sf_volume_ops slow_ops;
static atomic_size_t slow_reads;

static void submit_slowly(struct sf_segment *segment, struct sf_io *io)
{
    slow_reads++;
    sf_sleep(0.3);
    real_ops->submit(segment, io);
}

TEST(a_slow_member_gets_few_of_the_reads)
{
    enum { READS = 200 };
    struct sf_segment *segment;
    struct sf_io ios[READS];
    uint8_t *data = sf_allocate_for_io((size_t)READS * SF_IO_ALIGN);
    name_directories("01");
    struct sf_volume *volume = open_mirror(2),
                     *slow = ((struct sf_mirror *)volume)->group->members[0].volume;
    OK(sf_record_write(volume, "one", data, (size_t)READS * SF_IO_ALIGN));
    slow_ops = *(real_ops = slow->ops);
    slow_ops.submit = submit_slowly;
    slow->ops = &slow_ops;
    OK(volume->ops->open(volume, "one", &segment));
    for (size_t i = 0; i < READS; i++)
        ios[i] = (struct sf_io){
            .data = data + i * SF_IO_ALIGN, .offset = i * SF_IO_ALIGN, .size = SF_IO_ALIGN};
    transfer_all_at_once(segment, ios, READS);
    for (size_t i = 0; i < READS; i++)
        OK(sf_segment_transfer(segment, ios[i]));
    assert_in_range(slow_reads, 1, 20);
    sf_segment_close(segment);
    sf_volume_close(volume);
    free(data);
}

static void start_ring(void)
{
    start_member_server(0, "0", 0, "a");
    start_member_server(1, "1", 0, "b");
    start_member_server(2, "2", 0, "c");
    name_servers("012");
}

/* Half of the bytes move before `mishap`, and half after. */
static void move_around(struct sf_segment *segment, bool write, uint8_t *data,
                        void (*mishap)(size_t), size_t member)
{
    size_t half = segment->size / 2;
    OK(sf_segment_transfer(segment, (struct sf_io){.write = write, .data = data, .size = half}));
    mishap(member);
    OK(sf_segment_transfer(
        segment,
        (struct sf_io){.write = write, .data = data + half, .offset = half, .size = half}));
}

static void transfer_around(struct sf_volume *volume, void (*in_writing)(size_t),
                            void (*in_reading)(size_t), size_t member)
{
    enum { BYTES = 24 << 20 };
    uint8_t *written = sf_allocate_for_io(BYTES), *read = sf_allocate_for_io(BYTES);
    struct sf_segment *segment;
    fill_random(written, BYTES, member);
    OK(volume->ops->create(volume, "bulk", BYTES, &segment));
    move_around(segment, true, written, in_writing, member);
    OK(volume->ops->seal(segment));
    sf_segment_close(segment);
    assert_int_equal(check_up(VERIFY).health, SF_WHOLE);
    OK(volume->ops->open(volume, "bulk", &segment));
    move_around(segment, false, read, in_reading, member);
    REQUIRE(memcmp(written, read, BYTES) == 0);
    sf_segment_close(segment);
    sf_volume_close(volume);
    free(written);
    free(read);
}

static void nothing(size_t member)
{
    (void)member;
}

static void wipe(size_t member)
{
    remove_tree(member_paths[member]);
}

static struct sf_group *ring;

/* The others are made to look slow, or the reads might all go to them and never meet the loss. */
static void stop_the_quickest_server(size_t member)
{
    stop_member_server(member);
    sf_lock(&ring->monitor);
    for (size_t i = 0; i < ring->count; i++) {
        ring->members[i].seconds_per_byte = i == member ? 1e-9 : 1;
        ring->members[i].measured_at = sf_now_seconds();
    }
    sf_unlock(&ring->monitor);
}

TEST(losing_any_server_during_a_write_or_a_read_loses_nothing)
{
    for (size_t i = 0; i < 6; i++) {
        start_ring();
        struct sf_volume *volume = open_mirror(2);
        ring = ((struct sf_mirror *)volume)->group;
        transfer_around(volume, i < 3 ? stop_member_server : nothing,
                        i < 3 ? nothing : stop_the_quickest_server, i % 3);
        REQUIRE(take_warnings("going on without") > 0);
        for (size_t j = 0; j < 3; j++) {
            if (servers[j])
                stop_member_server(j);
            wipe(j);
        }
    }
}

TEST(losing_any_directory_during_a_write_loses_nothing)
{
    name_directories("012");
    for (size_t i = 0; i < 3; i++) {
        transfer_around(open_mirror(2), wipe, nothing, i);
        for (size_t j = 0; j < 3; j++)
            wipe(j);
    }
}

static void restart_with_three_drives(size_t unused)
{
    (void)unused;
    stop_member_server(0);
    start_member_server(0, "210", 0, NULL);
}

TEST(a_server_with_several_drives_restarts_under_a_write_and_finishes_it)
{
    start_member_server(0, "012", 2, NULL);
    name_servers("0");
    transfer_around(open_mirror(1), restart_with_three_drives, wipe, 1);
}

TEST(copies_lie_on_different_hosts_so_a_whole_host_may_go)
{
    const char *const hosts[] = {"a", "a", "b", "b", "c"};
    for (size_t i = 0; i < SF_COUNT(hosts); i++)
        start_member_server(i, (char[]){(char)('0' + i), 0}, 0, hosts[i]);
    name_servers("01234");
    sf_checkpointer *checkpointer = open_with_copies(2, 0);
    for (int64_t step = 1; step <= 4; step++)
        OK(save_step(checkpointer, &model, step, NULL));
    OK(sf_close(checkpointer));
    assert_int_equal(take_warnings("too few drives or hosts"), 0);
    stop_member_server(0);
    stop_member_server(1);
    assert_string_equal(listing(), "1 2 3 4");
    assert_int_equal(check_up(REPAIR).health, SF_WHOLE);
    assert_int_equal(restored_step(&model), 4);
    stop_member_server(4);
    FAILS(try_to_open(VERIFY), SF_UNREACHABLE, "the only copy");
}

TEST(copies_that_had_to_share_a_host_move_apart_once_there_is_another)
{
    start_member_server(0, "0", 0, "a");
    start_member_server(1, "1", 0, "a");
    start_member_server(2, "2", 0, "b");
    name_servers("01");
    save(2, 1);
    assert_int_equal(take_warnings("too few drives or hosts"), 1);
    name_servers("012");
    REQUIRE(check_up(REPAIR).repaired > 0);
    stop_member_server(0);
    stop_member_server(1);
    assert_int_equal(restored_step(&model), 1);
    FAILS(try_to_open(REPLACE), SF_UNREACHABLE, "leave it out of the list");
}

TEST(a_running_job_takes_up_a_replaced_member_and_prunes_again)
{
    name_directories("012");
    sf_checkpointer *checkpointer = open_with_copies(2, 1);
    int64_t step = 1;
    OK(save_step(checkpointer, &model, step++, NULL));
    wipe(1);
    OK(save_step(checkpointer, &model, step++, NULL));
    assert_string_equal(listing(), "1 2");
    assert_int_equal(check_up(REPLACE).health, SF_WHOLE);
    for (double until = sf_now_seconds() + 60; strchr(listing(), ' '); sf_sleep(0.5)) {
        REQUIRE(sf_now_seconds() < until);
        OK(save_step(checkpointer, &model, step++, NULL));
    }
    OK(sf_close(checkpointer));
}

static struct {
    char own[PATH_MAX], aside[PATH_MAX];
} held[32];
static size_t held_count;

static void hold(const char *path)
{
    REQUIRE(held_count < SF_COUNT(held));
    snprintf(held[held_count].own, PATH_MAX, "%s", path);
    snprintf(held[held_count].aside, PATH_MAX, "%.4000s-%zu", member_paths[5], held_count);
    REQUIRE(link(path, held[held_count++].aside) == 0);
}

static size_t next_member_with_a_commit(size_t member)
{
    while (each_file_of(member, ".commit", NULL) == 0)
        REQUIRE(++member < 3);
    return member;
}

TEST(a_job_copies_a_commit_that_was_cut_off_before_it_removes_the_one_before)
{
    name_directories("012");
    save(2, 1);
    for (size_t member = 0; member < 3; member++)
        each_file_of(member, "step-", hold);
    save(2, 2);
    size_t short_of_it = next_member_with_a_commit(0);
    size_t only_holder = next_member_with_a_commit(short_of_it + 1);
    each_file_of(short_of_it, ".commit", erase);
    for (size_t i = 0; i < held_count; i++)
        REQUIRE(rename(held[i].aside, held[i].own) == 0);
    assert_string_equal(listing(), "1 2");

    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.every = 1000;
    sf_checkpointer *checkpointer;
    int64_t step;
    OK(sf_open(location, &options, &checkpointer));
    OK(sf_restore(checkpointer, &model.state, NULL, &step));
    OK(sf_step(checkpointer, step + 1, &model.state, NULL));
    OK(sf_close(checkpointer));
    assert_string_equal(listing(), "2");
    wipe(only_holder);
    assert_int_equal(restored_step(&model), 2);
}

static struct sf_segment *start_segment(struct sf_volume *volume, size_t number, uint64_t size)
{
    struct sf_segment *segment;
    OK(volume->ops->create(volume,
                           sf_name_of(SF_KIND_DATA, (struct sf_id){.step = (int64_t)number}).text,
                           size, &segment));
    return segment;
}

static sf_status remove_if_unsealed(void *context, const char *name, bool sealed)
{
    struct sf_volume *volume = context;
    return sealed ? SF_OK : volume->ops->remove(volume, name, false);
}

TEST(one_listing_serves_to_remove_all_leftovers_and_spares_what_was_sealed_since)
{
    name_directories("01");
    struct sf_volume *writer = open_mirror(1), *cleaner = open_mirror(1);
    for (size_t i = 1; i <= 6; i++)
        sf_segment_leave(start_segment(writer, i, i % 2 ? 4096 : 5 * SF_MIB));
    uint8_t *data = sf_allocate(5 * SF_MIB, 1);
    struct sf_segment *late = start_segment(writer, 0, sf_record_stored_bytes(5 * SF_MIB));
    OK(sf_record_fill(late, data, 5 * SF_MIB));
    free(data);

    struct sf_listing names;
    OK(sf_listing_take(cleaner, &names));
    OK(writer->ops->seal(late));
    faults.listings = 0;
    OK(sf_listing_visit(&names, remove_if_unsealed, cleaner));
    assert_int_equal(faults.listings, 0);
    assert_int_equal(each_file_of(0, ".part", NULL) + each_file_of(1, ".part", NULL), 0);
    OK(sf_volume_look_for(cleaner, late->name));

    /* What it has started itself since then is no secret to it. */
    sf_segment_leave(start_segment(cleaner, 7, 4096));
    OK(remove_if_unsealed(cleaner, sf_name_of(SF_KIND_DATA, (struct sf_id){.step = 7}).text,
                          false));
    assert_int_equal(each_file_of(0, ".part", NULL) + each_file_of(1, ".part", NULL), 0);
    sf_listing_free(&names);
    sf_segment_close(late);
    sf_volume_close(writer);
    sf_volume_close(cleaner);
}

TEST(leftovers_on_a_server_that_lacks_a_drive_do_not_keep_a_job_from_saving)
{
    start_member_server(0, "012", 2, "a");
    start_member_server(3, "3", 1, "b");
    name_servers("03");
    struct sf_volume *killed = open_mirror(1);
    struct sf_segment *unsealed = start_segment(killed, 1, 9 * SF_MIB);
    stop_member_server(0);
    stop_member_server(3);
    sf_segment_close(unsealed);
    sf_volume_close(killed);
    unmount_member(2);
    start_member_server(0, "012", 2, "a");
    start_member_server(3, "3", 1, "b");
    REQUIRE(each_file_of(3, ".part", NULL) > 0);
    save(1, 5);
    assert_int_equal(take_warnings("killed job"), 0);
    assert_int_equal(each_file_of(3, ".part", NULL), 0);
}

TEST(a_server_that_goes_during_a_removal_counts_as_one_that_was_absent)
{
    start_ring();
    struct sf_volume *volume = open_mirror(2);
    OK(sf_record_write(volume, "leftover", "text", 4));
    stop_member_server(1);
    /* Those who clear leftovers go on after SF_IO, and would wait out SF_UNREACHABLE. */
    FAILS(volume->ops->remove(volume, "leftover", true), SF_IO, "while a member is absent");
    sf_volume_close(volume);
}

TEST(a_rank_that_only_writes_takes_back_a_member_that_has_returned)
{
    name_directories("012");
    sf_volume_close(open_mirror(2));
    unmount_member(2);
    struct sf_volume *volume = open_mirror(2);
    mount_member(2);
    for (size_t i = 0; i < 3000 && sf_volume_census(volume).absent > 0; i++) {
        sf_segment_close(start_segment(volume, i, 4096));
        sf_sleep(0.01);
    }
    assert_int_equal(sf_volume_census(volume).absent, 0);
    sf_volume_close(volume);
}

static int set_up_model(void **state)
{
    (void)state;
    model_init(&model, LARGE_BYTES);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        MIRRORED(a_mirror_keeps_the_contract),
        MIRRORED(a_mirror_of_raw_drives_and_servers_that_have_mirrors_keeps_the_contract),
        MIRRORED(each_member_takes_an_even_share),
        MIRRORED(any_damage_to_any_one_member_is_gone_round_and_repaired),
        MIRRORED(two_damaged_copies_make_a_whole_one_unless_the_same_part_is_gone),
        MIRRORED(a_repair_that_dies_at_any_call_keeps_what_only_the_damaged_copies_had),
        MIRRORED(one_failed_call_does_not_have_a_repair_give_up_on_the_only_copy),
        MIRRORED(a_running_job_keeps_the_copies_that_a_repair_has_just_asked_for),
        MIRRORED(a_running_job_leaves_alone_the_copy_that_a_repair_is_making),
        MIRRORED(an_unmounted_member_is_never_taken_for_an_empty_one),
        MIRRORED(a_member_is_replaced_only_when_asked_and_may_then_return),
        MIRRORED(a_plain_run_grows_into_a_mirror_and_is_trusted_once_repaired),
        MIRRORED(a_rotten_label_is_replaced_even_if_an_older_one_stands_in_for_it),
        MIRRORED(wrong_lists_of_members_are_refused_with_the_remedy),
        MIRRORED(jobs_that_race_make_one_mirror_and_never_both_win_a_marker),
        MIRRORED(one_listing_serves_to_remove_all_leftovers_and_spares_what_was_sealed_since),
        MIRRORED(leftovers_on_a_server_that_lacks_a_drive_do_not_keep_a_job_from_saving),
        MIRRORED(a_server_that_goes_during_a_removal_counts_as_one_that_was_absent),
        MIRRORED(a_rank_that_only_writes_takes_back_a_member_that_has_returned),
        MIRRORED(a_slow_member_gets_few_of_the_reads),
        MIRRORED(losing_any_server_during_a_write_or_a_read_loses_nothing),
        MIRRORED(losing_any_directory_during_a_write_loses_nothing),
        MIRRORED(a_server_with_several_drives_restarts_under_a_write_and_finishes_it),
        MIRRORED(copies_lie_on_different_hosts_so_a_whole_host_may_go),
        MIRRORED(copies_that_had_to_share_a_host_move_apart_once_there_is_another),
        MIRRORED(a_running_job_takes_up_a_replaced_member_and_prunes_again),
        MIRRORED(a_job_copies_a_commit_that_was_cut_off_before_it_removes_the_one_before),
    };
    return cmocka_run_group_tests(tests, set_up_model, NULL);
}
