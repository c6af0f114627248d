/* The default retention, on runs of months that exist only as commits in memory. */
#include "store/policy.h"
#include "support/fixture.h"

#define DAY_MS 86400000
enum { MOST = 16, BEGAN_MS = 1000 };

static struct sf_commit commits[MOST];
static struct sf_listed listed[MOST];
static struct sf_catalog catalog = {.snapshots = listed};

static void commit_and_prune(uint32_t sequence, int64_t time_ms, bool diverged, unsigned shortage)
{
    size_t count = catalog.snapshot_count++;
    commits[count] =
        (struct sf_commit){.id = {.attempt = 1, .sequence = sequence, .step = sequence},
                           .time_ms = time_ms,
                           .began_ms = BEGAN_MS,
                           .diverged = diverged ? "" : NULL};
    for (size_t i = 0; i <= count; i++)
        listed[i] = (struct sf_listed){.id = commits[i].id, .commit = &commits[i]};
    bool stays[MOST];
    const struct sf_commit *newest;
    OK(sf_policy_choose(&catalog, &(struct sf_policy){.keep = SF_AUTO, .shortage = shortage}, stays,
                        &newest));
    catalog.snapshot_count = 0;
    for (size_t i = 0; i <= count; i++)
        if (stays[i])
            commits[catalog.snapshot_count++] = commits[i];
}

static int64_t promised_age_ms(int64_t now_ms)
{
    return (int64_t)sf_min((uint64_t)(now_ms - BEGAN_MS) / 3, DAY_MS);
}

TEST(one_snapshot_is_always_a_third_of_the_runs_age_or_a_day_old)
{
    for (uint64_t seed = 1; seed <= rounds(200); seed++) {
        uint64_t random = seed, pace_ms = (uint64_t)10 << seed % 22;
        int64_t now_ms = BEGAN_MS;
        catalog.snapshot_count = 0;
        for (uint32_t step = 1; step <= 1000; step++) {
            commit_and_prune(step, now_ms, step > 1 && seed % 3 == 0 && step % 50 > 45, 0);
            size_t count = catalog.snapshot_count;
            REQUIRE(count <= 5 && commits[count - 1].id.step == step);
            REQUIRE(step == 1 || commits[count - 2].id.step == step - 1);
            REQUIRE(now_ms - commits[0].time_ms >= promised_age_ms(now_ms));
            /* Now and then the job is down for long. */
            now_ms += (int64_t)(next_random(&random) % pace_ms * (step % 97 == 0 ? 300 : 1));
        }
    }
}

/* Keeping the first snapshot for ever would keep the promise, and be of no use. */
TEST(the_older_snapshots_move_on_with_the_run)
{
    catalog.snapshot_count = 0;
    for (uint32_t step = 1; step <= 30 * 144; step++) {
        int64_t now_ms = BEGAN_MS + 600000 * (int64_t)step;
        commit_and_prune(step, now_ms, false, 0);
        if (step < 50)
            continue;
        REQUIRE(now_ms - commits[0].time_ms <= 5 * promised_age_ms(now_ms) / 2);
        REQUIRE(catalog.snapshot_count >= 4);
    }
}

TEST(the_oldest_is_the_last_to_give_way_and_the_two_newest_never_do)
{
    for (unsigned shortage = 1; shortage <= SF_WORST_SHORTAGE; shortage++) {
        catalog.snapshot_count = 0;
        for (uint32_t step = 1; step <= 300; step++)
            commit_and_prune(step, BEGAN_MS + 1000 * (int64_t)step, false,
                             step < 300 ? 0 : shortage);
        size_t count = catalog.snapshot_count;
        REQUIRE(count <= SF_NEWEST_KEPT + SF_OLDER_KEPT - sf_min(shortage, SF_OLDER_KEPT));
        REQUIRE(commits[count - 2].id.step == 299);
        REQUIRE(shortage >= SF_OLDER_KEPT || commits[0].id.step <= 200);
    }
}

MAIN(ENTRY(one_snapshot_is_always_a_third_of_the_runs_age_or_a_day_old),
     ENTRY(the_older_snapshots_move_on_with_the_run),
     ENTRY(the_oldest_is_the_last_to_give_way_and_the_two_newest_never_do))
