#include "snapshot/schedule.h"

#include "base/system.h"

#define OVERHEAD_BUDGET 0.01
#define DAY_SECONDS 86400.0
#define MAX_INTERVAL_SECONDS 600.0

double sf_schedule_interval(const struct sf_schedule *schedule)
{
    if (schedule->every != SF_AUTO)
        return 0;
    double for_training = schedule->cost_seconds / OVERHEAD_BUDGET;
    /* Writing its own capacity once a day is what a drive is commonly rated for. */
    double for_drive = schedule->capacity_bytes == 0 ? 0
                                                     : DAY_SECONDS * (double)schedule->bytes /
                                                           (double)schedule->capacity_bytes;
    double interval = for_training > for_drive ? for_training : for_drive;
    return interval < MAX_INTERVAL_SECONDS ? interval : MAX_INTERVAL_SECONDS;
}

bool sf_schedule_is_early(const struct sf_schedule *schedule, double now)
{
    return schedule->any_taken && now - schedule->taken_at < sf_schedule_interval(schedule);
}

/* One dear snapshot, such as the first, says little of the next. */
bool sf_schedule_is_early_for_memory(const struct sf_schedule *schedule, double now)
{
    return now - schedule->kept_at <
           sf_earlier(schedule->cost_seconds, schedule->earlier_cost_seconds) / OVERHEAD_BUDGET;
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

void sf_schedule_note(struct sf_schedule *schedule, double now, bool durable, uint64_t bytes)
{
    schedule->kept_at = now;
    schedule->earlier_cost_seconds = schedule->cost_seconds;
    schedule->cost_seconds = 0;
    if (!durable)
        return;
    schedule->any_taken = true;
    schedule->taken_at = now;
    schedule->bytes = bytes;
}
