/* The interval between snapshots: the longest that any of the budgets asks for. */
#include "checkpointer/schedule.h"

#include "base/system.h"

#define DEFAULT_OVERHEAD 0.01
#define DAY_SECONDS 86400.0
#define MAX_INTERVAL_SECONDS 600.0
/* However small it is, a snapshot takes some twenty requests. */
#define METERED_INTERVAL_SECONDS 30.0
/* The rest of the store's time is for data loaders, restores and other jobs. */
#define STORE_SHARE 0.5
/* Jobs that are alike, and start together, drift apart by up to this much of an interval. */
#define SPREAD 0.2

static double overhead_of(const struct sf_schedule *schedule)
{
    return schedule->overhead > 0 ? schedule->overhead : DEFAULT_OVERHEAD;
}

static void lengthen(struct sf_interval *interval, double seconds, const char *reason)
{
    if (seconds > interval->seconds)
        *interval = (struct sf_interval){.seconds = seconds, .reason = reason};
}

struct sf_interval sf_schedule_interval(const struct sf_schedule *schedule)
{
    const struct sf_store_load *store = &schedule->store;
    if (schedule->every != SF_AUTO || schedule->every_seconds > 0)
        return (struct sf_interval){schedule->every_seconds, "every", schedule->every_seconds};
    double slowdown = sf_earlier(sf_slowdown_seconds(&schedule->slowdown), store->seconds);
    double for_training = (schedule->cost_seconds + slowdown) / overhead_of(schedule);
    double for_drive = schedule->daily_bytes == 0
                           ? 0
                           : DAY_SECONDS * (double)store->bytes / (double)schedule->daily_bytes;
    struct sf_interval interval = {.reason = "overhead", .seconds = for_training};
    lengthen(&interval, for_drive, "daily_bytes");
    lengthen(&interval, schedule->metered ? METERED_INTERVAL_SECONDS : 0, "requests");
    lengthen(&interval, store->seconds / STORE_SHARE, "store");
    lengthen(&interval, store->seconds / STORE_SHARE * (1.0 + store->other_writers), "server");
    interval.seconds *= 1 + SPREAD * schedule->spread;
    double limit = MAX_INTERVAL_SECONDS * (1 - SPREAD * schedule->spread);
    if (interval.seconds > limit)
        interval = (struct sf_interval){.seconds = limit, .reason = "limit"};

    /* A budget that the user has set outranks the limit. */
    lengthen(&interval, schedule->overhead > 0 ? for_training : 0, "overhead");
    lengthen(&interval, schedule->daily_bytes_given ? for_drive : 0, "daily_bytes");
    interval.longest_seconds =
        sf_later(interval.seconds, sf_earlier(2 * interval.seconds, MAX_INTERVAL_SECONDS));
    return interval;
}

bool sf_schedule_is_early(const struct sf_schedule *schedule, double now)
{
    struct sf_interval interval = sf_schedule_interval(schedule);
    bool crowded = now < schedule->store.crowded_until;
    return (schedule->any_taken || schedule->every_seconds > 0) &&
           now - schedule->taken_at < (crowded ? interval.longest_seconds : interval.seconds);
}

/*
 * The cheaper of the last two counts, since one costly snapshot, such as the first, says little of
 * the next. Copies to the next machine take up to half of the budget.
 */
bool sf_schedule_is_early_for_memory(const struct sf_schedule *schedule, double now)
{
    double cost = sf_earlier(schedule->cost_seconds, schedule->earlier_cost_seconds);
    cost += sf_earlier(cost, sf_slowdown_seconds(&schedule->copy_slowdown));
    return now - schedule->kept_at < cost / overhead_of(schedule);
}

/* A rest of two steps holds one whole quiet step, with which the others are compared. */
double sf_schedule_rest_between_copies(const struct sf_schedule *schedule, double step_seconds)
{
    const struct sf_slowdown *slowdown = &schedule->copy_slowdown;
    double for_comparing = 2 * (slowdown->quiet_steps > 0 ? slowdown->mean : step_seconds);
    double for_budget = sf_slowdown_seconds(slowdown) / (overhead_of(schedule) / 2);
    return sf_earlier(sf_later(for_comparing, for_budget), MAX_INTERVAL_SECONDS);
}

/* A multiple that the caller steps over still counts. */
static bool comes_round(const struct sf_schedule *schedule, uint64_t every, int64_t step, bool wait)
{
    return every == SF_AUTO ? !wait
                            : (uint64_t)step / every > (uint64_t)schedule->last_step / every;
}

bool sf_schedule_due(const struct sf_schedule *schedule, int64_t step, bool wait)
{
    return sf_schedule_keeps(schedule, step) || comes_round(schedule, schedule->every, step, wait);
}

bool sf_schedule_due_in_memory(const struct sf_schedule *schedule, int64_t step, bool wait)
{
    return schedule->memory_every > 0 && comes_round(schedule, schedule->memory_every, step, wait);
}

void sf_schedule_note(struct sf_schedule *schedule, double now, bool durable)
{
    schedule->kept_at = now;
    schedule->earlier_cost_seconds = schedule->cost_seconds;
    schedule->cost_seconds = 0;
    if (!durable)
        return;
    schedule->any_taken = true;
    schedule->taken_at = now;
    schedule->spread = schedule->spreads ? sf_random_share() : 0;
}
