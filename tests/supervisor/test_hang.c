#include "supervisor/hang.h"
#include "support/fixture.h"

#define LOOK 0.25
#define HOUR 3600.0

static struct sf_hang_watch watch;
static const struct sf_observation idle = {.training = true},
                                   busy = {.training = true, .working = true},
                                   frozen = {.training = true, .frozen = true}, outside_idle = {0},
                                   outside_busy = {.working = true};

static enum sf_hang pass(struct sf_observation seen, double seconds)
{
    enum sf_hang hang = SF_NOT_HUNG;
    seen.seconds = LOOK;
    for (long looks = (long)(seconds / LOOK); looks > 0 && !hang; looks--)
        hang = sf_hang_judge(&watch, &seen);
    return hang;
}

static void take_steps(int count, double seconds)
{
    for (int i = 0; i < count; i++) {
        REQUIRE(!pass(watch.was_training ? busy : outside_busy, seconds - LOOK));
        REQUIRE(!pass((struct sf_observation){.stepped = true, .training = true}, LOOK));
    }
}

static void begin(double fixed_limit, double step_seconds)
{
    watch = (struct sf_hang_watch){.fixed_limit = fixed_limit};
    take_steps(50, step_seconds);
}

#define HANGS_AFTER(seen, seconds, kind)                                                           \
    (REQUIRE(!pass(seen, (seconds)-1)), REQUIRE(pass(seen, 2) == (kind)))

TEST(limits_have_a_floor_and_grow_with_the_step)
{
    begin(0, 0.25);
    HANGS_AFTER(idle, HOUR / 2, SF_HUNG_IDLE);
    begin(0, 0.25);
    HANGS_AFTER(busy, HOUR, SF_HUNG_BUSY);
    begin(0, 0.25);
    HANGS_AFTER(frozen, 5, SF_HUNG_FROZEN);
    begin(0, 300);
    HANGS_AFTER(idle, 6000, SF_HUNG_IDLE);
    begin(0, 300);
    HANGS_AFTER(busy, 6000, SF_HUNG_BUSY);
    begin(0, 2);
    HANGS_AFTER(frozen, 40, SF_HUNG_FROZEN);
}

TEST(an_evaluation_is_remembered_across_restarts_and_is_not_typical)
{
    begin(0, 1);
    take_steps(1, 1800);
    sf_hang_restart(&watch, false);
    take_steps(1, 1);
    REQUIRE(watch.typical_gap < 1.2);
    struct sf_hang_watch learned = watch;
    HANGS_AFTER(idle, 3 * 1800, SF_HUNG_IDLE);
    watch = learned;
    HANGS_AFTER(busy, 20 * 1800, SF_HUNG_BUSY);
}

TEST(a_slow_start_does_not_slow_the_verdict_once_steps_are_known)
{
    watch = (struct sf_hang_watch){0};
    take_steps(1, 900);
    struct sf_hang_watch after_first = watch;
    HANGS_AFTER(idle, 2700, SF_HUNG_IDLE);
    watch = after_first;
    take_steps(5, 1);
    HANGS_AFTER(idle, HOUR / 2, SF_HUNG_IDLE);
}

static enum sf_hang alternate(double work_seconds, double idle_seconds, int rounds)
{
    enum sf_hang hang = SF_NOT_HUNG;
    for (int i = 0; i < rounds && !hang; i++)
        if (!(hang = pass(busy, work_seconds)))
            hang = pass(idle, idle_seconds);
    return hang;
}

TEST(a_waking_logger_hides_no_hang_and_work_with_pauses_is_none)
{
    begin(0, 1);
    REQUIRE(alternate(2, 28, 100) == SF_HUNG_IDLE);
    begin(0, 1);
    REQUIRE(!alternate(10, 30, 80));
}

TEST(outside_training_it_is_far_more_patient)
{
    watch = (struct sf_hang_watch){0};
    REQUIRE(!pass(outside_busy, 24 * HOUR));
    HANGS_AFTER(outside_idle, HOUR / 2, SF_HUNG_IDLE);
    begin(0, 1);
    REQUIRE(!pass(outside_busy, 24 * HOUR));
    sf_hang_restart(&watch, false);
    HANGS_AFTER(outside_busy, 2 * HOUR, SF_HUNG_BUSY);
    sf_hang_restart(&watch, false);
    HANGS_AFTER((struct sf_observation){.stopping = true}, HOUR / 2, SF_HUNG_IDLE);
}

TEST(whatever_came_before_a_wait_of_half_an_hour_is_no_hang_and_a_stopped_rank_is)
{
    for (int steps = 0; steps <= 3; steps++) {
        for (int stopping = 0; stopping <= 1; stopping++) {
            watch = (struct sf_hang_watch){0};
            take_steps(steps, 0.25);
            struct sf_observation waiting = {.training = steps > 0, .stopping = stopping};
            REQUIRE(!pass(waiting, HOUR / 2 - 1));
            sf_hang_restart(&watch, false);
            take_steps(steps, 0.25);
            REQUIRE(!pass(waiting, HOUR / 4));
            waiting.frozen = true;
            HANGS_AFTER(waiting, 5, SF_HUNG_FROZEN);
        }
    }
}

TEST(limits_double_after_a_restart_in_vain)
{
    begin(0, 1);
    for (int limit = 3600; limit <= 7200; limit *= 2) {
        sf_hang_restart(&watch, true);
        take_steps(3, 1);
        HANGS_AFTER(idle, limit, SF_HUNG_IDLE);
    }
}

TEST(time_suspended_or_in_a_debugger_does_not_count)
{
    begin(0, 1);
    REQUIRE(!sf_hang_judge(
        &watch, &(struct sf_observation){.seconds = 9 * HOUR, .training = true, .frozen = true}));
    REQUIRE(!pass((struct sf_observation){.training = true, .debugged = true}, 2 * HOUR));
    take_steps(1, 1);
    HANGS_AFTER(idle, HOUR / 2, SF_HUNG_IDLE);
}

TEST(a_fixed_limit_also_ends_a_restart_that_is_idle_for_far_longer_than_a_start_took)
{
    watch = (struct sf_hang_watch){.fixed_limit = 10};
    REQUIRE(!pass(outside_idle, 20));
    take_steps(5, 1);
    sf_hang_restart(&watch, false);
    REQUIRE(!pass(outside_busy, HOUR));
    HANGS_AFTER(outside_idle, 63, SF_HUNG_IDLE);
}

TEST(a_fixed_limit_replaces_those_between_steps)
{
    begin(10, 1);
    sf_hang_restart(&watch, true);
    take_steps(1, 600);
    HANGS_AFTER(busy, 10, SF_HUNG_OVERDUE);
    begin(2 * HOUR, 1);
    HANGS_AFTER(idle, 2 * HOUR, SF_HUNG_OVERDUE);
    begin(10, 1);
    REQUIRE(!pass(busy, 5));
    HANGS_AFTER(frozen, 5, SF_HUNG_FROZEN);
}

MAIN(ENTRY(limits_have_a_floor_and_grow_with_the_step),
     ENTRY(an_evaluation_is_remembered_across_restarts_and_is_not_typical),
     ENTRY(a_slow_start_does_not_slow_the_verdict_once_steps_are_known),
     ENTRY(a_waking_logger_hides_no_hang_and_work_with_pauses_is_none),
     ENTRY(outside_training_it_is_far_more_patient), ENTRY(limits_double_after_a_restart_in_vain),
     ENTRY(whatever_came_before_a_wait_of_half_an_hour_is_no_hang_and_a_stopped_rank_is),
     ENTRY(time_suspended_or_in_a_debugger_does_not_count),
     ENTRY(a_fixed_limit_also_ends_a_restart_that_is_idle_for_far_longer_than_a_start_took),
     ENTRY(a_fixed_limit_replaces_those_between_steps))
