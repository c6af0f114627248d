#include "net/tls.h"
#include "support/contract.h"
#include "support/members.h"
#include "support/served.h"
#include "volume/remote/client.h"

#include <fcntl.h>
#include <unistd.h>

TEST(a_run_counts_once_for_as_long_as_any_of_its_segments_has_moved_lately)
{
    struct sf_writers writers;
    struct sf_writing_run *asker, *ranks[2], *other;
    struct sf_writing own = {0}, first = {0}, second = {0}, third = {0};
    sf_writers_init(&writers);
    OK(sf_writers_join(&writers, "alice/a", &asker));
    OK(sf_writers_join(&writers, "alice/b", &ranks[0]));
    OK(sf_writers_join(&writers, "alice/b", &ranks[1]));
    OK(sf_writers_join(&writers, "bob/a", &other));
    sf_writing_note(&writers, &first, ranks[0], 0);
    sf_writing_note(&writers, &second, ranks[1], 0);
    sf_writing_note(&writers, &third, other, 1);
    sf_writing_note(&writers, &own, asker, 1);
    sf_writing_note(&writers, &first, ranks[0], 3);
    assert_int_equal(sf_writers_besides(&writers, asker, 3), 2);
    assert_int_equal(sf_writers_besides(&writers, asker, SF_WRITING_SECONDS + 0.5), 2);
    assert_int_equal(sf_writers_besides(&writers, asker, SF_WRITING_SECONDS + 2), 1);
    assert_int_equal(sf_writers_besides(&writers, ranks[1], SF_WRITING_SECONDS + 2), 0);
    sf_writing_stop(&writers, &second);
    sf_writing_stop(&writers, &first);
    assert_int_equal(sf_writers_besides(&writers, asker, SF_WRITING_SECONDS + 2), 0);
    struct sf_writing_run *all[] = {asker, ranks[0], ranks[1], other};
    for (size_t i = 0; i < SF_COUNT(all); i++)
        sf_writers_leave(&writers, all[i]);
    assert_null(writers.runs);
}

/* `location` ends in "run", and this adds to that. */
static struct sf_volume *open_run_ending(const char *ending)
{
    char where[2 * PATH_MAX];
    struct sf_volume *volume;
    snprintf(where, sizeof where, "%s%s", location, ending);
    OK(sf_volume_open(where, SF_VOLUME_CREATE, &volume));
    return volume;
}

static struct sf_segment *start_writing(const char *ending, const char *name)
{
    struct sf_volume *volume = open_run_ending(ending);
    struct sf_segment *segment;
    OK(volume->ops->create(volume, name, SF_IO_ALIGN, &segment));
    return segment;
}

static void end_writing(struct sf_segment *segment)
{
    struct sf_volume *volume = segment->volume;
    sf_segment_close(segment);
    sf_volume_close(volume);
}

/* It writes for each try, since a slow machine may outlast both the count and the asker. */
static bool counts(struct sf_volume *asker, uint32_t expected, struct sf_segment **segments,
                   size_t count)
{
    for (size_t i = 0; i < count; i++)
        OK(write_front(segments[i], SF_IO_ALIGN));
    uint32_t found = asker->ops->other_writers(asker);
    REQUIRE(found <= expected);
    return found == expected;
}

TEST(a_server_counts_the_other_runs_of_all_tenants_until_they_seal_or_close)
{
    start_server();
    struct sf_segment *segments[4] = {start_writing("", "own"), start_writing("2", "rank0"),
                                      start_writing("2", "rank1")};
    struct sf_volume *asker = open_run_ending("");
    setenv("STILLFRAME_KEY", BOB, 1);
    segments[3] = start_writing("", "one");
    EVENTUALLY(counts(asker, 2, segments, 4));
    sf_lock(&server->monitor);
    uint32_t later =
        sf_writers_besides(&server->writers, server->connections->session->writer, 1e18);
    sf_unlock(&server->monitor);
    assert_int_equal(later, 0);
    EVENTUALLY(counts(asker, 2, segments, 4));
    OK(segments[3]->volume->ops->seal(segments[3]));
    REQUIRE(has_front(segments[3], SF_IO_ALIGN));
    end_writing(segments[2]);
    EVENTUALLY(counts(asker, 1, segments, 2));
    end_writing(segments[1]);
    REQUIRE(counts(asker, 0, segments, 1));
    end_writing(segments[0]);
    end_writing(segments[3]);
    sf_volume_close(asker);
}

TEST(a_server_that_is_stuck_stopping_or_away_counts_as_idle_and_the_session_is_left_alone)
{
    start_server();
    struct sf_segment *own = start_writing("", "own"), *other = start_writing("2", "one");
    struct sf_volume *asker = own->volume;
    struct sf_remote *remote = (struct sf_remote *)asker;
    EVENTUALLY(counts(asker, 1, &other, 1));
    /* The server's warnings come to the same queue, but it can give none while this is held. */
    sf_lock(&server->monitor);
    take_warnings("");
    uint32_t found = asker->ops->other_writers(asker);
    size_t warnings = take_warnings("");
    sf_unlock(&server->monitor);
    REQUIRE(found == 0 && warnings == 0 && remote->load_probe.ask_at > 0);
    OK(write_front(own, SF_IO_ALIGN));
    assert_int_equal(remote->welcome.generation, 1);

    remote->load_probe.ask_at = 0;
    EVENTUALLY(counts(asker, 1, &other, 1));
    (void)sf_server_drain(server);
    REQUIRE(counts(asker, 0, &other, 1));
    stop_server();
    take_warnings("");
    remote->load_probe.ask_at = 0;
    assert_int_equal(asker->ops->other_writers(asker), 0);
    assert_int_equal(take_warnings(""), 0);
    end_writing(own);
    end_writing(other);
}

TEST(a_mirror_is_as_busy_as_its_busiest_member)
{
    const char *const busy[] = {"0", "1", "1", "2"};
    struct sf_segment *segments[SF_COUNT(busy)];
    for (size_t i = 0; i < 3; i++)
        start_member_server(i, (char[]){(char)('0' + i), 0}, 0, NULL);
    for (size_t i = 0; i < SF_COUNT(busy); i++) {
        name_servers(busy[i]);
        segments[i] = start_writing((char[]){(char)('a' + i), 0}, "one");
    }
    name_servers("012");
    struct sf_volume *asker = open_run_ending("");
    EVENTUALLY(counts(asker, 2, segments, SF_COUNT(busy)));
    stop_member_server(1);
    EVENTUALLY(counts(asker, 1, segments, 1));
    sf_volume_close(asker);
    for (size_t i = 0; i < SF_COUNT(busy); i++)
        end_writing(segments[i]);
    name_directories("34");
    asker = open_run_ending("");
    assert_int_equal(asker->ops->other_writers(asker), 0);
    sf_volume_close(asker);
}

MAIN(ENTRY(a_run_counts_once_for_as_long_as_any_of_its_segments_has_moved_lately),
     SERVED(a_server_counts_the_other_runs_of_all_tenants_until_they_seal_or_close),
     SERVED(a_server_that_is_stuck_stopping_or_away_counts_as_idle_and_the_session_is_left_alone),
     MIRRORED(a_mirror_is_as_busy_as_its_busiest_member))
