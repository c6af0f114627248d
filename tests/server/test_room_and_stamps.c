/* What a server adds to its drives' answers. The volumes' contract has the rest. */
#include "support/served.h"
#include "volume/record.h"
#include "volume/remote/client.h"

#define MARKER "attempt-1"

static struct sf_volume *open_as(const char *key)
{
    struct sf_volume *volume;
    setenv("STILLFRAME_KEY", key, 1);
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
    return volume;
}

static struct sf_volume *start(void)
{
    start_server();
    struct sf_volume *volume = open_as(ALICE);
    OK(sf_record_write(volume, MARKER, "", 0));
    return volume;
}

static void require_exact_room(uint64_t copies)
{
    start_server();
    struct sf_volume *volume = open_as(BOB);
    struct sf_segment *first, *rest;
    uint64_t empty_bytes = volume->ops->room_bytes(volume);
    REQUIRE(empty_bytes > 60 * SF_MIB / copies && empty_bytes < 64 * SF_MIB / copies);
    OK(volume->ops->create(volume, "first", 4 * SF_MIB, &first));
    uint64_t bytes = volume->ops->room_bytes(volume);
    REQUIRE(bytes <= empty_bytes - 4 * SF_MIB);
    REQUIRE(volume->ops->create(volume, "rest", bytes + SF_IO_ALIGN, &rest) == SF_NO_SPACE);
    OK(volume->ops->create(volume, "rest", bytes, &rest));
    assert_int_equal(volume->ops->room_bytes(volume), 0);
    sf_segment_close(first);
    sf_segment_close(rest);
    assert_int_equal(volume->ops->room_bytes(volume), empty_bytes);
    stop_server();
    REQUIRE(volume->ops->room_bytes(volume) == UINT64_MAX);
    sf_volume_close(volume);
}

TEST(the_room_is_what_the_quota_has_left)
{
    require_exact_room(1);
}

TEST(the_room_allows_for_the_servers_copies)
{
    static char paths[2][PATH_MAX + 2];
    for (size_t i = 0; i < SF_COUNT(paths); i++) {
        snprintf(paths[i], sizeof paths[i], "%s/%zu", drive, i);
        serving.drives[i] = paths[i];
    }
    serving.drive_count = serving.mirror.copies = 2;
    require_exact_room(2);
}

TEST(a_key_that_only_reads_sees_a_stamp_and_cannot_renew_it)
{
    struct sf_volume *writer = start(), *reader = open_as(ALICE_READING);
    int64_t renewed_ms, seen_ms;
    OK(writer->ops->stamp(writer, MARKER, true, &renewed_ms));
    FAILS(reader->ops->stamp(reader, MARKER, true, &seen_ms), SF_DENIED, "may only read");
    OK(reader->ops->stamp(reader, MARKER, false, &seen_ms));
    assert_int_equal(seen_ms, renewed_ms);
    sf_volume_close(reader);
    sf_volume_close(writer);
}

TEST(a_stamp_waits_for_no_request_and_no_slot)
{
    struct sf_volume *volume = start();
    int64_t time_ms;
    pthread_mutex_lock(&((struct sf_remote *)volume)->turn);
    pthread_mutex_lock(&server->slots.lock);
    sf_status status = volume->ops->stamp(volume, MARKER, true, &time_ms);
    pthread_mutex_unlock(&server->slots.lock);
    pthread_mutex_unlock(&((struct sf_remote *)volume)->turn);
    OK(status);
    sf_volume_close(volume);
}

static void note_usage(void *usage, const struct sf_run_usage *run)
{
    *(struct sf_run_usage *)usage = *run;
}

TEST(a_renewed_run_is_not_writing_and_its_snapshots_grow_no_younger)
{
    static const char *const names[] = {MARKER, "step-0000000001.1-1-00000001.commit"};
    struct sf_volume *volume = start();
    struct sf_run_usage before = {0}, after = {0};
    OK(sf_record_write(volume, names[1], "", 0));
    OK(sf_tenant_each_run(server->tenants.first, server->store, note_usage, &before));
    REQUIRE(before.first_attempt_ms > 0 && before.newest_commit_ms > 0);
    int64_t time_ms;
    for (size_t i = 0; i < SF_COUNT(names); i++)
        EVENTUALLY(volume->ops->stamp(volume, names[i], true, &time_ms) == SF_OK &&
                   time_ms > before.newest_commit_ms + 20);
    OK(sf_tenant_each_run(server->tenants.first, server->store, note_usage, &after));
    assert_int_equal(after.first_attempt_ms, before.first_attempt_ms);
    assert_int_equal(after.newest_commit_ms, before.newest_commit_ms);
    struct sf_volume *other = open_as(BOB);
    assert_int_equal(other->ops->other_writers(other), 0);
    sf_volume_close(other);
    sf_volume_close(volume);
}

TEST(a_stamp_fails_quietly_while_the_server_is_away_and_works_once_it_is_back)
{
    struct sf_volume *volume = start();
    int64_t time_ms;
    OK(volume->ops->stamp(volume, MARKER, true, &time_ms));
    (void)sf_server_drain(server);
    REQUIRE(volume->ops->stamp(volume, MARKER, true, &time_ms) == SF_UNREACHABLE);
    stop_server();
    take_warnings("");
    REQUIRE(volume->ops->stamp(volume, MARKER, true, &time_ms) == SF_UNREACHABLE);
    assert_int_equal(take_warnings(""), 0);
    start_server();
    OK(volume->ops->stamp(volume, MARKER, true, &time_ms));
    sf_volume_close(volume);
}

MAIN(SERVED(the_room_is_what_the_quota_has_left), SERVED(the_room_allows_for_the_servers_copies),
     SERVED(a_key_that_only_reads_sees_a_stamp_and_cannot_renew_it),
     SERVED(a_stamp_waits_for_no_request_and_no_slot),
     SERVED(a_renewed_run_is_not_writing_and_its_snapshots_grow_no_younger),
     SERVED(a_stamp_fails_quietly_while_the_server_is_away_and_works_once_it_is_back))
