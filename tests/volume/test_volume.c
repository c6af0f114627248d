#include "support/contract.h"
#include "support/faults.h"
#include "support/fixture.h"
#include "volume/record.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static struct sf_volume *open_volume(void)
{
    struct sf_volume *volume;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    return volume;
}

/* Returns how it did its I/O. */
static const char *keeps_the_contract(void)
{
    clear_location();
    return check_volume_contract(location).io;
}

TEST(a_directory_keeps_the_contract)
{
    assert_string_equal(keeps_the_contract(), "io_uring, direct");
    assert_int_equal(take_warnings(""), 0);
}

TEST(without_io_uring_it_falls_back_and_says_so_once)
{
    faults.no_uring = true;
    keeps_the_contract();
    assert_string_equal(keeps_the_contract(), "threads, direct");
    assert_int_equal(take_warnings("io_uring is not available"), 1);
}

TEST(when_direct_io_is_refused_after_the_open_it_falls_back_and_says_so_once)
{
    faults.no_direct_io = true;
    assert_string_equal(keeps_the_contract(), "io_uring, buffered");
    faults.no_uring = true;
    assert_string_equal(keeps_the_contract(), "threads, buffered");
    assert_int_equal(take_warnings("refuses O_DIRECT"), 1);
}

TEST(a_ring_that_stops_taking_requests_loses_none)
{
    faults.broken_uring = true;
    keeps_the_contract();
    assert_int_equal(take_warnings("stopped taking requests"), 1);
}

TEST(a_network_file_systems_habits_change_nothing)
{
    faults.no_fallocate = faults.no_exclusive_rename = faults.short_transfers = true;
    keeps_the_contract();
    assert_int_equal(faults.unsafe_steps, 0);
}

TEST(every_byte_of_a_record_is_checked)
{
    struct sf_volume *volume = open_volume();
    uint8_t *data;
    size_t size;
    OK(sf_record_write(volume, "one", "some text", 9));
    for (uint64_t byte = 0; byte < sf_record_stored_bytes(9); byte++) {
        flip_bit(file_path("one", 0), 8 * byte + byte % 8);
        REQUIRE(sf_record_read(volume, "one", 9, &data, &size) == SF_DAMAGED);
        flip_bit(file_path("one", 0), 8 * byte + byte % 8);
    }
    OK(sf_record_read(volume, "one", 9, &data, &size));
    free(data);
    sf_volume_close(volume);
}

TEST(a_whole_file_under_another_name_is_damaged)
{
    struct sf_volume *volume = open_volume();
    uint8_t *data;
    size_t size;
    char other[2 * PATH_MAX];
    OK(sf_record_write(volume, "one", "some text", 9));
    snprintf(other, sizeof other, "%s/two.sf", location);
    REQUIRE(rename(file_path("one", 0), other) == 0);
    FAILS(sf_record_read(volume, "two", 9, &data, &size), SF_DAMAGED, "another file's");
    sf_volume_close(volume);
}

TEST(a_huge_file_or_a_fifo_is_refused_without_reading_it)
{
    struct sf_volume *volume = open_volume();
    uint8_t *data;
    size_t size;
    OK(sf_record_write(volume, "one", NULL, 0));
    const char *path = file_path("one", 0);
    REQUIRE(truncate(path, (off_t)(1024 * SF_GIB)) == 0);
    FAILS(sf_record_read(volume, "one", SF_MIB, &data, &size), SF_DAMAGED, "larger than the limit");
    REQUIRE(unlink(path) == 0 && mkfifo(path, 0600) == 0);
    FAILS(sf_record_read(volume, "one", SF_MIB, &data, &size), SF_DAMAGED, "not a file");
    sf_volume_close(volume);
}

TEST(a_forked_child_holds_no_segment_open)
{
    struct sf_volume *volume = open_volume();
    struct sf_segment *segment;
    int fd = dup(STDERR_FILENO);
    REQUIRE(close(fd) == 0);
    OK(volume->ops->create(volume, "one", SF_IO_ALIGN, &segment));
    REQUIRE(fcntl(fd, F_GETFD) != -1);
    if (fork() == 0)
        _exit(fcntl(fd, F_GETFD) != -1);
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    OK(volume->ops->seal(segment));
    sf_segment_close(segment);
    sf_volume_close(volume);
}

MAIN(ENTRY(a_directory_keeps_the_contract), ENTRY(without_io_uring_it_falls_back_and_says_so_once),
     ENTRY(when_direct_io_is_refused_after_the_open_it_falls_back_and_says_so_once),
     ENTRY(a_ring_that_stops_taking_requests_loses_none),
     ENTRY(a_network_file_systems_habits_change_nothing), ENTRY(every_byte_of_a_record_is_checked),
     ENTRY(a_whole_file_under_another_name_is_damaged),
     ENTRY(a_huge_file_or_a_fifo_is_refused_without_reading_it),
     ENTRY(a_forked_child_holds_no_segment_open))
