#include "supervisor/restart_policy.h"
#include "support/fixture.h"

#define GIVES_UP (-1)

static struct sf_ledger ledger;
static struct sf_seat seats[SF_SEATS];

static void clear_seats(void)
{
    for (size_t i = 0; i < SF_SEATS; i++) {
        seats[i].beats = 0;
        seats[i].step = seats[i].resumed_step = -1;
        seats[i].from_memory = false;
    }
}

static void begin(void)
{
    sf_ledger_init(&ledger, 0);
    clear_seats();
}

static void step(size_t seat, int64_t number, double now)
{
    seats[seat].step = number;
    seats[seat].beats++;
    sf_ledger_note_step(&ledger, seats, now);
}

/* Returns the delay before the next try. */
static int crash(void)
{
    double delay;
    sf_ledger_note_failure(&ledger, seats);
    clear_seats();
    return sf_ledger_plan_restart(&ledger, &delay) ? (int)delay : GIVES_UP;
}

static int crash_after(size_t seat, int64_t number)
{
    step(seat, number, 0);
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
    seats[0].step = seats[0].resumed_step = 500;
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
    seats[0].resumed_step = 77;
    REQUIRE(!sf_ledger_find_resumption(&ledger, seats, 125, &resumed));
    seats[3].resumed_step = 7;
    seats[3].from_memory = true;
    REQUIRE(sf_ledger_find_resumption(&ledger, seats, 130, &resumed));
    REQUIRE(resumed.step == 7 && resumed.from_memory && resumed.lost_steps == 3);
    REQUIRE(resumed.lost_seconds == 10 + 3 * 2);
}

MAIN(ENTRY(the_delay_grows_until_it_gives_up_and_progress_resets_it),
     ENTRY(restoring_is_no_progress),
     ENTRY(a_second_stage_counts_its_own_steps_and_a_new_location_does_not),
     ENTRY(the_loss_is_the_pause_and_the_steps_to_do_again))
