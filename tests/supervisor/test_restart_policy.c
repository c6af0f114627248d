#include "supervisor/restart_policy.h"
#include "support/fixture.h"

#define GIVES_UP (-1)

static struct sf_restart_policy policy;
static struct sf_rank_entry entries[SF_RANK_ENTRIES];

static void clear_entries(void)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        entries[i].beats = 0;
        entries[i].step = entries[i].resumed_step = -1;
        entries[i].resumed_from = SF_FROM_STORE;
    }
}

static void begin(void)
{
    sf_restart_policy_init(&policy, 0);
    clear_entries();
}

static void step(size_t entry, int64_t number, double now)
{
    entries[entry].step = number;
    entries[entry].beats++;
    sf_restart_policy_note_step(&policy, entries, now);
}

/* Returns the delay before the next try. */
static int crash(void)
{
    double delay;
    sf_restart_policy_note_failure(&policy, entries);
    clear_entries();
    return sf_restart_policy_plan_restart(&policy, &delay) ? (int)delay : GIVES_UP;
}

static int crash_after(size_t entry, int64_t number)
{
    step(entry, number, 0);
    return crash();
}

TEST(the_delay_grows_until_it_gives_up_and_progress_resets_it)
{
    begin();
    REQUIRE(crash_after(0, 10) == 0);
    REQUIRE(crash_after(0, 10) == 1);
    REQUIRE(crash_after(0, 11) == 0);
    REQUIRE(crash_after(0, 5) == 1);
    REQUIRE(crash_after(0, 9) == 4);
    REQUIRE(crash() == GIVES_UP);
}

TEST(restoring_is_no_progress)
{
    begin();
    entries[0].step = entries[0].resumed_step = 500;
    REQUIRE(crash() == 1);
    REQUIRE(crash() == GIVES_UP);
}

TEST(a_second_stage_counts_its_own_steps_and_a_new_location_does_not)
{
    begin();
    REQUIRE(crash_after(0, 1000) == 0);
    REQUIRE(crash_after(1, 10) == 1);
    REQUIRE(crash_after(1, 20) == 0);
    REQUIRE(crash_after(2, 20) == 1);
    REQUIRE(crash_after(3, 20) == 4);
    REQUIRE(crash_after(4, 20) == GIVES_UP);
}

TEST(the_loss_is_the_pause_and_the_steps_to_do_again)
{
    struct sf_resumption resumed;
    begin();
    for (int number = 1; number <= 10; number++)
        step(3, number, 100 + 2 * number);
    crash();
    crash();
    entries[0].resumed_step = 77;
    REQUIRE(!sf_restart_policy_find_resumption(&policy, entries, 125, &resumed));
    entries[3].resumed_step = 7;
    entries[3].resumed_from = SF_FROM_MEMORY;
    REQUIRE(sf_restart_policy_find_resumption(&policy, entries, 130, &resumed));
    REQUIRE(resumed.step == 7 && resumed.source == SF_FROM_MEMORY && resumed.lost_steps == 3);
    REQUIRE(resumed.lost_seconds == 10 + 3 * 2);
}

MAIN(ENTRY(the_delay_grows_until_it_gives_up_and_progress_resets_it),
     ENTRY(restoring_is_no_progress),
     ENTRY(a_second_stage_counts_its_own_steps_and_a_new_location_does_not),
     ENTRY(the_loss_is_the_pause_and_the_steps_to_do_again))
