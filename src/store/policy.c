/* The retention rule: walks the snapshots from the newest down, and decides which stay. */
#include "store/policy.h"

#include "base/util.h"
#include "store/state_keys.h"
#include "store/tags.h"

#define DAY_MS 86400000.0
/* The least gap between older snapshots, as a share of wanted_age_ms(). It lets three suffice. */
#define SPACING 0.6

struct walk {
    const struct sf_catalog *catalog;
    const struct sf_policy *policy;
    const struct sf_commit *newest;
    uint64_t steps_kept;
    int64_t last_step;
    bool last_step_is_wanted; /* the job that took the later snapshot of that step retains it */
    bool healthy_kept, diverged_kept;

    size_t *older; /* the numbers of the healthy steps before the newest few, newest first */
    size_t older_count, older_limit;
};

static bool is_multiple(int64_t step, uint64_t every)
{
    return every > 0 && (uint64_t)step % every == 0;
}

/* An explicit `keep` overrules that of an earlier job, but the default does not. */
static bool its_job_wants(const struct walk *walk, const struct sf_commit *commit, uint64_t later)
{
    if (!walk->policy->heeds_other_jobs)
        return false;
    if (!commit->has_policy)
        return commit->reason && strcmp(commit->reason, "keep_every") == 0;
    return is_multiple(commit->id.step, commit->keep_every) ||
           (walk->policy->keep == SF_AUTO && commit->keep != SF_AUTO &&
            (commit->keep == 0 || later < commit->keep));
}

static bool is_expendable(const struct walk *walk, const struct sf_listed *listed)
{
    return walk->policy->shortage == SF_WORST_SHORTAGE && walk->policy->keep != 0 &&
           listed->commit->diverged && !sf_tags_shield(walk->catalog, listed);
}

static uint64_t newest_kept(const struct sf_policy *policy)
{
    return policy->keep == SF_AUTO ? SF_NEWEST_KEPT : policy->keep;
}

/* Of the diverged snapshots that a job has gone back from, only the newest stays, for study. */
static bool abandoned_stays(struct walk *walk, const struct sf_commit *commit)
{
    if (walk->policy->remove_abandoned)
        return false;
    if (!commit->diverged || walk->policy->keep == 0)
        return true;
    bool first = !walk->diverged_kept;
    walk->diverged_kept = true;
    return first && walk->steps_kept < newest_kept(walk->policy);
}

static bool step_stays(struct walk *walk, const struct sf_listed *listed)
{
    const struct sf_policy *policy = walk->policy;
    bool healthy = listed->status == SF_OK && !listed->commit->diverged;
    bool newest_healthy = healthy && !walk->healthy_kept;
    walk->healthy_kept |= healthy;

    /* A step saved twice counts once, and a damaged snapshot does not count. */
    if (listed->id.step == walk->last_step) {
        bool wanted = !walk->last_step_is_wanted && its_job_wants(walk, listed->commit, UINT64_MAX);
        walk->last_step_is_wanted |= wanted;
        return newest_healthy || wanted;
    }
    uint64_t later = walk->steps_kept;
    bool recent = later < newest_kept(policy);
    if (listed->status == SF_OK) {
        walk->last_step = listed->id.step;
        walk->last_step_is_wanted = its_job_wants(walk, listed->commit, UINT64_MAX);
        walk->steps_kept++;
    }
    if (newest_healthy && !recent)
        walk->older_limit -= walk->older_limit > 0;
    else if (healthy && !recent)
        walk->older[walk->older_count++] = (size_t)(listed - walk->catalog->snapshots);
    return recent || newest_healthy || is_multiple(listed->id.step, policy->keep_every) ||
           its_job_wants(walk, listed->commit, later);
}

/* Called from newest to oldest. */
static bool snapshot_stays(struct walk *walk, const struct sf_listed *listed)
{
    const struct sf_policy *policy = walk->policy;
    if (listed->status == SF_DAMAGED && policy->remove_damaged)
        return false;
    if (!listed->commit)
        return true;
    bool held =
        sf_tags_shield(walk->catalog, listed) || sf_id_order(listed->id, policy->spared) == 0;
    if (listed->commit != walk->newest && walk->newest->diverged == NULL &&
        is_expendable(walk, listed))
        return held;
    if (sf_id_order(listed->id, walk->newest->id) > 0)
        return true;
    if (sf_commit_abandons(walk->newest, listed->id))
        return held || abandoned_stays(walk, listed->commit);
    return policy->keep == 0 || step_stays(walk, listed) || held;
}

/* ---- Spreading over time ---- */

/* How old the oldest snapshot is to be when `commit` is the newest. */
static double wanted_age_ms(const struct walk *walk, const struct sf_commit *commit)
{
    double half = ((double)commit->time_ms - (double)walk->newest->began_ms) / 2;
    return half < DAY_MS ? half : DAY_MS;
}

static const struct sf_commit *older_commit(const struct walk *walk, size_t number)
{
    return walk->catalog->snapshots[walk->older[number]].commit;
}

static double ms_between(const struct sf_commit *earlier, const struct sf_commit *later)
{
    return (double)later->time_ms - (double)earlier->time_ms;
}

/*
 * The youngest that is old enough stays, and after it those that will take its place. Their spacing
 * depends on their own time and not on the present, so one that is chosen stays until its turn.
 */
static void spread(const struct walk *walk, bool *stays)
{
    size_t oldest = 0;
    while (oldest + 1 < walk->older_count &&
           ms_between(older_commit(walk, oldest), walk->newest) < wanted_age_ms(walk, walk->newest))
        oldest++;
    const struct sf_commit *last = NULL;
    for (size_t i = oldest + 1, kept = 0; i-- > 0 && kept < walk->older_limit;) {
        const struct sf_commit *commit = older_commit(walk, i);
        if (last && ms_between(last, commit) < SPACING * wanted_age_ms(walk, commit))
            continue;
        stays[walk->older[i]] = true;
        last = commit;
        kept++;
    }
}

/* ---- What a later job has left out of its state ---- */

/* Keeps a job's last snapshot if it has a key that `covered`, the keys of later ones, lacks. */
static sf_status spare_left_out(const struct walk *walk, struct sf_state_keys *covered, bool *stays)
{
    const struct sf_catalog *catalog = walk->catalog;
    const struct sf_commit *later = walk->newest;
    bool has_newest = false;
    for (size_t i = catalog->snapshot_count; i-- > 0;) {
        const struct sf_listed *listed = &catalog->snapshots[i];
        if (listed->status != SF_OK || listed->commit->diverged ||
            listed->id.attempt >= later->id.attempt || sf_commit_abandons(walk->newest, listed->id))
            continue;
        later = listed->commit;
        if (stays[i])
            continue;
        if (!has_newest)
            SF_TRY(sf_state_keys_add(covered, catalog->volume, walk->newest));
        has_newest = true;
        size_t known = covered->count;
        SF_TRY(sf_state_keys_add(covered, catalog->volume, listed->commit));
        stays[i] = covered->count > known;
    }
    return SF_OK;
}

/* The newest commit says which snapshots are abandoned, so it goes only if none would come back. */
static const struct sf_commit *find_newest(const struct walk *walk)
{
    const struct sf_commit *newest = NULL;
    for (size_t i = walk->catalog->snapshot_count; i-- > 0;) {
        const struct sf_listed *listed = &walk->catalog->snapshots[i];
        if (listed->status != SF_OK)
            continue;
        newest = newest ? newest : listed->commit;
        if (!is_expendable(walk, listed))
            return listed->commit->diverged || sf_commit_abandons(newest, listed->id)
                       ? newest
                       : listed->commit;
    }
    return newest;
}

sf_status sf_policy_choose(const struct sf_catalog *catalog, const struct sf_policy *policy,
                           bool *stays, const struct sf_commit **newest)
{
    struct walk walk = {.catalog = catalog,
                        .policy = policy,
                        .last_step = -1,
                        .older = sf_allocate(catalog->snapshot_count, sizeof *walk.older),
                        .older_limit = SF_OLDER_KEPT - sf_min(policy->shortage, SF_OLDER_KEPT)};
    SF_CHECK_MEMORY(walk.older);
    *newest = walk.newest = find_newest(&walk);
    for (size_t i = catalog->snapshot_count; i-- > 0;)
        stays[i] = !walk.newest || snapshot_stays(&walk, &catalog->snapshots[i]);
    if (policy->keep == SF_AUTO && walk.older_count > 0)
        spread(&walk, stays);
    struct sf_state_keys covered = {0};
    sf_status status =
        walk.newest && policy->heeds_other_jobs ? spare_left_out(&walk, &covered, stays) : SF_OK;
    free(covered.digests);
    free(walk.older);
    return status;
}
