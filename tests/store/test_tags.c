#include "restore/selection.h"
#include "store/retention.h"
#include "store/tagging.h"
#include "store/tags.h"
#include "support/fixture.h"
#include "volume/record.h"

#include <pthread.h>
#include <semaphore.h>
#include <time.h>
#include <unistd.h>

static struct model model;

static struct sf_id id_of(const struct sf_catalog *catalog, int64_t step)
{
    size_t i = catalog->snapshot_count;
    while (i > 0 && catalog->snapshots[i - 1].id.step != step)
        i--;
    REQUIRE(i > 0);
    return catalog->snapshots[i - 1].id;
}

/* A step of -1 releases it. */
static sf_status tag(const char *name, int64_t step)
{
    struct sf_catalog catalog;
    struct sf_id holder;
    OK(sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
    sf_status status = step < 0 ? sf_tag_release(&catalog, name, &holder)
                                : sf_tag_set(&catalog, name, id_of(&catalog, step));
    sf_catalog_close(&catalog);
    return status;
}

static sf_status prune_listed(struct sf_catalog *catalog, uint64_t keep)
{
    struct sf_removals removals;
    SF_TRY(sf_catalog_refresh(catalog));
    SF_TRY(sf_catalog_load_all(catalog));
    sf_status status = sf_retention_plan(catalog, &(struct sf_policy){.keep = keep}, &removals);
    if (status == SF_OK)
        status = sf_retention_apply(catalog, &removals);
    free(removals.entries);
    return status;
}

static void prune(uint64_t keep)
{
    struct sf_catalog catalog;
    OK(sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
    OK(prune_listed(&catalog, keep));
    sf_catalog_close(&catalog);
}

/* Requires the right bytes, and returns the step. */
static int64_t restore_tag(const char *name)
{
    int64_t step;
    sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
    OK(sf_restore(checkpointer, &model.state, &(struct sf_selector){-1, name}, &step));
    OK(sf_close(checkpointer));
    REQUIRE(model_is(&model, step));
    return step;
}

static void save_steps(int64_t last, int64_t best)
{
    sf_checkpointer *checkpointer = open_run(0, SF_START_RESUME);
    for (int64_t step = 1; step <= last; step++)
        OK(save_step(checkpointer, &model, step, step == best ? "best" : NULL));
    OK(sf_close(checkpointer));
}

TEST(a_running_job_keeps_what_is_tagged_until_the_tag_moves_or_is_released)
{
    sf_checkpointer *job = open_run(1, SF_START_RESUME);
    OK(save_step(job, &model, 1, "best"));
    OK(save_step(job, &model, 2, NULL));
    OK(tag("best", 2));
    assert_string_equal(listing(), "1 2:best");
    OK(save_step(job, &model, 3, NULL));
    OK(tag("mine", 3));
    OK(save_step(job, &model, 4, NULL));
    assert_string_equal(listing(), "2:best 3:mine 4");
    OK(save_step(job, &model, 5, "best"));
    assert_string_equal(listing(), "3:mine 5:best");
    OK(tag("mine", -1));
    OK(tag("best", -1));
    FAILS(tag("best", -1), SF_NOT_FOUND, "has no tag");
    assert_string_equal(listing(), "3 5");
    OK(save_step(job, &model, 6, NULL));
    OK(save_step(job, &model, 7, "best"));
    OK(sf_close(job));
    assert_string_equal(listing(), "7:best");
    assert_int_equal(count_files("tag") + count_files(".pin"), 0);
    assert_int_equal(count_files("attempt-"), 1);
}

TEST(tags_follow_a_model_of_them_through_seeded_histories)
{
    enum { NAMES = 3, STEPS = 80 };
    static const char *const names[NAMES] = {"a", "b", "c"};
    int64_t holders[NAMES] = {0}, step = 1;
    uint64_t seed = 7;
    sf_checkpointer *job = open_run(2, SF_START_RESUME);
    OK(save_step(job, &model, step, NULL));
    for (size_t round = 0; round < rounds(STEPS); round++) {
        size_t name = next_random(&seed) % NAMES, action = next_random(&seed) % 6;
        int64_t other = holders[next_random(&seed) % NAMES];
        if (action < 3) {
            OK(save_step(job, &model, ++step, action == 0 ? names[name] : NULL));
            holders[name] = action == 0 ? step : holders[name];
        } else if (action < 5) {
            holders[name] = other > 0 && action == 3 ? other : step - (step > 1);
            OK(tag(names[name], holders[name]));
        } else {
            REQUIRE(tag(names[name], -1) == (holders[name] > 0 ? SF_OK : SF_NOT_FOUND));
            holders[name] = 0;
        }
        struct sf_catalog catalog;
        OK(sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
        OK(sf_catalog_load_all(&catalog));
        for (size_t i = 0; i < NAMES; i++) {
            struct sf_claim claim = sf_tags_claim(&catalog, names[i]);
            assert_int_equal(claim.held ? claim.holder.step : 0, holders[i]);
            REQUIRE(!claim.held || sf_catalog_find(&catalog, claim.holder)->status == SF_OK);
        }
        REQUIRE(catalog.snapshot_count <= 2 + NAMES && catalog.tag_record_count <= NAMES);
        sf_catalog_close(&catalog);
    }
    OK(sf_close(job));
}

/* ---- A tag and a prune, which take turns at the store and may each be killed ---- */

static struct actor {
    struct sf_catalog catalog;
    sem_t turn;
    uint64_t calls_left; /* until it is killed */
    bool ended;
    sf_status status;
} actors[2];

static struct sf_volume_ops real_ops, stepped_ops;
static uint64_t race_seed;

static sf_status take_turns(const struct sf_volume *volume)
{
    struct actor *self = &actors[volume == actors[1].catalog.volume];
    struct actor *other = &actors[self == actors];
    if (!other->ended && next_random(&race_seed) % 6 == 0) {
        sem_post(&other->turn);
        sem_wait(&self->turn);
    }
    self->calls_left -= self->calls_left > 0;
    return self->calls_left > 0 ? SF_OK : sf_fail(SF_UNREACHABLE, "it was killed");
}

static sf_status stepped_open(struct sf_volume *volume, const char *name,
                              struct sf_segment **segment)
{
    SF_TRY(take_turns(volume));
    return real_ops.open(volume, name, segment);
}

static sf_status stepped_seal(struct sf_segment *segment)
{
    SF_TRY(take_turns(segment->volume));
    return real_ops.seal(segment);
}

static sf_status stepped_list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    SF_TRY(take_turns(volume));
    return real_ops.list(volume, visit, context);
}

static sf_status stepped_remove(struct sf_volume *volume, const char *name, bool sealed)
{
    SF_TRY(take_turns(volume));
    return real_ops.remove(volume, name, sealed);
}

enum { OLD_BEST = 2, RACED = 5, LAST = 6 };

static void *act(void *context)
{
    struct actor *self = context;
    sem_wait(&self->turn);
    self->status = self == actors ? sf_tag_set(&self->catalog, "best", id_of(&self->catalog, RACED))
                                  : prune_listed(&self->catalog, 1);
    self->ended = true;
    sem_post(&actors[self == actors].turn);
    return NULL;
}

static void race(void)
{
    pthread_t threads[2];
    for (struct actor *actor = actors; actor < actors + 2; actor++) {
        bool killed = next_random(&race_seed) % 3 == 0;
        *actor = (struct actor){.calls_left = killed ? 1 + next_random(&race_seed) % 12 : 1000};
        sem_init(&actor->turn, 0, 0);
        OK(sf_catalog_open(&actor->catalog, location, SF_VOLUME_EXISTING));
        OK(sf_catalog_load_all(&actor->catalog));
        stepped_ops = real_ops = *actor->catalog.volume->ops;
        actor->catalog.volume->ops = &stepped_ops;
    }
    stepped_ops.open = stepped_open;
    stepped_ops.seal = stepped_seal;
    stepped_ops.list = stepped_list;
    stepped_ops.remove = stepped_remove;
    stepped_ops.remove_many = NULL;
    const struct sf_commit *raced = actors[0].catalog.snapshots[RACED - 1].commit;
    REQUIRE(raced->bytes_by_cause[SF_UNCHANGED] > 0);
    for (size_t i = 0; i < 2; i++)
        REQUIRE(pthread_create(&threads[i], NULL, act, &actors[i]) == 0);
    sem_post(&actors[next_random(&race_seed) % 2].turn);
    for (size_t i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    for (size_t i = 0; i < 2; i++)
        sf_catalog_close(&actors[i].catalog);
}

/* The first round saves the run, and each links its files into the location. */
static void reset_run(const char *spare)
{
    char from[2 * PATH_MAX], to[2 * PATH_MAX];
    struct sf_catalog catalog;
    if (access(spare, F_OK) != 0) {
        save_steps(LAST, OLD_BEST);
        REQUIRE(rename(location, spare) == 0);
    }
    clear_location();
    put_file("notes", "");
    OK(sf_catalog_open(&catalog, spare, SF_VOLUME_EXISTING));
    for (size_t i = 0; i < catalog.entry_count; i++) {
        struct sf_name_text name = sf_name_format(&catalog.entries[i].name);
        snprintf(from, sizeof from, "%s/%s.sf", spare, name.text);
        snprintf(to, sizeof to, "%s/%s.sf", location, name.text);
        REQUIRE(link(from, to) == 0);
    }
    sf_catalog_close(&catalog);
}

TEST(in_a_race_with_a_prune_the_tag_holds_a_whole_snapshot_or_stays_where_it_was)
{
    char spare[PATH_MAX + sizeof ".spare"];
    size_t refused = 0, outlived_commit = 0, count = is_long_run() ? 3000 : 120;
    snprintf(spare, sizeof spare, "%s.spare", location);
    race_seed = 11;
    model.frozen = true;
    for (size_t round = 0; round < count; round++) {
        reset_run(spare);
        race();
        sf_status status = actors[0].status;
        REQUIRE(status == SF_OK || status == SF_NOT_FOUND || status == SF_UNREACHABLE);
        prune(1);
        int64_t step = restore_tag("best");
        REQUIRE(step == (status == SF_OK ? RACED : OLD_BEST) || status == SF_UNREACHABLE);
        REQUIRE(!strchr(listing(), '!') && restored_step(&model) == LAST);
        refused += status == SF_NOT_FOUND;
        outlived_commit += step == RACED && count_files(".commit") == 1;
        if (count_files(".pin") > 0)
            continue;
        OK(tag("best", LAST));
        prune(1);
        assert_string_equal(listing(), "6:best");
        assert_int_equal(count_files(".manifest") + count_files(".tag"), 2);
    }
    model.frozen = false;
    remove_tree(spare);
    REQUIRE(refused > 0 && outlived_commit > 0);
}

static void leave_pin(int64_t step, int64_t age_seconds)
{
    struct sf_catalog catalog;
    OK(sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
    struct sf_name pin = {SF_KIND_PIN, 1, (uint32_t)(time(NULL) - age_seconds),
                          id_of(&catalog, step)};
    OK(sf_record_write(catalog.volume, sf_name_format(&pin).text, NULL, 0));
    sf_catalog_close(&catalog);
}

TEST(the_pin_of_a_killed_command_keeps_its_snapshot_for_an_hour)
{
    save_steps(4, 0);
    leave_pin(1, 3700);
    leave_pin(2, 3000);
    prune(1);
    assert_string_equal(listing(), "1 2 4");
    prune(1);
    assert_string_equal(listing(), "2 4");
}

TEST(a_damaged_record_keeps_its_snapshot_and_never_loads_the_tags_earlier_holder)
{
    save_steps(3, 1);
    OK(tag("best", 2));
    flip_bit(file_path(".tag", 0), 70);
    prune(1);
    struct sf_selection selection;
    FAILS(sf_selection_open(&selection, location, &(struct sf_selector){-1, "best"}), SF_DAMAGED,
          "Set or delete that tag again");
    sf_selection_close(&selection);
    assert_int_equal(restored_step(&model), 3);
    OK(tag("best", 2));
    assert_int_equal(restore_tag("best"), 2);
    assert_int_equal(count_files(".tag"), 1);
}

TEST(a_job_moves_a_tag_even_if_the_snapshots_that_its_record_followed_are_gone)
{
    save_steps(1, 0);
    sf_checkpointer *job = open_run(0, SF_START_APPEND);
    OK(save_step(job, &model, 2, NULL));
    OK(sf_close(job));
    OK(tag("best", 1));
    while (count_files(".2-") + count_files("attempt-") > 0)
        REQUIRE(unlink(file_path(count_files(".2-") > 0 ? ".2-" : "attempt-", 0)) == 0);
    job = open_run(0, SF_START_APPEND);
    OK(save_step(job, &model, 3, "best"));
    OK(sf_close(job));
    assert_string_equal(listing(), "1 3:best");
}

TEST(a_living_job_of_a_release_that_knows_no_records_has_the_tag_refused)
{
    sf_checkpointer *job = open_run(1, SF_START_RESUME);
    OK(save_step(job, &model, 1, NULL));
    struct sf_catalog catalog;
    OK(sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING));
    OK(sf_catalog_load_all(&catalog));
    catalog.snapshots[0].commit->heeds_tag_records = false;
    REQUIRE(unlink(file_path(".commit", 0)) == 0);
    OK(sf_commit_write(catalog.volume, catalog.snapshots[0].commit));
    sf_catalog_close(&catalog);
    FAILS(tag("best", 1), SF_UNSUPPORTED, "older stillframe");
    OK(sf_close(job));
    OK(tag("best", 1));
    assert_string_equal(listing(), "1:best");
}

__attribute__((constructor)) static void make_model(void)
{
    model_init(&model, 2 * SF_MIB);
}

MAIN(ENTRY(a_running_job_keeps_what_is_tagged_until_the_tag_moves_or_is_released),
     ENTRY(tags_follow_a_model_of_them_through_seeded_histories),
     ENTRY(in_a_race_with_a_prune_the_tag_holds_a_whole_snapshot_or_stays_where_it_was),
     ENTRY(the_pin_of_a_killed_command_keeps_its_snapshot_for_an_hour),
     ENTRY(a_damaged_record_keeps_its_snapshot_and_never_loads_the_tags_earlier_holder),
     ENTRY(a_job_moves_a_tag_even_if_the_snapshots_that_its_record_followed_are_gone),
     ENTRY(a_living_job_of_a_release_that_knows_no_records_has_the_tag_refused))
