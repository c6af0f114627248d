#include "support/contract.h"
#include "support/faults.h"
#include "support/fixture.h"
#include "volume/directory/mounts.h"
#include "volume/raw/drive.h"
#include "volume/raw/raw.h"
#include "volume/record.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static char image[PATH_MAX];
static struct sf_raw_header header;

/* Afterwards `location` is a run on the image. */
static void make_blank(uint64_t bytes)
{
    snprintf(image, sizeof image, "%s", location);
    make_blank_file(image, bytes);
    snprintf(location, sizeof location, "%.4000s/run", image);
}

static struct sf_volume *make_drive(uint64_t bytes, uint64_t extent_bytes)
{
    make_blank(bytes);
    OK(sf_raw_format(image, extent_bytes, false, &header));
    struct sf_volume *volume;
    OK(sf_volume_open(image, SF_VOLUME_EXISTING, &volume));
    return volume;
}

static uint64_t allocated_bytes(void)
{
    struct stat about;
    REQUIRE(stat(image, &about) == 0);
    return (uint64_t)about.st_blocks * 512;
}

static uint64_t free_bytes(struct sf_volume *volume)
{
    uint64_t bytes;
    OK(volume->ops->examine(volume, &bytes));
    return bytes;
}

static sf_status put(struct sf_volume *volume, uint64_t number, size_t size)
{
    char name[32];
    snprintf(name, sizeof name, "%d", (int)number);
    uint8_t *data = sf_allocate(size, 1);
    fill_random(data, size, number);
    sf_status status = sf_record_write(volume, name, data, size);
    free(data);
    return status;
}

static void require_stored(struct sf_volume *volume, uint64_t number, size_t size)
{
    char name[32];
    snprintf(name, sizeof name, "%d", (int)number);
    uint8_t *data, *expected = sf_allocate(size, 1);
    size_t found;
    fill_random(expected, size, number);
    OK(sf_record_read(volume, name, size, &data, &found));
    REQUIRE(found == size && memcmp(data, expected, size) == 0);
    free(data);
    free(expected);
}

static void take_away(struct sf_volume *volume, uint64_t number)
{
    char name[32];
    snprintf(name, sizeof name, "%d", (int)number);
    OK(volume->ops->remove(volume, name, true));
}

static void remount(struct sf_volume **volume)
{
    sf_volume_close(*volume);
    OK(sf_volume_open(image, SF_VOLUME_EXISTING, volume));
}

TEST(a_raw_drive_keeps_the_contract)
{
    sf_volume_close(make_drive(128 * SF_MIB, SF_RAW_EXTENT_BYTES));
    assert_string_equal(check_volume_contract(location).io, "io_uring, direct");
    assert_int_equal(take_warnings(""), 0);
}

TEST(runs_on_one_drive_are_apart_and_need_room_for_only_one_more_snapshot)
{
    struct model model;
    model_init(&model, 5 * SF_MIB);
    sf_volume_close(make_drive(40 * SF_MIB, SF_RAW_EXTENT_BYTES));
    for (int run = 0; run < 2; run++) {
        snprintf(location, sizeof location, "%.4000s//./project/other/../%d/.", image, run);
        sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
        for (int64_t step = 1; step <= 10 + run; step++)
            OK(save_step(checkpointer, &model, step, NULL));
        OK(sf_close(checkpointer));
    }
    assert_int_equal(restored_step(&model), 11);
    snprintf(location, sizeof location, "%.4000s/project/0", image);
    assert_int_equal(restored_step(&model), 10);
    model_free(&model);
}

TEST(formatting_refuses_a_disk_that_holds_anything_and_opening_never_formats)
{
    enum { BYTES = 20 << 20 };
    make_blank(BYTES);
    const uint64_t bits[] = {0, 8640, 79999999, 8 * (uint64_t)BYTES - 1};
    for (size_t i = 0; i < SF_COUNT(bits); i++) {
        flip_bit(image, bits[i]);
        FAILS(sf_raw_format(image, SF_MIB, false, &header), SF_EXISTS, "holds data");
        flip_bit(image, bits[i]);
    }
    OK(sf_raw_format(image, SF_MIB, true, &header));
    struct sf_volume *volume;
    REQUIRE(sf_volume_open(location, SF_VOLUME_CREATE, &volume) == SF_INVALID);
    OK(sf_raw_format(image, SF_MIB, false, &header));
    FAILS(sf_raw_format(image, SF_MIB, false, &header), SF_EXISTS, "formatted already");
    FAILS(sf_raw_format(location, SF_MIB, false, &header), SF_INVALID, "a part of a drive");
    FAILS(sf_raw_format("/dev/null", SF_MIB, false, &header), SF_INVALID, "not a block device");
    REQUIRE(truncate(image, SF_MIB) == 0);
    FAILS(sf_raw_format(image, SF_MIB, false, &header), SF_NO_SPACE, "has only");
    FAILS(sf_volume_open(image, SF_VOLUME_EXISTING, &volume), SF_DAMAGED, "was formatted with");
}

TEST(a_drive_serves_one_process)
{
    struct sf_volume *volume = make_drive(16 * SF_MIB, SF_MIB);
    int ready[2];
    char byte = 0;
    /* TSan lets a child start threads only if its parent had none. */
    sf_volume_close(volume);
    REQUIRE(pipe(ready) == 0);
    if (fork() == 0)
        _exit(read(ready[0], &byte, 1) != 1 ||
              sf_volume_open(image, SF_VOLUME_EXISTING, &volume) != SF_EXISTS ||
              !strstr(sf_error_message(), "in use"));
    OK(sf_volume_open(image, SF_VOLUME_EXISTING, &volume));
    REQUIRE(write(ready[1], &byte, 1) == 1 && close(ready[0]) == 0 && close(ready[1]) == 0);
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    sf_volume_close(volume);
}

TEST(freed_space_is_trimmed_once_no_reader_has_it)
{
    struct sf_volume *volume = make_drive(32 * SF_MIB, SF_MIB);
    uint64_t at_first = free_bytes(volume);
    struct sf_segment *segment;
    OK(put(volume, 1, 20 * SF_MIB));
    OK(volume->ops->open(volume, "1", &segment));
    take_away(volume, 1);
    REQUIRE(allocated_bytes() > 20 * SF_MIB);
    FAILS(put(volume, 2, 20 * SF_MIB), SF_NO_SPACE, "needs 21.0 MB");
    sf_segment_close(segment);
    REQUIRE(allocated_bytes() < SF_MIB && free_bytes(volume) == at_first);
    OK(put(volume, 2, 20 * SF_MIB));
    sf_volume_close(volume);
}

TEST(seeded_changes_fill_every_hole_and_survive_remounting)
{
    enum { FILES = 40 };
    struct sf_volume *volume = make_drive(4 * SF_MIB, 32 * SF_KIB);
    uint64_t seed = 5, at_first = free_bytes(volume), refusals = 0;
    size_t sizes[FILES] = {0};
    for (size_t round = 0; round < rounds(400); round++) {
        size_t at = next_random(&seed) % FILES, size = 1 + next_random(&seed) % (320 * SF_KIB);
        if (sizes[at] > 0) {
            require_stored(volume, at, sizes[at]);
            take_away(volume, at);
            size = 0;
        } else {
            bool fits = sf_record_stored_bytes(size) <= free_bytes(volume);
            assert_int_equal(put(volume, at, size), fits ? SF_OK : SF_NO_SPACE);
            refusals += !fits;
            size *= fits;
        }
        sizes[at] = size;
        if (round % 50 == 0)
            remount(&volume);
    }
    for (size_t at = 0; at < FILES; at++)
        take_away(volume, at);
    REQUIRE(refusals > 0 && free_bytes(volume) == at_first);
    sf_volume_close(volume);
}

TEST(a_full_drive_has_room_for_a_label)
{
    struct sf_volume *volume = make_drive(16 * SF_MIB, SF_MIB);
    uint64_t number = 0;
    while (put(volume, number, number < 20 ? 1 : 0) == SF_OK || number < 20)
        number++;
    OK(sf_record_write(volume, SF_LABEL_PREFIX "1", "text", 4));
    sf_volume_close(volume);
}

TEST(what_another_left_in_an_extent_is_neither_read_nor_sealed)
{
    struct sf_volume *volume = make_drive(16 * SF_MIB, SF_MIB);
    struct sf_segment *segment;
    uint8_t *page = sf_allocate_for_io(SF_IO_ALIGN);
    OK(volume->ops->create(volume, "one", (uint64_t)2 * SF_IO_ALIGN, &segment));
    OK(sf_segment_write(segment, SF_IO_ALIGN, page, SF_IO_ALIGN));
    REQUIRE(sf_segment_read(segment, 0, page, SF_IO_ALIGN) == SF_DAMAGED);
    FAILS(volume->ops->seal(segment), SF_INVALID, "never written");
    REQUIRE(sf_segment_write(segment, segment->size, page, SF_IO_ALIGN) == SF_INVALID);
    sf_segment_close(segment);
    free(page);
    sf_volume_close(volume);
}

TEST(damage_to_one_header_or_table_loses_nothing_and_the_table_is_mended)
{
    struct sf_volume *volume = make_drive(16 * SF_MIB, SF_MIB);
    OK(put(volume, 1, 100));
    for (size_t table = 0; table < SF_RAW_TWINS; table++) {
        flip_bit(image, 8 * sf_raw_slot_offset(&header, table, 0) + 300);
        remount(&volume);
        require_stored(volume, 1, 100);
    }
    flip_bit(image, 3);
    remount(&volume);
    require_stored(volume, 1, 100);
    assert_int_equal(take_warnings("first header"), 1);
    sf_volume_close(volume);
    flip_bit(image, 8 * SF_RAW_PAGE + 200);
    REQUIRE(sf_volume_open(image, SF_VOLUME_EXISTING, &volume) == SF_DAMAGED);
}

TEST(a_table_that_was_overwritten_is_not_taken_for_an_empty_one)
{
    struct sf_volume *volume = make_drive(16 * SF_MIB, SF_MIB);
    OK(put(volume, 1, 100));
    for (size_t table = 0; table < SF_RAW_TWINS; table++)
        flip_bit(image, 8 * sf_raw_slot_offset(&header, table, 0));
    remount(&volume);
    remount(&volume);
    assert_int_equal(take_warnings("lost the record of a file"), 1);
    sf_volume_close(volume);
    for (uint64_t slot = 0; slot < SF_RAW_TWINS * header.slot_count; slot++)
        flip_bit(image, 8 * sf_raw_slot_offset(&header, 0, slot));
    FAILS(sf_volume_open(location, SF_VOLUME_CREATE, &volume), SF_DAMAGED, "overwritten");
}

TEST(a_drive_that_takes_no_more_writes_is_still_read)
{
    struct sf_volume *volume = make_drive(16 * SF_MIB, SF_MIB);
    OK(put(volume, 1, 100));
    sf_volume_close(volume);
    flip_bit(image, 8 * sf_raw_slot_offset(&header, 0, 0));
    /* The open, the header, the two tables, and then the write that mends one. */
    faults_arm(5, FAIL_ONCE, 5);
    OK(sf_volume_open(image, SF_VOLUME_EXISTING, &volume));
    assert_int_equal(take_warnings("is only read"), 1);
    require_stored(volume, 1, 100);
    FAILS(put(volume, 2, 100), SF_IO, "is only read");
    FAILS(volume->ops->remove(volume, "1", true), SF_IO, "is only read");
    sf_volume_close(volume);
}

TEST(a_record_that_lies_is_ignored)
{
    struct sf_volume *volume = make_drive(16 * SF_MIB, SF_MIB);
    OK(put(volume, 1, 100));
    sf_volume_close(volume);
    const struct sf_raw_run lies[] = {{0, 1}, {15, 1}, {UINT32_MAX, 2}, {3, 0}, {3, 2}};
    int fd = open(image, O_WRONLY | O_CLOEXEC);
    for (size_t i = 0; i < SF_COUNT(lies); i++) {
        uint8_t page[SF_RAW_PAGE];
        struct sf_raw_run run = lies[i];
        struct sf_raw_record record = {i + 1, 0, SF_MIB, 0, "", "liar", &run, 1};
        sf_raw_put_record(&header, &record, page);
        REQUIRE(pwrite(fd, page, sizeof page, (off_t)sf_raw_slot_offset(&header, 0, i + 1)) > 0);
    }
    close(fd);
    OK(sf_volume_open(image, SF_VOLUME_EXISTING, &volume));
    REQUIRE(volume->ops->open(volume, "liar", &(struct sf_segment *){0}) == SF_NOT_FOUND);
    require_stored(volume, 1, 100);
    assert_int_equal(take_warnings("a later file has taken"), 1);
    sf_volume_close(volume);
}

TEST(a_failed_flush_fails_every_segment_that_it_may_have_been_about)
{
    struct sf_volume *volume = make_drive(16 * SF_MIB, SF_MIB);
    struct sf_segment *segments[2];
    uint8_t *page = sf_allocate_for_io(SF_IO_ALIGN);
    for (size_t i = 0; i < 2; i++) {
        OK(volume->ops->create(volume, i ? "one" : "other", SF_IO_ALIGN, &segments[i]));
        OK(sf_segment_write(segments[i], 0, page, SF_IO_ALIGN));
    }
    faults_arm(1, FAIL_ONCE, 5);
    for (size_t i = 0; i < 2; i++) {
        FAILS(volume->ops->seal(segments[i]), SF_IO, "flush");
        sf_segment_close(segments[i]);
    }
    OK(put(volume, 1, 100));
    free(page);
    sf_volume_close(volume);
}

TEST(a_place_whose_drive_is_missing_is_not_taken_for_an_empty_one)
{
    char planned[PATH_MAX + 8], mounted[PATH_MAX + 8];
    snprintf(planned, sizeof planned, "%s.fstab", location);
    snprintf(mounted, sizeof mounted, "%s.mounts", location);
    write_text(
        planned,
        "# comment\nUUID=1 / ext4 defaults 0 1\nUUID=2 /no/a\\040b/ xfs nofail 0 0\n"
        "UUID=3 /no/c xfs defaults 0 0\nUUID=4 none swap sw 0 0\nUUID=5 /no/d xfs noauto 0 0\n");
    write_text(mounted,
               "/dev/a / ext4 rw 0 0\n/dev/c /no/c xfs rw 0 0\nudev /dev devtmpfs rw 0 0\n");
    FAILS(sf_check_mounted_by("/no/a b/runs/1", planned, mounted), SF_IO, "/no/a b is not mounted");
    FAILS(sf_check_mounted_by("/no/a b", planned, mounted), SF_IO, "not mounted");
    FAILS(sf_check_mounted_by("/dev/nvme99n1/run", planned, mounted), SF_IO, "no such device");
    OK(sf_check_mounted_by("/no/a bc/run", planned, mounted));
    OK(sf_check_mounted_by("/no/d/run", planned, mounted));
    OK(sf_check_mounted_by("/no/c/run", planned, mounted));
    OK(sf_check_mounted_by("/dev/shm/run", planned, mounted));
    OK(sf_check_mounted_by(location, planned, mounted));
}

TEST(the_drive_that_was_named_keeps_the_contract)
{
    char run[PATH_MAX];
    snprintf(run, sizeof run, "%s/contract", getenv("STILLFRAME_TEST_DRIVE"));
    assert_string_equal(check_volume_contract(run).io, "io_uring, direct");
}

/* tests/rdma names a formatted NVMe drive. */
int main(void)
{
    const struct CMUnitTest on_a_drive[] = {ENTRY(the_drive_that_was_named_keeps_the_contract)};
    const struct CMUnitTest on_files[] = {
        ENTRY(a_raw_drive_keeps_the_contract),
        ENTRY(runs_on_one_drive_are_apart_and_need_room_for_only_one_more_snapshot),
        ENTRY(formatting_refuses_a_disk_that_holds_anything_and_opening_never_formats),
        ENTRY(a_drive_serves_one_process),
        ENTRY(freed_space_is_trimmed_once_no_reader_has_it),
        ENTRY(seeded_changes_fill_every_hole_and_survive_remounting),
        ENTRY(a_full_drive_has_room_for_a_label),
        ENTRY(what_another_left_in_an_extent_is_neither_read_nor_sealed),
        ENTRY(damage_to_one_header_or_table_loses_nothing_and_the_table_is_mended),
        ENTRY(a_table_that_was_overwritten_is_not_taken_for_an_empty_one),
        ENTRY(a_drive_that_takes_no_more_writes_is_still_read),
        ENTRY(a_record_that_lies_is_ignored),
        ENTRY(a_failed_flush_fails_every_segment_that_it_may_have_been_about),
        ENTRY(a_place_whose_drive_is_missing_is_not_taken_for_an_empty_one)};
    return getenv("STILLFRAME_TEST_DRIVE") ? cmocka_run_group_tests(on_a_drive, NULL, NULL)
                                           : cmocka_run_group_tests(on_files, NULL, NULL);
}
