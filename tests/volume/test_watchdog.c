/* Mounts that hang: every system call of the library waits until the test lets it go on. */
#include "base/system.h"
#include "support/faults.h"
#include "support/members.h"
#include "volume/listing.h"
#include "volume/record.h"

#include <sys/mman.h>

static struct sf_volume *open_impatiently(void)
{
    struct sf_volume *volume;
    setenv("STILLFRAME_TIMEOUT", "1", 1);
    faults.no_uring = true;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    take_warnings("");
    return volume;
}

/* The watchdog asks the mount by its path, and a path that has gone gives no answer. */
static void move_directory(bool away)
{
    char other[PATH_MAX + 8];
    snprintf(other, sizeof other, "%s.away", location);
    REQUIRE((away ? rename(location, other) : rename(other, location)) == 0);
}

static void hang_at(long call)
{
    move_directory(true);
    faults_arm(call, HANG, 0);
}

static void come_back(struct sf_volume *volume)
{
    move_directory(false);
    faults.hanging = false;
    while (!volume->ops->answers(volume))
        sf_sleep(0.001);
}

TEST(a_write_that_hangs_fails_and_its_file_is_never_sealed_or_left)
{
    struct sf_volume *volume = open_impatiently();
    struct sf_segment *segment;
    uint8_t *page = sf_allocate_for_io(SF_IO_ALIGN);
    int64_t time_ms;
    OK(volume->ops->create(volume, "one", SF_IO_ALIGN, &segment));
    hang_at(1);
    FAILS(sf_segment_write(segment, 0, page, SF_IO_ALIGN), SF_UNREACHABLE, "has hung");
    free(page);
    REQUIRE(!volume->ops->answers(volume) && volume->ops->room_bytes(volume) == UINT64_MAX);
    FAILS(volume->ops->stamp(volume, "one", false, &time_ms), SF_UNREACHABLE, "has hung");
    come_back(volume);
    FAILS(volume->ops->seal(segment), SF_UNREACHABLE, "hung while");
    sf_segment_close(segment);
    assert_int_equal(count_files("one"), 0);
    OK(sf_record_write(volume, "one", "new", 3));
    sf_volume_close(volume);
}

TEST(a_read_that_ends_late_reaches_no_memory_that_was_freed)
{
    struct sf_volume *volume = open_impatiently();
    struct sf_segment *segment;
    struct sf_region region;
    OK(sf_record_write(volume, "one", "old", 3));
    OK(volume->ops->open(volume, "one", &segment));
    OK(sf_region_open_host(&region, SF_IO_ALIGN, NULL));
    uint8_t *address = region.data, *page = sf_allocate_for_io(SF_IO_ALIGN);
    struct sf_io_group group;
    struct sf_io ios[] = {{.data = address, .region = &region}, {.data = page}};
    sf_io_group_open(&group);
    hang_at(1);
    for (struct sf_io *io = ios; io < ios + SF_COUNT(ios) && sf_io_group_admit(&group); io++) {
        io->size = SF_IO_ALIGN;
        io->done = sf_io_group_done;
        io->owner = &group;
        volume->ops->submit(segment, io);
    }
    FAILS(sf_io_group_close(&group), SF_UNREACHABLE, "has hung");
    sf_region_close(&region);
    sf_segment_close(segment);
    uint8_t *next =
        mmap(address, SF_IO_ALIGN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    come_back(volume);
    REQUIRE(next[0] == 0 && page[0] == 0);
    munmap(next, SF_IO_ALIGN);
    free(page);
    sf_volume_close(volume);
}

TEST(nothing_overtakes_a_seal_that_was_given_up)
{
    struct sf_volume *volume = open_impatiently();
    struct sf_segment *segment;
    struct sf_listing listing;
    OK(volume->ops->create(volume, "commit", 0, &segment));
    hang_at(2);
    FAILS(volume->ops->seal(segment), SF_UNREACHABLE, "has hung");
    sf_segment_close(segment);
    /* Only the seal hangs now, and a listing would show that there is no commit. */
    faults.kind = FAIL_ONCE;
    FAILS(sf_listing_take(volume, &listing), SF_UNREACHABLE, "has hung");
    come_back(volume);
    OK(sf_volume_look_for(volume, "commit"));
    sf_volume_close(volume);
}

TEST(a_file_that_is_created_late_is_removed_even_after_the_volume_is_closed)
{
    struct sf_volume *volume = open_impatiently();
    struct sf_segment *segment;
    hang_at(2);
    FAILS(volume->ops->create(volume, "late", SF_MIB, &segment), SF_UNREACHABLE, "has hung");
    sf_volume_close(volume);
    move_directory(false);
    assert_int_equal(count_files("late"), 1);
    faults.hanging = false;
    for (int i = 0; i < 10000 && count_files("late") > 0; i++)
        sf_sleep(0.001);
    assert_int_equal(count_files("late"), 0);
}

static void *go_on_later(void *unused)
{
    sf_sleep(1.6);
    faults.hanging = false;
    return unused;
}

static void seal_slowly(uint64_t size, bool answers)
{
    struct sf_volume *volume = open_impatiently();
    struct sf_segment *segment;
    pthread_t thread;
    faults.no_fallocate = true;
    OK(volume->ops->create(volume, "slow", size, &segment));
    hang_at(1);
    if (answers)
        move_directory(false);
    OK(sf_thread_start(&thread, "test", go_on_later, NULL));
    OK(volume->ops->seal(segment));
    pthread_join(thread, NULL);
    if (!answers)
        move_directory(false);
    sf_segment_close(segment);
    sf_volume_close(volume);
}

TEST(a_slow_mount_that_answers_is_no_outage)
{
    seal_slowly(SF_IO_ALIGN, true);
}

TEST(a_long_sync_of_a_large_file_is_no_outage)
{
    seal_slowly(SF_GIB, false);
}

TEST(opening_gives_up_and_leaves_one_call_behind_however_often_it_is_tried)
{
    struct sf_volume *volume;
    sf_volume_close(open_impatiently());
    hang_at(1);
    FAILS(sf_volume_open(location, SF_VOLUME_EXISTING, &volume), SF_UNREACHABLE, "has hung");
    FAILS(sf_volume_open(location, SF_VOLUME_EXISTING, &volume), SF_UNREACHABLE, "still hangs");
    assert_int_equal(faults.hung_calls, 1);
    move_directory(false);
    faults.hanging = false;
    sf_volume_close(open_impatiently());
}

MAIN(ENTRY(a_write_that_hangs_fails_and_its_file_is_never_sealed_or_left),
     ENTRY(a_read_that_ends_late_reaches_no_memory_that_was_freed),
     ENTRY(nothing_overtakes_a_seal_that_was_given_up),
     ENTRY(a_file_that_is_created_late_is_removed_even_after_the_volume_is_closed),
     ENTRY(a_slow_mount_that_answers_is_no_outage), ENTRY(a_long_sync_of_a_large_file_is_no_outage),
     ENTRY(opening_gives_up_and_leaves_one_call_behind_however_often_it_is_tried))
