/* The room that a mirror has, and the renewing of its files' times. */
#include "base/system.h"
#include "support/members.h"
#include "volume/raw/raw.h"
#include "volume/record.h"

#include <fcntl.h>
#include <sys/stat.h>

enum { LONG_AGO = 1000000 };

static struct sf_volume *open_mirror(uint64_t copies, enum sf_volume_mode mode)
{
    struct sf_volume *volume;
    OK(sf_volume_open_with(
        location,
        &(struct sf_volume_options){.mode = mode, .copies = copies, .stripe_bytes = 64 * SF_KIB},
        &volume));
    take_warnings("");
    return volume;
}

static void write_large_and_small(struct sf_volume *volume)
{
    static uint8_t bytes[SF_MIB];
    OK(sf_record_write(volume, "large", bytes, sizeof bytes));
    OK(sf_record_write(volume, "small", bytes, 1));
}

static void make_old(const char *path)
{
    REQUIRE(utimensat(AT_FDCWD, path, (struct timespec[]){{LONG_AGO, 0}, {LONG_AGO, 0}}, 0) == 0);
}

static void purge(const char *path)
{
    struct stat about;
    REQUIRE(stat(path, &about) == 0);
    if (about.st_mtime == LONG_AGO || about.st_atime == LONG_AGO)
        REQUIRE(remove(path) == 0);
}

static size_t visit_all(const char *words, void (*visit)(const char *))
{
    return each_file_of(0, words, visit) + each_file_of(1, words, visit) +
           each_file_of(2, words, visit);
}

static void require_only_the_renewed_to_stay(struct sf_volume *volume)
{
    int64_t time_ms;
    write_large_and_small(volume);
    size_t needed = visit_all("large", NULL) + visit_all("label-", NULL);
    REQUIRE(visit_all("stripes", NULL) == 2 && needed == 2 + 6 + 3);
    visit_all(".sf", make_old);
    OK(volume->ops->stamp(volume, "large", false, &time_ms));
    assert_int_equal(time_ms, LONG_AGO * 1000LL);
    OK(volume->ops->stamp(volume, "large", true, &time_ms));
    REQUIRE(time_ms > sf_wall_time_ms() - 600000);
    visit_all(".sf", purge);
    assert_int_equal(visit_all(".sf", NULL), needed);
}

TEST(renewing_spares_every_column_record_and_label_from_a_purge)
{
    name_directories("012");
    struct sf_volume *volume = open_mirror(2, SF_VOLUME_CREATE);
    require_only_the_renewed_to_stay(volume);
    sf_volume_close(volume);
}

TEST(renewing_in_a_servers_folder_spares_the_labels_of_its_drives)
{
    name_directories("012");
    struct sf_volume *drive = open_mirror(2, SF_VOLUME_CREATE_AND_SERVE), *folder;
    OK(drive->ops->open_folder(drive, "tenant/run", SF_VOLUME_CREATE, &folder));
    require_only_the_renewed_to_stay(folder);
    sf_volume_close(folder);
    sf_volume_close(drive);
}

TEST(times_are_read_and_renewed_in_silence_while_a_member_is_absent)
{
    int64_t time_ms;
    name_directories("012");
    struct sf_volume *volume = open_mirror(2, SF_VOLUME_CREATE);
    write_large_and_small(volume);
    sf_volume_close(volume);
    unmount_member(0);
    volume = open_mirror(2, SF_VOLUME_CREATE);
    OK(volume->ops->stamp(volume, "large", true, &time_ms));
    OK(volume->ops->stamp(volume, "small", false, &time_ms));
    assert_int_equal(take_warnings(""), 0);
    sf_volume_close(volume);
}

TEST(a_mirrors_room_is_what_its_smaller_members_can_copy)
{
    const uint64_t sizes[] = {256 * SF_MIB, 30 * SF_MIB, 34 * SF_MIB};
    for (size_t i = 0; i < SF_COUNT(sizes); i++) {
        make_blank_file(member_paths[i], sizes[i]);
        OK(sf_raw_format(member_paths[i], SF_RAW_EXTENT_BYTES, false, &(struct sf_raw_header){0}));
    }
    name_directories("012");
    struct sf_volume *volume = open_mirror(2, SF_VOLUME_CREATE);
    assert_in_range(volume->ops->room_bytes(volume), 48 * SF_MIB, 64 * SF_MIB);
    sf_volume_close(volume);
}

TEST(members_on_one_file_system_count_its_room_once)
{
    struct sf_volume *alone;
    OK(sf_volume_open(member_paths[5], SF_VOLUME_CREATE, &alone));
    name_directories("012");
    struct sf_volume *volume = open_mirror(2, SF_VOLUME_CREATE);
    uint64_t room = alone->ops->room_bytes(alone);
    assert_in_range(volume->ops->room_bytes(volume), room / 3, room / 3 * 2);
    sf_volume_close(volume);
    sf_volume_close(alone);
}

MAIN(MIRRORED(renewing_spares_every_column_record_and_label_from_a_purge),
     MIRRORED(renewing_in_a_servers_folder_spares_the_labels_of_its_drives),
     MIRRORED(times_are_read_and_renewed_in_silence_while_a_member_is_absent),
     MIRRORED(a_mirrors_room_is_what_its_smaller_members_can_copy),
     MIRRORED(members_on_one_file_system_count_its_room_once))
