#include "snapshot/schedule.h"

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

bool sf_schedule_due(const struct sf_schedule *schedule, int64_t step, double now, bool store_busy)
{
    if (sf_schedule_keeps(schedule, step))
        return true;
    /* A multiple that the caller steps over still counts. */
    if (schedule->every != SF_AUTO)
        return (uint64_t)step / schedule->every > (uint64_t)schedule->last_step / schedule->every;
    return !store_busy &&
           (!schedule->any_taken || now - schedule->taken_at >= sf_schedule_interval(schedule));
}
