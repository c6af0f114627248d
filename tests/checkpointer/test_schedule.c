/* The schedule's arithmetic, on a clock that the tests set. */
#include "checkpointer/schedule.h"
#include "support/fixture.h"

#include <math.h>

static bool due(const struct sf_schedule *schedule, int64_t step, double now, bool busy)
{
    return sf_schedule_due(schedule, step, busy || sf_schedule_is_early(schedule, now));
}

static bool interval_is(const struct sf_schedule *schedule, double seconds, const char *reason)
{
    struct sf_interval interval = sf_schedule_interval(schedule);
    return fabs(interval.seconds - seconds) < 1e-6 && strcmp(interval.reason, reason) == 0 &&
           !due(schedule, 2, schedule->taken_at + seconds - 0.01, false) &&
           due(schedule, 2, schedule->taken_at + seconds + 0.01, false);
}

TEST(every_nth_step_counts_a_multiple_that_was_stepped_over)
{
    struct sf_schedule schedule = {.every = 10, .last_step = 8};
    REQUIRE(!due(&schedule, 9, 0, false) && due(&schedule, 10, 0, true));
    REQUIRE(due(&schedule, 12, 0, false));
    schedule.last_step = 10;
    REQUIRE(!due(&schedule, 19, 0, false));
}

TEST(a_duration_counts_from_the_start_and_never_waits_for_the_store)
{
    struct sf_schedule schedule = {
        .every = SF_AUTO, .every_seconds = 3600, .taken_at = 50, .store.seconds = 9000};
    REQUIRE(interval_is(&schedule, 3600, "every") && !due(&schedule, 2, 9999, true));
}

TEST(auto_leaves_a_metered_store_half_a_minute_and_a_fixed_schedule_does_not)
{
    struct sf_schedule schedule = {.every = SF_AUTO, .metered = true, .any_taken = true};
    REQUIRE(interval_is(&schedule, 30, "requests"));
    schedule.every_seconds = 2;
    REQUIRE(interval_is(&schedule, 2, "every"));
}

TEST(auto_starts_at_once_and_then_keeps_to_the_tightest_budget)
{
    struct sf_schedule schedule = {.every = SF_AUTO, .daily_bytes = 86400000};
    REQUIRE(due(&schedule, 1, 0, false));
    sf_schedule_note(&schedule, 7, true);
    schedule.cost_seconds = 0.25;
    REQUIRE(interval_is(&schedule, 25, "overhead") && !due(&schedule, 2, 99, true));
    schedule.store.bytes = 100000;
    REQUIRE(interval_is(&schedule, 100, "daily_bytes"));
    schedule.store.seconds = 60;
    REQUIRE(interval_is(&schedule, 120, "store"));
    schedule.store.other_writers = 2;
    REQUIRE(interval_is(&schedule, 360, "server"));
    schedule.store = (struct sf_store_load){0};
    REQUIRE(interval_is(&schedule, 25, "overhead"));
}

TEST(only_a_budget_that_the_user_set_passes_ten_minutes)
{
    struct sf_schedule schedule = {
        .every = SF_AUTO, .any_taken = true, .daily_bytes = 1000, .cost_seconds = 10};
    schedule.store.bytes = 500;
    REQUIRE(interval_is(&schedule, 600, "limit"));
    schedule.overhead = 0.005;
    REQUIRE(interval_is(&schedule, 2000, "overhead"));
    schedule.daily_bytes_given = true;
    REQUIRE(interval_is(&schedule, 43200, "daily_bytes"));
}

TEST(a_crowded_server_delays_a_snapshot_but_not_for_ever)
{
    struct sf_schedule schedule = {.every = SF_AUTO, .any_taken = true, .cost_seconds = 1};
    schedule.store.crowded_until = 150;
    REQUIRE(!due(&schedule, 2, 149, false) && due(&schedule, 2, 151, false));
    schedule.store.crowded_until = 1e9;
    REQUIRE(!due(&schedule, 2, 199, false) && due(&schedule, 2, 201, false));
    schedule.cost_seconds = 5;
    REQUIRE(due(&schedule, 2, 601, false));
}

TEST(jobs_that_are_alike_drift_apart_within_their_budgets)
{
    for (int at_limit = 0; at_limit < 2; at_limit++) {
        double least = INFINITY, most = 0;
        for (int job = 0; job < 200; job++) {
            struct sf_schedule schedule = {.every = SF_AUTO, .spreads = true};
            sf_schedule_note(&schedule, 0, true);
            schedule.cost_seconds = at_limit ? 100 : 1;
            least = fmin(least, sf_schedule_interval(&schedule).seconds);
            most = fmax(most, sf_schedule_interval(&schedule).seconds);
        }
        REQUIRE(least >= 100 && most <= 600 && most > 1.1 * least);
    }
}

static void train(struct sf_slowdown *slowdown, uint64_t *seed, double noise, double excess)
{
    for (int step = 0; step < 40; step++) {
        bool busy = step >= 20 && step < 30;
        double seconds = 1 + noise * ((double)(next_random(seed) % 2001) / 1000 - 1);
        sf_slowdown_note_step(slowdown, seconds + (busy ? excess / 10 : 0), busy);
    }
}

TEST(steps_that_a_save_slows_count_but_noise_and_one_evaluation_do_not)
{
    uint64_t seed = 1;
    struct sf_schedule schedule = {.every = SF_AUTO, .any_taken = true, .store.seconds = 10};
    for (int snapshot = 0; snapshot < 6; snapshot++) {
        train(&schedule.slowdown, &seed, 0.3, snapshot == 3 ? 60 : 0);
        REQUIRE(sf_slowdown_seconds(&schedule.slowdown) == 0);
    }
    for (int snapshot = 0; snapshot < 3; snapshot++)
        train(&schedule.slowdown, &seed, 0.01, 2);
    REQUIRE(fabs(sf_schedule_interval(&schedule).seconds - 200) < 20);
    schedule.store.seconds = 0.5;
    REQUIRE(interval_is(&schedule, 50, "overhead"));
}

TEST(images_and_their_copies_share_one_budget_whatever_a_copy_costs)
{
    for (int power = 0; power < 6; power++) {
        uint64_t seed = 1;
        double copy = 0.03 * (1 << power), image = 0.25, between_images = 0;
        struct sf_schedule schedule = {.cost_seconds = image, .earlier_cost_seconds = image};
        for (int round = 0; round < 3; round++)
            train(&schedule.copy_slowdown, &seed, 0, copy);
        while (sf_schedule_is_early_for_memory(&schedule, between_images))
            between_images += 0.5;
        double between_copies = fmax(between_images, sf_schedule_rest_between_copies(&schedule, 1));
        double share = image / between_images + copy / between_copies;
        REQUIRE(share > 0.0095 && share < 0.0101);
    }
}

/* Of 200 snapshots that each last 300 steps and cost nothing. */
static int false_alarms(double noise, double drift)
{
    struct sf_slowdown slowdown = {0};
    uint64_t seed = 2;
    int count = 0;
    for (int snapshot = 0; snapshot < 200; snapshot++) {
        for (int step = 0; step < 600; step++) {
            double seconds = 1 + noise * ((double)(next_random(&seed) % 2001) / 1000 - 1);
            sf_slowdown_note_step(&slowdown, seconds + (step >= 250 && step < 550 ? drift : 0),
                                  step >= 200 && step < 500);
        }
        count += sf_slowdown_seconds(&slowdown) > 0;
    }
    return count;
}

TEST(a_long_save_is_not_blamed_for_noise_or_for_a_slowness_that_outlasts_it)
{
    REQUIRE(false_alarms(0.1, 0) <= 2);
    REQUIRE(false_alarms(0.01, 0.1) <= 2);
}

MAIN(ENTRY(every_nth_step_counts_a_multiple_that_was_stepped_over),
     ENTRY(a_duration_counts_from_the_start_and_never_waits_for_the_store),
     ENTRY(auto_leaves_a_metered_store_half_a_minute_and_a_fixed_schedule_does_not),
     ENTRY(auto_starts_at_once_and_then_keeps_to_the_tightest_budget),
     ENTRY(only_a_budget_that_the_user_set_passes_ten_minutes),
     ENTRY(a_crowded_server_delays_a_snapshot_but_not_for_ever),
     ENTRY(jobs_that_are_alike_drift_apart_within_their_budgets),
     ENTRY(steps_that_a_save_slows_count_but_noise_and_one_evaluation_do_not),
     ENTRY(images_and_their_copies_share_one_budget_whatever_a_copy_costs),
     ENTRY(a_long_save_is_not_blamed_for_noise_or_for_a_slowness_that_outlasts_it))
