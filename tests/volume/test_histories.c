/*
 * Seeded histories of saves, prunes, repairs, crashes and lost members, on simulated storage.
 * STILLFRAME_SEED=N replays one, and tells its story.
 */
#include "store/retention.h"
#include "store/run_audit.h"
#include "support/fixture.h"
#include "support/simulator.h"
#include "volume/mirror/mirror.h"
#include "volume/raw/raw.h"
#include "volume/record.h"

#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

enum { MOST_MEMBERS = 5, EVENTS = 14, MOST_STEPS = 3 * EVENTS + 1, NOBODY = -1 };
enum {
    EXTENT_BYTES = 16384,
    IMAGE_BYTES = 160 * EXTENT_BYTES,
    STRIPE_BYTES = 8192,
    NOTE_BYTES = 20000
};

enum harm { AWAY, ROTTEN, GONE };

static struct history {
    bool told;
    char root[PATH_MAX], broken[SF_MESSAGE_BYTES];
    struct model model;

    size_t members;
    bool raw[MOST_MEMBERS];
    uint64_t copies, keep;
    bool enrolled;  /* all the members have been opened together */
    bool redundant; /* everything has had two copies or more */
    int hurt;       /* the one member that may be */
    enum harm harm;
    bool ever_rotten;

    int64_t last_step; /* that any job has tried */
    bool reported[MOST_STEPS];
    bool noted[EVENTS]; /* records that a server would have acknowledged */
} history;

static void SF_PRINTF(1) tell(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (history.told)
        vprintf(format, arguments);
    va_end(arguments);
}

static void expect(bool kept, const char *promise)
{
    if (!kept && !*history.broken)
        snprintf(history.broken, sizeof history.broken, "%s (the latest message: %.3000s)", promise,
                 sf_error_message());
}

static const char *name_of(const char *what, size_t member)
{
    static char names[2][32];
    static size_t turn;
    snprintf(names[++turn % 2], sizeof *names, "%s%zu", what, member);
    return names[turn % 2];
}

/* In any order. */
static void name_location(void)
{
    char *end = location + sprintf(location, history.members > 1 ? SF_MIRROR_SCHEME : "%s", "");
    size_t first = simulator_random(history.members);
    for (size_t i = 0; i < history.members; i++)
        end += sprintf(end, "%s%.500s/drive%zu/jobs/run", i > 0 ? "," : "", history.root,
                       (first + i) % history.members);
}

static void install_drive(size_t member)
{
    const char *name = name_of("drive", member);
    if (!history.raw[member]) {
        simulator_add_directory(name);
        return;
    }
    char path[PATH_MAX];
    struct sf_raw_header header;
    simulator_add_image(name, IMAGE_BYTES);
    snprintf(path, sizeof path, "%.500s/%s", history.root, name);
    OK(sf_raw_format(path, EXTENT_BYTES, false, &header));
    simulator.raw_data_offset = sf_raw_extent_offset(&header, 0);
}

/* ---- What must hold ---- */

static int64_t newest_reported(void)
{
    int64_t step = history.last_step;
    while (step > 0 && !history.reported[step])
        step--;
    return step;
}

static bool is_owed(int64_t step)
{
    return history.reported[step] && history.last_step - step < (int64_t)history.keep;
}

static bool must_be_readable(void)
{
    return !simulator.struck && (history.hurt == NOBODY || history.redundant);
}

static bool must_be_writable(void)
{
    return must_be_readable() && (history.hurt == NOBODY || history.members > history.copies);
}

static sf_status restore(sf_checkpointer *checkpointer)
{
    int64_t step;
    model_set(&history.model, 0);
    SF_TRY(sf_restore(checkpointer, &history.model.state, NULL, &step));
    tell("  restored %" PRId64 "\n", step);
    expect(model_is(&history.model, step), "wrong bytes were restored");
    /* A read that fails is damage, for which an older snapshot stands in, with a warning. */
    expect(step >= newest_reported() ||
               (step > 0 && !must_be_readable() && take_warnings("passing over") > 0),
           "a durable snapshot was lost");
    return SF_OK;
}

static void check_listed(void *listed, const struct sf_snapshot_info *info)
{
    bool ok = strcmp(info->status, "ok") == 0;
    ((bool *)listed)[info->step] |= ok;
    if (!ok)
        sf_error_set("step %" PRId64 ": %s", info->step, info->problem);
    /* Rot may take the only copy of a commit that was being written or removed. */
    expect(ok || history.ever_rotten, "a snapshot is there in part");
}

static void check_snapshot(int64_t step)
{
    sf_reader *reader;
    struct sf_target targets[MODEL_TENSORS];
    sf_status status = sf_reader_open(location, &(struct sf_selector){.step = step}, &reader);
    if (status == SF_OK) {
        const struct sf_contents *contents = sf_reader_contents(reader);
        for (size_t i = 0; i < MODEL_TENSORS; i++)
            targets[i] = (struct sf_target){
                contents->tensors[i].buffer, contents->tensors[i].offset_bytes,
                contents->tensors[i].span_bytes, history.model.tensors[i].data, SF_HOST};
        status = sf_reader_read(reader, targets, MODEL_TENSORS);
        sf_reader_close(reader);
    }
    expect(status == SF_OK && model_is(&history.model, step), "a listed snapshot does not load");
}

static void check_notes(void)
{
    struct sf_volume *volume = NULL;
    for (size_t i = 0; i < EVENTS; i++) {
        if (!history.noted[i])
            continue;
        uint8_t *data = NULL;
        size_t size;
        expect((volume || sf_volume_open(location, SF_VOLUME_EXISTING, &volume) == SF_OK) &&
                   sf_record_read(volume, name_of("note", i), NOTE_BYTES, &data, &size) == SF_OK,
               "a segment that was resumed and sealed was lost");
        free(data);
    }
    sf_volume_close(volume);
}

static void check_store(void)
{
    bool listed[MOST_STEPS] = {0};
    sf_status status = sf_list(location, check_listed, listed);
    if (status != SF_OK && !must_be_readable())
        return;
    expect(status == SF_OK || (status == SF_NOT_FOUND && newest_reported() == 0),
           "the store cannot be listed");
    int64_t newest = 0;
    for (int64_t step = 1; step <= history.last_step; step++) {
        newest = listed[step] ? step : newest;
        expect(listed[step] || !is_owed(step), "a snapshot that should be kept is gone");
        if (listed[step] && (is_owed(step) || !history.ever_rotten))
            check_snapshot(step);
    }
    expect(newest >= newest_reported(), "a snapshot went before a newer one was durable");
    check_notes();
}

/* ---- What programs do ---- */

static sf_status open_store(struct sf_volume_options options, struct sf_volume **volume)
{
    options.copies = history.members > 1 ? history.copies : 0;
    options.stripe_bytes = STRIPE_BYTES;
    SF_TRY(sf_volume_open_with(location, &options, volume));
    struct sf_census census = sf_volume_census(*volume);
    history.enrolled |=
        census.members == history.members && census.absent == 0 && !simulator.struck;
    history.redundant |= history.enrolled && census.settled && census.copies > 1;
    return SF_OK;
}

static sf_status run_job(void)
{
    struct sf_volume *volume;
    SF_TRY(open_store((struct sf_volume_options){.mode = SF_VOLUME_CREATE}, &volume));
    sf_volume_close(volume);
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.keep = history.keep;
    options.compress = simulator_random(4) == 0 ? SF_COMPRESS_ON : SF_COMPRESS_OFF;
    sf_checkpointer *checkpointer;
    SF_TRY(sf_open(location, &options, &checkpointer));
    struct sf_error error = {0};
    sf_error_keep(&error, restore(checkpointer));
    /* Going back past a snapshot that could not be read leaves that one behind, as it should. */
    bool saves = error.status == SF_OK && !(simulator.struck && simulator.mishap == ONE_CALL_FAILS);
    for (uint64_t count = saves ? 1 + simulator_random(3) : 0; count > 0; count--) {
        int64_t step = ++history.last_step;
        sf_status status = save_step(checkpointer, &history.model, step, NULL);
        tell("  step %" PRId64 ": %s\n", step, status == SF_OK ? "durable" : sf_error_message());
        history.reported[step] = status == SF_OK;
        sf_error_keep(&error, status);
    }
    sf_error_keep(&error, sf_close(checkpointer));
    return sf_error_raise(&error);
}

static sf_status prune(void)
{
    struct sf_catalog catalog;
    struct sf_removals removals = {0};
    sf_status status = sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING);
    if (status == SF_OK && (status = sf_catalog_load_all(&catalog)) == SF_OK &&
        (status = sf_check_newest_has_copies(&catalog)) == SF_OK &&
        (status = sf_retention_plan(&catalog, &(struct sf_policy){.keep = history.keep},
                                    &removals)) == SF_OK)
        status = sf_retention_apply(&catalog, &removals);
    free(removals.entries);
    sf_catalog_close(&catalog);
    return status;
}

static bool is_short_of_space(const struct sf_run_audit *run_audit)
{
    bool all = true;
    for (size_t i = 0; i < run_audit->files.count; i++)
        all &= run_audit->of_file[i].verdict.health != SF_SHORT ||
               strstr(run_audit->of_file[i].verdict.finding, "cannot make room");
    return all;
}

static sf_status repair(void)
{
    /* Rot may take both of a raw drive's records of its label. */
    bool replace = history.hurt != NOBODY &&
                   (history.harm == GONE || (history.harm == ROTTEN && history.raw[history.hurt]));
    struct sf_volume *volume;
    SF_TRY(open_store(
        (struct sf_volume_options){.mode = SF_VOLUME_CREATE, .repairing = true, .replace = replace},
        &volume));
    struct sf_run_audit run_audit;
    sf_status status = sf_run_audit_begin(&run_audit, volume, (struct sf_audit){0});
    if (status == SF_OK)
        status = sf_run_audit_repair(&run_audit);
    for (size_t i = 0; status == SF_OK && i < run_audit.files.count; i++)
        if (run_audit.of_file[i].verdict.health != SF_WHOLE)
            tell("  %s: %s\n", sf_verdict_word(&run_audit.of_file[i].verdict),
                 run_audit.of_file[i].verdict.finding);
    if (status == SF_OK && run_audit.counts[SF_SHORT] > 0)
        status = sf_fail(is_short_of_space(&run_audit) ? SF_NO_SPACE : SF_IO,
                         "a file is still short of a copy");
    struct sf_census census = sf_volume_census(volume);
    if (status == SF_OK && !simulator.struck && (history.hurt == NOBODY || history.harm != AWAY)) {
        expect(census.settled && census.absent == 0, "a repair left the mirror short");
        history.hurt = NOBODY;
    }
    sf_run_audit_end(&run_audit);
    sf_volume_close(volume);
    return status;
}

/* As a server does for a client that comes back. The client checks what it had written. */
static sf_status finish_note(struct sf_volume *volume, const char *name)
{
    struct sf_segment *segment;
    bool sealed;
    SF_TRY(volume->ops->resume(volume, name, &segment, &sealed));
    uint8_t *data = NULL;
    size_t size;
    sf_status status = sf_record_read_from(segment, NOTE_BYTES, &data, &size);
    if (status == SF_OK && !sealed)
        status = volume->ops->seal(segment);
    free(data);
    sf_segment_close(segment);
    return status;
}

static sf_status write_note(size_t number)
{
    static uint8_t text[NOTE_BYTES];
    struct sf_volume *volume;
    fill_random(text, sizeof text, number);
    SF_TRY(open_store((struct sf_volume_options){.mode = SF_VOLUME_CREATE}, &volume));
    sf_status status = sf_record_write(volume, name_of("note", number), text, sizeof text);
    sf_volume_close(volume);
    history.noted[number] = status == SF_OK;
    if (status == SF_OK || simulator.mishap == DRIVE_FAILS)
        return status;
    simulator.mishap = NO_MISHAP;
    SF_TRY(open_store((struct sf_volume_options){.mode = SF_VOLUME_CREATE}, &volume));
    history.noted[number] = finish_note(volume, name_of("note", number)) == SF_OK;
    sf_volume_close(volume);
    return status;
}

/* ---- What happens to them ---- */

static void plan_mishap(long usual_calls)
{
    static const enum mishap mishaps[] = {NO_MISHAP,      NO_MISHAP,      ONE_CALL_FAILS,
                                          ALL_CALLS_FAIL, ALL_CALLS_FAIL, DRIVE_FAILS};
    simulator.mishap = mishaps[simulator_random(SF_COUNT(mishaps))];
    simulator.only_flushes_count = simulator_random(2);
    long calls = usual_calls * (long)(history.members * history.copies) /
                 (simulator.only_flushes_count ? 7 : 1);
    simulator.countdown = 1 + (long)simulator_random((uint64_t)calls);
    simulator.error_number =
        simulator.mishap == ONE_CALL_FAILS && simulator_random(3) == 0 ? ENOSPC : EIO;
    simulator.drive = (char)('0' + (history.hurt == NOBODY ? (int)simulator_random(history.members)
                                                           : history.hurt));
    tell("  mishap %d at %s %ld, drive %c\n", simulator.mishap,
         simulator.only_flushes_count ? "flush" : "call", simulator.countdown, simulator.drive);
}

static void run_program(size_t number)
{
    static const char *const names[] = {"job", "job", "job", "prune", "repair", "note"};
    static const long usual_calls[] = {100, 100, 100, 14, 40, 14};
    size_t program = simulator_random(SF_COUNT(names));
    tell("%s on %s\n", names[program], location);
    plan_mishap(usual_calls[program]);
    sf_status status = program < 3    ? run_job()
                       : program == 3 ? prune()
                       : program == 4 ? repair()
                                      : write_note(number);
    tell("  %s%s\n", simulator.struck ? "struck; " : "",
         status == SF_OK ? "done" : sf_error_message());
    /* Raw drives fill up while nothing is deleted. */
    expect(status == SF_OK || status == SF_NO_SPACE || program == 3 || !must_be_writable(),
           "a program failed with nothing wrong");
    simulator.mishap = NO_MISHAP;
    simulator.struck = false;
}

static void hurt_member(void)
{
    size_t member = simulator_random(history.members);
    history.hurt = (int)member;
    history.harm = history.redundant ? (enum harm)simulator_random(3) : AWAY;
    tell("drive %zu is %s\n", member, (const char *[]){"away", "rotten", "gone"}[history.harm]);
    if (history.harm == ROTTEN) {
        history.ever_rotten = true;
        for (uint64_t bits = 1 + simulator_random(4); bits > 0; bits--)
            simulator_rot(name_of("drive", member));
    } else if (history.harm == GONE) {
        simulator_destroy(name_of("drive", member));
        install_drive(member);
    } else {
        simulator_rename(name_of("drive", member), name_of("away", member));
        simulator_add_directory(name_of("drive", member));
    }
}

static void bring_member_back(void)
{
    size_t member = (size_t)history.hurt;
    char path[PATH_MAX];
    tell("drive %zu is back\n", member);
    snprintf(path, sizeof path, "%.500s/drive%zu", history.root, member);
    expect(rmdir(path) == 0, "an unmounted drive was taken for an empty one");
    simulator_destroy(name_of("drive", member));
    simulator_rename(name_of("away", member), name_of("drive", member));
    history.hurt = NOBODY;
}

static void add_member(void)
{
    tell("drive %zu is added\n", history.members);
    history.raw[history.members] = simulator_random(3) == 0;
    install_drive(history.members++);
    history.enrolled = false;
    if (history.copies == 1 && simulator_random(2))
        history.copies = 2;
}

static void change_drives(void)
{
    if (history.hurt != NOBODY) {
        if (history.harm == AWAY)
            bring_member_back();
    } else if (history.enrolled && history.members < MOST_MEMBERS && simulator_random(6) == 0) {
        add_member();
    } else if (history.enrolled && history.members > 1) {
        hurt_member();
    }
}

/* With nothing to go round it, rot may cost a snapshot, but never gives wrong bytes or none. */
static void end_with_rot(void)
{
    for (size_t i = 0; i < history.members; i++)
        simulator_rot(name_of("drive", i));
    sf_checkpointer *checkpointer = NULL;
    int64_t step = 0;
    model_set(&history.model, 0);
    if (sf_open(location, NULL, &checkpointer) == SF_OK &&
        sf_restore(checkpointer, &history.model.state, NULL, &step) == SF_OK)
        expect(model_is(&history.model, step) && (step > 0 || newest_reported() == 0),
               "rot went unreported");
    (void)sf_close(checkpointer);
}

static void cut_power_perhaps(void)
{
    if (simulator_random(2))
        return;
    tell("power cut\n");
    simulator_cut_power();
}

/* Returns the promise that was broken, or "". */
static const char *live(uint64_t seed, enum flush ignored, bool told)
{
    static const struct {
        size_t members, copies;
    } shapes[] = {{1, 1}, {1, 1}, {1, 1}, {3, 2}, {3, 2}, {3, 2}, {2, 2}, {4, 2}, {4, 3}, {3, 1}};
    char scratch[PATH_MAX];
    snprintf(scratch, sizeof scratch, "%s", location);
    history = (struct history){.told = told, .hurt = NOBODY};
    simulator_start(scratch, seed);
    simulator.ignored = ignored;
    REQUIRE(realpath(scratch, history.root));
    size_t shape = simulator_random(SF_COUNT(shapes)), rawness = simulator_random(3);
    history.members = shapes[shape].members;
    history.copies = shapes[shape].copies;
    /* One drive of the right kind finds a missing flush soonest. */
    if (ignored != FLUSH_NONE) {
        history.members = history.copies = 1;
        rawness = ignored >= FLUSH_RAW_HEADER;
    }
    history.keep = 1 + simulator_random(2);
    bool frozen = simulator_random(3) == 0;
    model_init(&history.model, (frozen ? 25000 : 1) + simulator_random(30000));
    history.model.frozen = frozen;
    for (size_t i = 0; i < history.members; i++) {
        history.raw[i] = rawness == 2 ? simulator_random(2) : rawness;
        install_drive(i);
    }
    for (size_t event = 0; event < EVENTS && !*history.broken; event++) {
        cut_power_perhaps();
        if (simulator_random(3) == 0)
            change_drives();
        name_location();
        /* Not always, since looking at a raw drive flushes it. */
        if (simulator_random(4) == 0)
            check_store();
        run_program(event);
        for (const char *warning; (warning = sf_next_warning()) || (warning = sf_next_notice());)
            tell("    %s\n", warning);
    }
    cut_power_perhaps();
    check_store();
    end_with_rot();
    take_warnings("");
    model_free(&history.model);
    simulator_stop();
    snprintf(location, sizeof location, "%s", scratch);
    return history.broken;
}

TEST(simulated_histories_keep_the_promises)
{
    uint64_t first = 0, end = is_long_run() ? 10000 : 40;
    const char *one = getenv("STILLFRAME_SEED");
    if (one) {
        REQUIRE(sf_parse_number(one, 0, INT64_MAX, &first));
        end = first + 1;
    }
    size_t broken = 0;
    for (uint64_t seed = first; seed < end && broken < 10; seed++) {
        if (!*live(seed, FLUSH_NONE, one))
            continue;
        print_error("ERROR: with STILLFRAME_SEED=%" PRIu64 ", %s\n", seed, history.broken);
        broken++;
    }
    assert_int_equal(broken, 0);
}

static sf_status make_mirror_until(long failing_flush)
{
    struct sf_volume *volume = NULL;
    simulator.mishap = failing_flush > 0 ? ALL_CALLS_FAIL : NO_MISHAP;
    simulator.only_flushes_count = true;
    simulator.countdown = failing_flush;
    simulator.error_number = EIO;
    sf_status status = open_store((struct sf_volume_options){.mode = SF_VOLUME_CREATE}, &volume);
    sf_volume_close(volume);
    simulator.mishap = NO_MISHAP;
    simulator.struck = false;
    return status;
}

TEST(a_mirror_can_be_made_after_two_jobs_died_making_it_and_the_power_failed)
{
    enum { FIRST_FLUSHES = 24, SECOND_FLUSHES = 4, CUTS = 4 };
    char scratch[PATH_MAX];
    snprintf(scratch, sizeof scratch, "%s", location);
    for (long round = 0; round < (long)FIRST_FLUSHES * SECOND_FLUSHES * CUTS; round++) {
        history = (struct history){.members = 2, .copies = 2};
        simulator_start(scratch, (uint64_t)round);
        REQUIRE(realpath(scratch, history.root));
        for (size_t i = 0; i < history.members; i++)
            install_drive(i);
        name_location();
        (void)make_mirror_until(1 + round % FIRST_FLUSHES);
        (void)make_mirror_until(1 + round / FIRST_FLUSHES % SECOND_FLUSHES);
        simulator_cut_power();
        OK(make_mirror_until(0));
        take_warnings("");
        simulator_stop();
    }
    snprintf(location, sizeof location, "%s", scratch);
}

static void fail_flush(long number)
{
    simulator.mishap = number > 0 ? ONE_CALL_FAILS : NO_MISHAP;
    simulator.only_flushes_count = true;
    simulator.countdown = number;
    simulator.error_number = EIO;
    simulator.struck = false;
}

TEST(a_file_that_is_removed_for_one_that_was_never_synced_does_not_go_with_it)
{
    char scratch[PATH_MAX];
    snprintf(scratch, sizeof scratch, "%s", location);
    for (uint64_t seed = 0; seed < 64; seed++) {
        struct sf_volume *volume;
        history = (struct history){.members = 1, .copies = 1};
        simulator_start(scratch, seed);
        REQUIRE(realpath(scratch, history.root));
        install_drive(0);
        name_location();
        OK(sf_volume_open(location, SF_VOLUME_CREATE, &volume));
        OK(sf_record_write(volume, "old", "1", 1));
        fail_flush(2);
        FAILS(sf_record_write(volume, "new", "2", 1), SF_IO, "cannot sync the directory");
        fail_flush(0);
        if (seed % 2) {
            sf_volume_close(volume);
            OK(sf_volume_open(location, SF_VOLUME_EXISTING, &volume));
        }
        OK(sf_volume_look_for(volume, "new"));
        fail_flush(1 + (long)(seed / 2 % 2));
        (void)(seed / 4 % 2 ? sf_volume_remove_many(volume, &(struct sf_name_text){"old"}, 1)
                            : volume->ops->remove(volume, "old", true));
        fail_flush(0);
        sf_volume_close(volume);
        simulator_cut_power();
        OK(sf_volume_open(location, SF_VOLUME_EXISTING, &volume));
        REQUIRE(sf_volume_look_for(volume, "old") == SF_OK ||
                sf_volume_look_for(volume, "new") == SF_OK);
        sf_volume_close(volume);
        simulator_stop();
    }
    snprintf(location, sizeof location, "%s", scratch);
}

TEST(a_history_replays_from_its_seed)
{
    uint64_t traces[2][8];
    for (size_t round = 0; round < 2; round++)
        for (size_t seed = 0; seed < SF_COUNT(*traces); seed++) {
            live(seed, FLUSH_NONE, false);
            traces[round][seed] = simulator.trace;
        }
    assert_memory_equal(traces[0], traces[1], sizeof *traces);
    assert_int_not_equal(traces[0][0], traces[0][1]);
}

TEST(without_any_one_kind_of_flush_a_history_breaks_a_promise)
{
    for (enum flush ignored = FLUSH_FILE; ignored < FLUSHES; ignored++) {
        uint64_t seed = 0;
        while (!*live(seed, ignored, false))
            if (++seed == 2000)
                fail_msg("no history needs flush %d", ignored);
        print_message("flush %d, seed %" PRIu64 ": %.60s\n", ignored, seed, history.broken);
    }
}

MAIN(ENTRY(simulated_histories_keep_the_promises),
     ENTRY(a_mirror_can_be_made_after_two_jobs_died_making_it_and_the_power_failed),
     ENTRY(a_file_that_is_removed_for_one_that_was_never_synced_does_not_go_with_it),
     ENTRY(a_history_replays_from_its_seed),
     ENTRY(without_any_one_kind_of_flush_a_history_breaks_a_promise))
