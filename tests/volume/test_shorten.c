/* Shortening, when drives fail, programs die and servers go. The contract has the plain cases. */
#include "server/state.h"
#include "support/contract.h"
#include "support/members.h"
#include "support/simulator.h"
#include "volume/raw/raw.h"

#include <errno.h>
#include <unistd.h>

enum { STRIPE_BYTES = 8192, CREATED_BYTES = 16 * STRIPE_BYTES };
enum { EXTENT_BYTES = 16384, IMAGE_BYTES = 80 * EXTENT_BYTES };

/* With the index: one column, fewer than there were, and all of them. */
static const uint64_t data_sizes[] = {SF_IO_ALIGN, (uint64_t)2 * STRIPE_BYTES,
                                      (uint64_t)5 * STRIPE_BYTES};

static struct sf_volume *open_store(uint64_t copies)
{
    struct sf_volume *volume;
    struct sf_volume_options options = {
        .mode = SF_VOLUME_CREATE, .copies = copies, .stripe_bytes = STRIPE_BYTES};
    OK(sf_volume_open_with(location, &options, &volume));
    return volume;
}

static sf_status finish(struct sf_segment *segment, uint64_t data_bytes)
{
    SF_TRY(segment->volume->ops->shorten(segment, shortened_bytes(data_bytes)));
    SF_TRY(write_end(segment, data_bytes));
    return segment->volume->ops->seal(segment);
}

static struct sf_segment *begin(struct sf_volume *volume, uint64_t data_bytes)
{
    struct sf_segment *segment;
    OK(volume->ops->create(volume, "short", CREATED_BYTES, &segment));
    OK(write_front(segment, data_bytes));
    return segment;
}

static sf_status count_part(void *count, const char *name, bool sealed)
{
    *(size_t *)count += !sealed && strcmp(name, "short") == 0;
    return SF_OK;
}

/* ---- On simulated drives ---- */

/* As a server and its client do. Returns whether it is sealed now. */
static bool pick_up(struct sf_volume *volume, uint64_t data_bytes)
{
    struct sf_segment *segment;
    bool sealed;
    if (volume->ops->resume(volume, "short", &segment, &sealed) != SF_OK)
        return false;
    if (!sealed && segment->size >= shortened_bytes(data_bytes) && has_front(segment, data_bytes))
        sealed =
            (segment->size == shortened_bytes(data_bytes)
                 ? write_end(segment, data_bytes) == SF_OK && volume->ops->seal(segment) == SF_OK
                 : finish(segment, data_bytes) == SF_OK);
    sf_segment_close(segment);
    return sealed;
}

/* A letter for each drive: a directory, or raw. */
static void install_drives(const char *root, const char *kinds)
{
    char *end = stpcpy(location, kinds[1] ? SF_MIRROR_SCHEME : "");
    for (size_t i = 0; kinds[i]; i++) {
        char name[32], path[PATH_MAX];
        struct sf_raw_header header;
        snprintf(name, sizeof name, "drive%zu", i);
        snprintf(path, sizeof path, "%.500s/%s", root, name);
        end += sprintf(end, "%s%.600s/run", i > 0 ? "," : "", path);
        if (kinds[i] == 'd') {
            simulator_add_directory(name);
            continue;
        }
        simulator_add_image(name, IMAGE_BYTES);
        OK(sf_raw_format(path, EXTENT_BYTES, false, &header));
    }
}

struct trial {
    const char *kinds;
    uint64_t copies, data_bytes;
    enum mishap mishap;
    bool power_cut;
    size_t resumed; /* how often it was finished after a shorten() that had failed */
};

/* Returns whether there was such a call. */
static bool strike_at(struct trial *trial, long call)
{
    char root[PATH_MAX];
    snprintf(root, sizeof root, "%s", location);
    simulator_start(root, (uint64_t)call + trial->data_bytes);
    install_drives(root, trial->kinds);
    struct sf_volume *volume = open_store(trial->copies);
    struct sf_segment *segment = begin(volume, trial->data_bytes);
    simulator.mishap = trial->mishap;
    simulator.countdown = call;
    simulator.error_number = EIO;
    simulator.drive = (char)('0' + simulator_random(strlen(trial->kinds)));
    bool shortened = volume->ops->shorten(segment, shortened_bytes(trial->data_bytes)) == SF_OK;
    /* A server's client may go on regardless. */
    bool reported = (shortened || segment->size < CREATED_BYTES) &&
                    write_end(segment, trial->data_bytes) == SF_OK &&
                    volume->ops->seal(segment) == SF_OK;
    bool struck = simulator.struck;
    REQUIRE(reported || (struck && (trial->copies < 2 || trial->mishap != DRIVE_FAILS)));
    sf_segment_leave(segment);
    sf_volume_close(volume);
    simulator.mishap = NO_MISHAP;
    if (trial->power_cut)
        simulator_cut_power();

    volume = open_store(trial->copies);
    bool resumed = !reported && pick_up(volume, trial->data_bytes);
    trial->resumed += resumed && !shortened;
    if (reported || resumed || volume->ops->open(volume, "short", &segment) != SF_NOT_FOUND)
        check_shortened(volume, trial->data_bytes);
    size_t parts = 0;
    OK(volume->ops->list(volume, count_part, &parts));
    REQUIRE(parts == 0 || shortened || !resumed || trial->power_cut);
    sf_volume_close(volume);
    take_warnings("");
    simulator_stop();
    snprintf(location, sizeof location, "%s", root);
    return struck;
}

/* Sealing has many more calls than shortening, and test_histories strikes those too. */
static size_t strike_everywhere(struct trial trial)
{
    bool all = is_long_run();
    for (size_t i = 0; i < SF_COUNT(data_sizes); i++) {
        trial.data_bytes = data_sizes[i];
        for (long call = 1; strike_at(&trial, call); call += all || call < 12 ? 1 : 11 + (long)i)
            continue;
    }
    return trial.resumed;
}

TEST(a_kill_at_any_call_leaves_a_part_that_can_be_finished_or_none)
{
    REQUIRE(strike_everywhere((struct trial){"d", .mishap = ALL_CALLS_FAIL}) == 3);
    /* All but a record that is half written. */
    REQUIRE(strike_everywhere((struct trial){"dddd", 1, .mishap = ALL_CALLS_FAIL}) >= 12);
}

TEST(a_power_cut_at_any_call_leaves_the_whole_segment_or_none)
{
    const struct trial trials[] = {{.kinds = "d"}, {.kinds = "r"}, {.kinds = "ddr", .copies = 2}};
    for (size_t i = 0; i < SF_COUNT(trials); i++)
        strike_everywhere((struct trial){trials[i].kinds, trials[i].copies,
                                         .mishap = ALL_CALLS_FAIL, .power_cut = true});
}

TEST(a_drive_that_fails_at_any_call_is_gone_round_or_nothing_is_sealed)
{
    strike_everywhere((struct trial){"ddd", 2, .mishap = DRIVE_FAILS});
    strike_everywhere((struct trial){"ddd", 1, .mishap = ONE_CALL_FAILS});
}

/* ---- On real ones ---- */

static void format(size_t member)
{
    make_blank_file(member_paths[member], IMAGE_BYTES);
    OK(sf_raw_format(member_paths[member], EXTENT_BYTES, false, &(struct sf_raw_header){0}));
}

static uint64_t free_bytes(struct sf_volume *volume)
{
    uint64_t bytes;
    OK(volume->ops->examine(volume, &bytes));
    return bytes;
}

TEST(a_raw_drive_gets_its_extents_back_from_every_run_of_them)
{
    format(0);
    snprintf(location, sizeof location, "%s", member_paths[0]);
    struct sf_volume *volume = open_store(0);
    uint64_t all_bytes = free_bytes(volume);
    struct sf_segment *fillers[5], *segment;
    for (size_t i = 0; i < SF_COUNT(fillers); i++)
        OK(volume->ops->create(volume, (char[]){(char)('a' + i), 0},
                               all_bytes / SF_COUNT(fillers) / EXTENT_BYTES * EXTENT_BYTES,
                               &fillers[i]));
    for (size_t i = 0; i < SF_COUNT(fillers); i += 2)
        sf_segment_close(fillers[i]);
    uint64_t room_bytes = free_bytes(volume), data_bytes = fillers[1]->size * 2;
    OK(volume->ops->create(volume, "short", room_bytes, &segment));
    OK(write_front(segment, data_bytes));
    OK(finish(segment, data_bytes));
    sf_segment_close(segment);
    assert_int_equal(free_bytes(volume), room_bytes - data_bytes - EXTENT_BYTES);

    OK(volume->ops->create(volume, "other", free_bytes(volume), &segment));
    OK(write_front(segment, segment->size));
    sf_segment_close(segment);
    sf_segment_close(fillers[1]);
    sf_segment_close(fillers[3]);
    sf_volume_close(volume);
    volume = open_store(0);
    check_shortened(volume, data_bytes);
    assert_int_equal(free_bytes(volume), all_bytes);
    sf_volume_close(volume);
}

TEST(what_another_has_open_on_a_server_is_not_shortened)
{
    format(0);
    for (size_t i = 0; i < 2; i++) {
        struct sf_volume *volume;
        struct sf_segment *other;
        bool sealed;
        OK(sf_volume_open(member_paths[i], SF_VOLUME_CREATE_AND_SERVE, &volume));
        struct sf_segment *segment = begin(volume, SF_IO_ALIGN);
        OK(volume->ops->resume(volume, "short", &other, &sealed));
        FAILS(volume->ops->shorten(segment, SF_IO_ALIGN), SF_INVALID, "open twice");
        FAILS(volume->ops->shorten(other, SF_IO_ALIGN), SF_INVALID, "open twice");
        sf_segment_leave(other);
        OK(finish(segment, SF_IO_ALIGN));
        sf_segment_close(segment);
        sf_volume_close(volume);
    }
}

TEST(writes_past_the_new_end_do_not_spoil_the_columns)
{
    name_directories("012");
    struct sf_volume *volume = open_store(2);
    struct sf_segment *segment = begin(volume, CREATED_BYTES);
    OK(finish(segment, data_sizes[1]));
    sf_segment_close(segment);
    check_shortened(volume, data_sizes[1]);
    sf_volume_close(volume);
}

/* ---- On servers ---- */

enum moment { BEFORE, AFTER, BEFORE_THE_SEAL, MOMENTS };

static void write_around(struct sf_volume *volume, uint64_t data_bytes, enum moment moment,
                         void (*mishap)(void))
{
    struct sf_segment *segment = begin(volume, data_bytes);
    if (moment == BEFORE)
        mishap();
    OK(volume->ops->shorten(segment, shortened_bytes(data_bytes)));
    if (moment == AFTER)
        mishap();
    OK(write_end(segment, data_bytes));
    if (moment == BEFORE_THE_SEAL)
        mishap();
    OK(volume->ops->seal(segment));
    sf_segment_close(segment);
}

static void survive_at_each_moment(uint64_t copies, void (*mishap)(void))
{
    struct sf_volume *volume = open_store(copies);
    for (enum moment moment = BEFORE; moment < MOMENTS; moment++) {
        write_around(volume, data_sizes[moment], moment, mishap);
        assert_int_equal(check_shortened(volume, data_sizes[moment]).repaired, 0);
    }
    assert_int_equal(take_warnings("gave up"), 0);
    sf_volume_close(volume);
}

static void break_connections(void)
{
    for (size_t i = 0; i < MEMBERS && servers[i]; i++) {
        sf_lock(&servers[i]->monitor);
        for (struct sf_connection *at = servers[i]->connections; at; at = at->next)
            if (at->session)
                sf_connection_break(at);
        sf_unlock(&servers[i]->monitor);
    }
}

static void restart_with_four_drives(void)
{
    stop_member_server(0);
    start_member_server(0, "0123", 0, NULL);
}

TEST(a_server_with_several_drives_restarts_at_any_moment)
{
    name_directories("0123");
    sf_volume_close(open_store(1));
    start_member_server(0, "0123", 0, NULL);
    name_servers("0");
    survive_at_each_moment(0, restart_with_four_drives);
}

static void start_ring(void)
{
    for (size_t i = 0; i < 3; i++)
        start_member_server(i, (char[]){(char)('0' + i), 0}, 0, (char[]){(char)('a' + i), 0});
    name_servers("012");
}

TEST(a_mirror_of_servers_loses_its_connections_at_any_moment)
{
    format(1);
    start_ring();
    survive_at_each_moment(1, break_connections);
}

static void stop_one(void)
{
    stop_member_server(1);
}

static void nothing(void)
{
}

TEST(a_mirror_goes_round_a_server_that_goes_before_it_is_shortened_or_is_absent)
{
    start_ring();
    struct sf_volume *volume = open_store(2);
    write_around(volume, data_sizes[2], BEFORE, stop_one);
    REQUIRE(take_warnings("going on without") == 1);
    sf_volume_close(volume);
    for (size_t round = 0; round < 2; round++) {
        start_member_server(1, "1", 0, "b");
        volume = open_store(2);
        assert_int_equal(check_shortened(volume, data_sizes[2 - round]).repaired, 0);
        OK(volume->ops->remove(volume, "short", false));
        sf_volume_close(volume);
        stop_one();
        volume = open_store(2);
        write_around(volume, data_sizes[1], BEFORE, nothing);
        sf_volume_close(volume);
    }
}

static off_t size_after_restart;

static void resize(const char *path)
{
    REQUIRE(truncate(path, size_after_restart) == 0);
}

static void restart_with_another_size(void)
{
    stop_member_server(0);
    REQUIRE(each_file_of(0, "short", resize) == 1);
    start_member_server(0, "0", 0, NULL);
}

TEST(a_server_may_come_back_with_either_size_and_with_no_other)
{
    uint64_t data_bytes = data_sizes[1];
    start_member_server(0, "0", 0, NULL);
    name_servers("0");
    struct sf_volume *volume = open_store(0);
    for (enum moment moment = BEFORE; moment < MOMENTS; moment++) {
        /* The answer was lost; or else the shortening was, with the power. */
        size_after_restart = moment == BEFORE ? (off_t)shortened_bytes(data_bytes) : CREATED_BYTES;
        write_around(volume, data_bytes, moment, restart_with_another_size);
        check_shortened(volume, data_bytes);
    }
    for (size_t i = 0; i < 2; i++) {
        struct sf_segment *segment = begin(volume, data_bytes);
        size_after_restart = i == 0 ? (off_t)data_bytes : CREATED_BYTES + SF_IO_ALIGN;
        restart_with_another_size();
        REQUIRE(finish(segment, data_bytes) == SF_LOST && volume->ops->seal(segment) == SF_LOST);
        sf_segment_close(segment);
        assert_int_equal(each_file_of(0, "short", NULL), 0);
    }
    sf_volume_close(volume);
}

MAIN(ENTRY(a_kill_at_any_call_leaves_a_part_that_can_be_finished_or_none),
     ENTRY(a_power_cut_at_any_call_leaves_the_whole_segment_or_none),
     ENTRY(a_drive_that_fails_at_any_call_is_gone_round_or_nothing_is_sealed),
     MIRRORED(a_raw_drive_gets_its_extents_back_from_every_run_of_them),
     MIRRORED(what_another_has_open_on_a_server_is_not_shortened),
     MIRRORED(writes_past_the_new_end_do_not_spoil_the_columns),
     MIRRORED(a_server_with_several_drives_restarts_at_any_moment),
     MIRRORED(a_mirror_of_servers_loses_its_connections_at_any_moment),
     MIRRORED(a_mirror_goes_round_a_server_that_goes_before_it_is_shortened_or_is_absent),
     MIRRORED(a_server_may_come_back_with_either_size_and_with_no_other))
