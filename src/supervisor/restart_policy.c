/* Counts the tries that got no further, and the time that a restart lost. */
#include "supervisor/restart_policy.h"

/*
 * The delay before a restart, by the number of tries in a row that got no further. After the last,
 * it gives up.
 */
static const double delays_seconds[] = {0, 1, 4};

/* A job that has never stepped is most likely wrong, and not unlucky. */
enum { TRIES_WITHOUT_ANY_STEP = 2 };

void sf_restart_policy_init(struct sf_restart_policy *policy, double now)
{
    *policy = (struct sf_restart_policy){.first.step = -1, .latest.step = -1, .failed = {-1, now}};
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        policy->best[i] = -1;
}

void sf_restart_policy_note_step(struct sf_restart_policy *policy,
                                 const struct sf_rank_entry *entries, double now)
{
    /* The job's step is that of the entry that has reported most often, which `beats` counts. */
    size_t lead = policy->lead;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        if (entries[i].beats > entries[lead].beats)
            lead = i;
    int64_t step = entries[lead].step;
    if (step < 0)
        return;
    policy->lead = lead;
    policy->latest = (struct sf_step_time){step, now};
    if (policy->first.step < 0 || step < policy->first.step)
        policy->first = policy->latest;
}

int64_t sf_restart_policy_best(const struct sf_restart_policy *policy)
{
    int64_t best = -1;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        if (policy->best[i] > best)
            best = policy->best[i];
    return best;
}

void sf_restart_policy_note_failure(struct sf_restart_policy *policy,
                                    const struct sf_rank_entry *entries)
{
    int64_t best_of_all = sf_restart_policy_best(policy);
    bool further = false;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        int64_t step = entries[i].step;
        policy->has_stepped |= entries[i].beats > 0 || entries[i].claimed > 0;
        if (entries[i].beats == 0 || step <= policy->best[i])
            continue;
        /*
         * Each checkpointer is compared with its own best step. A new one must pass all the others,
         * or a job that names a new location at each start would seem to advance for ever.
         */
        further |= policy->best[i] >= 0 || step > best_of_all;
        policy->best[i] = step;
    }
    policy->vain_tries = further ? 0 : policy->vain_tries + 1;

    struct sf_step_time first = policy->first, latest = policy->latest;
    if (latest.step > first.step)
        policy->seconds_per_step = (latest.at - first.at) / (double)(latest.step - first.step);
    if (latest.step >= 0) {
        policy->failed = latest;
        policy->failed_lead = policy->lead;
    }
    policy->first.step = policy->latest.step = -1;
}

bool sf_restart_policy_plan_restart(const struct sf_restart_policy *policy, double *delay_seconds)
{
    size_t most = policy->has_stepped ? SF_COUNT(delays_seconds) : TRIES_WITHOUT_ANY_STEP;
    if (policy->vain_tries >= most)
        return false;
    *delay_seconds = delays_seconds[policy->vain_tries];
    return true;
}

bool sf_restart_policy_find_resumption(const struct sf_restart_policy *policy,
                                       const struct sf_rank_entry *entries, double now,
                                       struct sf_resumption *resumption)
{
    const struct sf_rank_entry *entry = &entries[policy->failed_lead];
    if (entry->resumed_step < 0 && policy->latest.step >= 0)
        entry = &entries[policy->lead];
    int64_t step = entry->resumed_step;
    if (step < 0)
        return false;
    int64_t lost = policy->failed.step > step ? policy->failed.step - step : 0;
    bool unknown = policy->has_stepped && policy->failed.step < 0;
    *resumption = (struct sf_resumption){.step = step,
                                         .lost_steps = unknown ? -1 : lost,
                                         .lost_seconds = now - policy->failed.at +
                                                         (double)lost * policy->seconds_per_step,
                                         .source = (enum sf_source_of_restore)entry->resumed_from};
    return true;
}
