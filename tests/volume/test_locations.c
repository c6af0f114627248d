/* Locations as people type them, and file systems that lack what most have. */
#include "base/system.h"
#include "support/contract.h"
#include "support/faults.h"
#include "support/fixture.h"
#include "volume/mirror/mirror.h"
#include "volume/record.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

static sf_status try_to_open(const char *where, enum sf_volume_mode mode)
{
    struct sf_volume *volume = NULL;
    sf_status status = sf_volume_open(where, mode, &volume);
    sf_volume_close(volume);
    return status;
}

static char inside[PATH_MAX];

static void enter_location(void)
{
    REQUIRE(mkdir(location, 0777) == 0 && chdir(location) == 0 && getcwd(inside, sizeof inside));
}

TEST(what_is_no_path_is_refused_with_its_cause_and_makes_no_folder)
{
    const char *const cases[][2] = {
        {"s3:/bucket/run", "s3://bucket/run?"},
        {" s3://bucket/run", "stray space"},
        {"s3:bucket/run", "starts with s3://"},
        {"s3:\\\\bucket\\run", "starts with s3://"},
        {"s3a://bucket/run", "s3://bucket/run?"},
        {"gs:/bucket", "as s3://bucket. Put its address in AWS_ENDPOINT_URL"},
        {"hdfs://host/run", "no such kind"},
        {"node1:/data/run", "no such kind"},
        {"dbfs:/x/run", "/dbfs/x/run?"},
        {"file:///data/run", "mean /data/run?"},
        {"file://localhost/data/run", "mean /data/run?"},
        {"sf:/host/run", "sf://host/run?"},
        {"C:\\runs\\one", "Windows"},
        {"\uFEFF/mnt/run", "byte order mark"},
        {"\u201Crun\u201D", "quotes"},
        {"$SCRATCH/run", "expanded $SCRATCH."},
        {"${SCRATCH}/run", "expanded ${SCRATCH}."},
        {"runs/job-$JOB_ID", "expanded $JOB_ID."},
        {"$(pwd)/run", "expanded $(pwd)."},
        {"%SCRATCH%/run", "expanded %SCRATCH%."},
        {"./~/run", "expanded ~."},
        {"run\r", "run\\r: it holds a carriage return"},
        {"runs\n/one", "line feed"},
        {" /data/run", "stray space"},
        {"\"/data/run\"", "quotes"},
    };
    enter_location();
    for (size_t i = 0; i < SF_COUNT(cases); i++) {
        char absolute[2 * PATH_MAX], mirror[2 * PATH_MAX];
        snprintf(absolute, sizeof absolute, "%s/%s", inside, cases[i][0]);
        snprintf(mirror, sizeof mirror, "mirror:sound,./%s", cases[i][0]);
        const char *const forms[] = {cases[i][0], absolute, mirror};
        for (size_t j = 0; j < 2 * SF_COUNT(forms); j++) {
            REQUIRE(try_to_open(forms[j / 2],
                                j % 2 ? SF_VOLUME_CREATE : SF_VOLUME_CREATE_AND_SERVE) != SF_OK);
            if (!strstr(sf_error_message(), cases[i][1]))
                fail_msg("%s", sf_error_message());
        }
    }
    FAILS(try_to_open("~nobody-here/run", SF_VOLUME_CREATE), SF_INVALID, "expanded ~nobody-here");
    REQUIRE(chdir("../..") == 0 && rmdir(location) == 0);
}

TEST(names_that_only_look_odd_are_folders)
{
    const char *const names[] = {
        "2031-01-01T12:30:00/run", "lr=0.1,50%",   "caf%C3%A9", "c$/run", "run~1/~old",
        "ann's runs/one",          "CORP$ann/run", "step:1"};
    enter_location();
    REQUIRE(mkdir("CORP$ann", 0777) == 0);
    for (size_t i = 0; i < SF_COUNT(names); i++)
        OK(try_to_open(names[i], SF_VOLUME_CREATE));
    REQUIRE(chdir("../..") == 0);
}

TEST(a_folder_with_such_a_name_opens_only_if_it_holds_a_run)
{
    enter_location();
    REQUIRE(mkdir("$SCRATCH", 0777) == 0 && mkdir("$SCRATCH/run", 0777) == 0);
    FAILS(try_to_open("$SCRATCH/run", SF_VOLUME_CREATE), SF_INVALID, "expanded");
    write_text("$SCRATCH/run/attempt-1.sf", "");
    OK(try_to_open("$SCRATCH/run", SF_VOLUME_CREATE));
    assert_int_equal(take_warnings("which holds a run"), 1);
    FAILS(try_to_open("$SCRATCH/other", SF_VOLUME_CREATE), SF_INVALID, "expanded");
    REQUIRE(chdir("../..") == 0);
}

TEST(a_mistyped_member_is_not_taken_for_one_that_is_absent)
{
    struct sf_volume *opened;
    enter_location();
    OK(sf_volume_open_with("mirror:one,two",
                           &(struct sf_volume_options){.mode = SF_VOLUME_CREATE, .copies = 2},
                           &opened));
    sf_volume_close(opened);
    FAILS(try_to_open("mirror:one,two\r", SF_VOLUME_CREATE), SF_INVALID, "carriage return");
    REQUIRE(chdir("../..") == 0);
}

TEST(a_mount_with_no_links_and_no_exclusive_renames_keeps_the_contract)
{
    faults.no_exclusive_rename = faults.no_fallocate = faults.no_direct_io = true;
    const int errors[] = {EPERM, ENOSYS, EOPNOTSUPP};
    for (size_t i = 0; i < SF_COUNT(errors); i++) {
        struct sf_volume *volume;
        faults.link_error = errors[i];
        OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
        OK(sf_record_write(volume, "marker", NULL, 0));
        REQUIRE(sf_record_write(volume, "marker", NULL, 0) == SF_EXISTS);
        sf_volume_close(volume);
        clear_location();
    }
    check_volume_contract(location);
    assert_int_equal(take_warnings("neither hard links"), 1);
}

static void require_marker_refused(const char *words)
{
    struct sf_volume *volume;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    FAILS(sf_record_write(volume, "marker", NULL, 0), SF_IO, words);
    REQUIRE(!strstr(sf_error_message(), "permissions") && count_files("marker") == 0);
    sf_volume_close(volume);
}

TEST(an_empty_marker_finds_out_what_a_mount_lacks_for_data)
{
    faults.seek_error = EINVAL;
    require_marker_refused("does not take writes out of order");
    faults.seek_error = 0;
    faults.no_exclusive_rename = true;
    faults.link_error = faults.rename_error = EPERM;
    require_marker_refused("does not rename files");
}

TEST(a_full_drive_still_takes_a_marker)
{
    struct sf_volume *volume;
    struct sf_segment *segment;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    faults.seek_error = EDQUOT;
    OK(sf_record_write(volume, "marker", NULL, 0));
    OK(volume->ops->open(volume, "marker", &segment));
    assert_int_equal(segment->size, 0);
    sf_segment_close(segment);
    sf_volume_close(volume);
}

TEST(a_marker_is_renewed_where_times_cannot_be_set_and_data_stays_whole)
{
    struct sf_volume *volume;
    int64_t time_ms;
    uint8_t *data;
    size_t size;
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    OK(sf_record_write(volume, "marker", NULL, 0));
    OK(sf_record_write(volume, "data", "text", 4));
    REQUIRE(utimensat(AT_FDCWD, file_path("marker", 0), (struct timespec[2]){{0}}, 0) == 0);
    faults.times_error = ENOSYS;
    OK(volume->ops->stamp(volume, "marker", true, &time_ms));
    REQUIRE(time_ms > 0);
    OK(volume->ops->stamp(volume, "data", true, &time_ms));
    assert_int_equal(take_warnings("cannot set the times"), 1);
    OK(sf_record_read(volume, "data", 4, &data, &size));
    free(data);
    sf_volume_close(volume);
}

MAIN(ENTRY(what_is_no_path_is_refused_with_its_cause_and_makes_no_folder),
     ENTRY(names_that_only_look_odd_are_folders),
     ENTRY(a_folder_with_such_a_name_opens_only_if_it_holds_a_run),
     ENTRY(a_mistyped_member_is_not_taken_for_one_that_is_absent),
     ENTRY(a_mount_with_no_links_and_no_exclusive_renames_keeps_the_contract),
     ENTRY(an_empty_marker_finds_out_what_a_mount_lacks_for_data),
     ENTRY(a_full_drive_still_takes_a_marker),
     ENTRY(a_marker_is_renewed_where_times_cannot_be_set_and_data_stays_whole))
