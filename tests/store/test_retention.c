#include "restore/selection.h"
#include "store/attempt.h"
#include "store/pruning.h"
#include "support/fixture.h"

#include <unistd.h>

static struct model model;

static sf_checkpointer *resume(uint64_t keep, int64_t step)
{
    sf_checkpointer *checkpointer = open_run(keep, SF_START_RESUME);
    OK(sf_restore(checkpointer, &model.state, &(struct sf_selector){.step = step}, &step));
    return checkpointer;
}

static void save_and_close(sf_checkpointer *checkpointer, int64_t first, int64_t last)
{
    for (int64_t step = first; step <= last; step++)
        OK(save_step(checkpointer, &model, step, NULL));
    OK(sf_close(checkpointer));
}

static void start_snapshot(struct sf_attempt *attempt, int64_t step, struct sf_id *id)
{
    uint32_t number;
    if (attempt->last.attempt == 0) {
        OK(sf_catalog_refresh(&attempt->catalog));
        OK(sf_attempt_choose(attempt, &number));
        OK(sf_attempt_begin(attempt, number, step));
    }
    *id = attempt->last;
    id->sequence++;
    id->step = step;
    OK(sf_attempt_start(attempt, *id));
}

TEST(keep_counts_steps_across_restarts_and_leaves_no_litter)
{
    save_and_close(resume(3, -1), 1, 4);
    save_and_close(resume(3, -1), 4, 5);
    assert_string_equal(listing(), "3 4 5");
    assert_int_equal(count_files(""), 3 * 3 + 2);
}

TEST(a_tag_shields_a_snapshot_until_it_moves)
{
    sf_checkpointer *checkpointer = resume(1, -1);
    OK(save_step(checkpointer, &model, 1, "best"));
    OK(save_step(checkpointer, &model, 2, "epoch"));
    OK(save_step(checkpointer, &model, 3, NULL));
    assert_string_equal(listing(), "1:best 2:epoch 3");
    OK(save_step(checkpointer, &model, 4, "best"));
    save_and_close(checkpointer, 4, 5);
    assert_string_equal(listing(), "2:epoch 4:best 5");
}

TEST(starting_over_or_going_back_deletes_nothing_that_was_left_behind)
{
    save_and_close(resume(3, -1), 1, 3);
    save_and_close(resume(1, 2), 3, 4);
    assert_string_equal(listing(), "3* 4");
    save_and_close(open_run(1, SF_START_FRESH), 1, 2);
    save_and_close(resume(1, -1), 3, 3);
    assert_string_equal(listing(), "3* 4* 3");
    assert_int_equal(restored_step(&model), 3);
}

TEST(an_abandoned_snapshot_is_no_fallback)
{
    save_and_close(resume(9, -1), 1, 3);
    save_and_close(resume(9, 1), 7, 7);
    flip_bit(file_path(".data", 3), 0);
    assert_int_equal(restored_step(&model), 1);
}

TEST(a_damaged_snapshot_does_not_count_toward_keep)
{
    sf_checkpointer *checkpointer = resume(2, -1);
    OK(save_step(checkpointer, &model, 1, NULL));
    OK(save_step(checkpointer, &model, 2, NULL));
    REQUIRE(unlink(file_path(".data", 1)) == 0);
    save_and_close(checkpointer, 3, 3);
    assert_string_equal(listing(), "1 2! 3");
}

TEST(an_unreadable_commit_keeps_all_that_it_might_need_and_no_more)
{
    save_and_close(resume(3, -1), 1, 3);
    flip_bit(file_path(".commit", 1), 0);
    save_and_close(resume(1, -1), 4, 6);
    assert_string_equal(listing(), "2! 6");
    assert_int_equal(count_files(".data"), 3);
    assert_int_equal(take_warnings("prune --damaged"), 1);
}

TEST(a_superseded_job_stops_and_harms_nothing)
{
    sf_checkpointer *old = resume(1, -1);
    OK(save_step(old, &model, 1, NULL));
    sf_checkpointer *successor = resume(2, -1);
    OK(save_step(old, &model, 2, NULL));
    lose_presence(old);
    OK(save_step(successor, &model, 3, NULL));
    for (int64_t step = 8; step <= 9; step++)
        FAILS(save_step(old, &model, step, NULL), SF_SUPERSEDED, "another job has taken over");
    OK(sf_close(old));
    OK(sf_close(successor));
    assert_string_equal(listing(), "2* 3");
    assert_int_equal(count_files(".data"), 2);
}

/* As an incremental snapshot does: a manifest whose chunks all lie in an older segment. */
TEST(a_segment_lives_while_any_commit_points_into_it)
{
    save_and_close(resume(1, -1), 1, 1);
    struct sf_selection older;
    OK(sf_selection_open(&older, location, NULL));
    struct sf_attempt attempt = {.catalog.volume = older.catalog.volume, .follow_newest = true};
    struct sf_commit commit = {0};
    start_snapshot(&attempt, 1, &commit.id);
    OK(sf_attempt_commit(&attempt, &older.part.manifest, commit, &(struct sf_receipt){0}));
    attempt.keep = 1;
    sf_prune_after_commit(&attempt);
    sf_attempt_free(&attempt);
    sf_selection_close(&older);
    REQUIRE(count_files(".commit") == 1 && restored_step(&model) == 1);
    save_and_close(resume(1, -1), 2, 2);
    assert_int_equal(count_files(".data"), 1);
}

enum { HISTORY = 40, KEEP = 2, KEEP_EVERY = 5 };

struct remembered {
    int64_t step;
    int parent;
    bool present;
};

/* The rule, stated on a tree of snapshots instead of on gaps. */
static void apply_rule(struct remembered *history, int newest, int best, char *text, size_t size)
{
    bool ancestor[HISTORY] = {0};
    int kept = 0;
    for (int i = newest; i >= 0; i = history[i].parent) {
        ancestor[i] = true;
        if (history[i].present && kept++ >= KEEP && i != best && history[i].step % KEEP_EVERY != 0)
            history[i].present = false;
    }
    size_t at = 0;
    for (int i = 0; i <= newest; i++)
        if (history[i].present)
            at += (size_t)snprintf(text + at, size - at, "%s%d%s%s", at ? " " : "",
                                   (int)history[i].step, ancestor[i] ? "" : "*",
                                   i == best ? ":best" : "");
}

TEST(random_histories_keep_exactly_what_the_rule_says)
{
    for (uint64_t round = 0; round < rounds(10); round++) {
        uint64_t seed = round;
        struct remembered history[HISTORY];
        int best = -1;
        sf_checkpointer *checkpointer = NULL;
        clear_location();
        for (int i = 0; i < HISTORY; i++) {
            int parent = i - 1;
            if (i == 0 || next_random(&seed) % 4 == 0) {
                OK(sf_close(checkpointer));
                parent = (int)(next_random(&seed) % (uint64_t)(i + 1)) - 1;
                while (parent >= 0 && !history[parent].present)
                    parent++;
                struct sf_options options = SF_OPTIONS_DEFAULT;
                options.keep = KEEP;
                options.keep_every = KEEP_EVERY;
                options.start = parent < 0 ? SF_START_FRESH : SF_START_RESUME;
                OK(sf_open(location, &options, &checkpointer));
                int64_t step = parent < 0 ? -1 : history[parent].step;
                OK(sf_restore(checkpointer, &model.state, &(struct sf_selector){.step = step},
                              &step));
                REQUIRE(parent < 0 || model_is(&model, step));
            }
            history[i] = (struct remembered){.step = i + 1, .parent = parent, .present = true};
            best = next_random(&seed) % 6 == 0 ? i : best;
            OK(save_step(checkpointer, &model, history[i].step, best == i ? "best" : NULL));
            char expected[1024];
            apply_rule(history, i, best, expected, sizeof expected);
            assert_string_equal(listing(), expected);
            REQUIRE(count_files(".data") - count_files(".commit") <= count_files(".commit") / 16);
        }
        OK(sf_close(checkpointer));
        assert_int_equal(count_files(".data"), count_files(".commit"));
    }
}

__attribute__((constructor)) static void make_model(void)
{
    model_init(&model, 100);
}

TEST(a_snapshot_whose_data_is_gone_before_its_commit_is_not_reported)
{
    struct sf_attempt attempt = {0};
    struct sf_commit commit = {0};
    OK(sf_volume_open(location, SF_VOLUME_CREATE, &attempt.catalog.volume));
    start_snapshot(&attempt, 1, &commit.id);
    struct sf_manifest manifest = {.values = "",
                                   .segments =
                                       &(struct sf_name){.kind = SF_KIND_DATA, .id = commit.id},
                                   .segment_count = 1};
    FAILS(sf_attempt_commit(&attempt, &manifest, commit, &(struct sf_receipt){0}), SF_LOST,
          "gone already");
    assert_int_equal(count_files(".commit"), 0);
    start_snapshot(&attempt, 2, &commit.id);
    assert_int_equal(count_files(".manifest"), 0);
    sf_volume_close(attempt.catalog.volume);
    sf_attempt_free(&attempt);
}

static const struct sf_volume_ops *real_ops;

/* As a prune might that had not seen the new commit; or one that had, and so kept only that. */
static sf_status seal_and_prune(struct sf_segment *segment)
{
    SF_TRY(real_ops->seal(segment));
    REQUIRE(!sf_name_is(segment->name, SF_KIND_COMMIT) || unlink(file_path(".commit", 0)) == 0);
    return SF_OK;
}

TEST(a_commit_whose_base_goes_just_then_is_neither_reported_nor_removed)
{
    sf_checkpointer *checkpointer = open_run(1, SF_START_RESUME);
    OK(save_step(checkpointer, &model, 1, NULL));
    OK(sf_close(checkpointer));
    struct sf_attempt attempt = {0};
    struct sf_commit commit = {0};
    OK(sf_catalog_open(&attempt.catalog, location, SF_VOLUME_EXISTING));
    start_snapshot(&attempt, 2, &commit.id);
    struct sf_volume *volume = attempt.catalog.volume;
    struct sf_volume_ops ops = *(real_ops = volume->ops);
    ops.seal = seal_and_prune;
    volume->ops = &ops;
    struct sf_receipt receipt = {.base = attempt.catalog.snapshots[0].id};
    FAILS(sf_attempt_commit(&attempt, &(struct sf_manifest){.values = ""}, commit, &receipt),
          SF_LOST, "removed just then");
    OK(sf_attempt_discard(&attempt, commit.id));
    assert_string_equal(listing(), "2");
    sf_volume_close(volume);
    sf_attempt_free(&attempt);
}

MAIN(ENTRY(a_commit_whose_base_goes_just_then_is_neither_reported_nor_removed),
     ENTRY(a_snapshot_whose_data_is_gone_before_its_commit_is_not_reported),
     ENTRY(keep_counts_steps_across_restarts_and_leaves_no_litter),
     ENTRY(a_tag_shields_a_snapshot_until_it_moves),
     ENTRY(starting_over_or_going_back_deletes_nothing_that_was_left_behind),
     ENTRY(an_abandoned_snapshot_is_no_fallback),
     ENTRY(a_damaged_snapshot_does_not_count_toward_keep),
     ENTRY(an_unreadable_commit_keeps_all_that_it_might_need_and_no_more),
     ENTRY(a_superseded_job_stops_and_harms_nothing),
     ENTRY(a_segment_lives_while_any_commit_points_into_it),
     ENTRY(random_histories_keep_exactly_what_the_rule_says))
