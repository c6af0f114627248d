/* When a job prunes, and under which policy. */
#include "store/pruning.h"

#include "base/log.h"
#include "volume/audit.h"

/*
 * A whole prune takes a listing, so a job that retains N snapshots makes one for every N / 16 that
 * it saves. Its cost for each is then constant, and the files that wait are at most a sixteenth.
 */
enum { SNAPSHOTS_FOR_EACH_UNSWEPT = 16 };

/* Whether the job goes on from the store's newest healthy snapshot, or from a later one. */
static sf_status continues(const struct sf_attempt *attempt, bool *result)
{
    const struct sf_origin *origin = &attempt->origin;
    const struct sf_commit *healthy;
    SF_TRY(sf_catalog_newest_healthy(&attempt->catalog, &healthy));
    *result = healthy && origin->resumed && sf_id_order(origin->id, healthy->id) >= 0;
    for (size_t i = 0; *result && i < origin->gap_count; i++)
        *result = !sf_gap_holds(origin->gaps[i], healthy->id);
    return SF_OK;
}

/*
 * Until a job has committed, the snapshots are those of the job before, and so is the policy. Only
 * a shortage brings its own forward, so that lowering `keep` gets a full store going again.
 */
static sf_status policy_in_force(const struct sf_attempt *attempt, unsigned shortage,
                                 struct sf_policy *policy)
{
    const struct sf_commit *newest;
    bool goes_on;
    *policy = (struct sf_policy){.keep = attempt->keep,
                                 .keep_every = attempt->keep_every,
                                 .heeds_other_jobs = true,
                                 .shortage = shortage};
    SF_TRY(sf_catalog_newest(&attempt->catalog, &newest));
    if (!newest || attempt->keep == 0)
        return SF_OK;
    if (newest->id.attempt == attempt->last.attempt) {
        /* A commit whose save then failed is about to be removed, and must push out no other. */
        if (sf_id_order(newest->id, attempt->confirmed) > 0)
            policy->keep = 0;
        return SF_OK;
    }
    SF_TRY(continues(attempt, &goes_on));
    policy->spared = attempt->origin.id;
    if (shortage == 0 || !goes_on) {
        policy->keep = newest->has_policy ? newest->keep : 0;
        policy->keep_every = newest->keep_every;
    }
    return SF_OK;
}

static bool removes_a_snapshot(const struct sf_removals *removals)
{
    for (size_t i = 0; i < removals->count; i++)
        if (removals->entries[i].name.kind == SF_KIND_COMMIT && removals->entries[i].sealed)
            return true;
    return false;
}

static sf_status ensure_copies_of(const struct sf_catalog *catalog, const struct sf_commit *commit)
{
    if (!commit)
        return SF_OK;
    struct sf_name name = {.kind = SF_KIND_COMMIT, .id = commit->id};
    return sf_ensure_copies(catalog->volume, sf_name_format(&name).text, false);
}

/*
 * A save that was cut off may have left one copy of its commit, which a lost member would take with
 * it. Its other files had all their copies before the commit was begun.
 */
static sf_status secure_newest(const struct sf_catalog *catalog)
{
    const struct sf_commit *newest, *healthy;
    SF_TRY(sf_catalog_newest(catalog, &newest));
    SF_TRY(sf_catalog_newest_healthy(catalog, &healthy));
    SF_TRY(ensure_copies_of(catalog, newest));
    return healthy == newest ? SF_OK : ensure_copies_of(catalog, healthy);
}

/* The catalog is current, and its attempt is known to be the latest. Adds to `removed`. */
static sf_status prune(struct sf_attempt *attempt, unsigned shortage, uint32_t ended_before,
                       size_t *removed)
{
    struct sf_catalog *catalog = &attempt->catalog;
    struct sf_policy policy;
    struct sf_removals removals;
    SF_TRY(sf_catalog_load_all(catalog));
    SF_TRY(policy_in_force(attempt, shortage, &policy));
    policy.ended_before = ended_before;
    sf_status status = sf_retention_plan(catalog, &policy, &removals);
    bool may_precede_own_commit = ended_before > 0 || shortage > 0;
    if (status == SF_OK && catalog->volume->redundant && may_precede_own_commit &&
        removes_a_snapshot(&removals))
        status = secure_newest(catalog);
    if (status == SF_OK)
        status = sf_retention_apply(catalog, &removals);
    for (size_t i = 0; status == SF_OK && i < removals.count; i++)
        if (removals.entries[i].name.kind == SF_KIND_COMMIT) {
            ++*removed;
            if (removals.entries[i].sealed)
                sf_catalog_forget(catalog, removals.entries[i].name.id);
        }
    if (status == SF_OK)
        attempt->unswept = 0;
    free(removals.entries);
    return status;
}

static sf_status prune_anew(struct sf_attempt *attempt, unsigned shortage, size_t *removed)
{
    SF_TRY(sf_catalog_refresh(&attempt->catalog));
    bool is_latest = attempt->catalog.highest_attempt <= attempt->last.attempt;
    return is_latest ? prune(attempt, shortage, 0, removed) : SF_OK;
}

static sf_status sweep(struct sf_attempt *attempt)
{
    size_t removed = 0;
    return prune_anew(attempt, 0, &removed);
}

static bool is_sweep_due(const struct sf_attempt *attempt)
{
    return attempt->unswept > attempt->catalog.snapshot_count / SNAPSHOTS_FOR_EACH_UNSWEPT;
}

static sf_status prune_unlisted(struct sf_attempt *attempt)
{
    struct sf_catalog *catalog = &attempt->catalog;
    struct sf_policy policy;
    size_t before = catalog->snapshot_count;
    attempt->unswept++;
    if (is_sweep_due(attempt))
        return sweep(attempt);
    SF_TRY(sf_catalog_load_all(catalog));
    SF_TRY(policy_in_force(attempt, 0, &policy));
    sf_status status = sf_retention_remove_commits(catalog, &policy);
    attempt->unswept += sf_max(before - catalog->snapshot_count, 1) - 1;
    return status == SF_PENDING || (status == SF_OK && is_sweep_due(attempt)) ? sweep(attempt)
                                                                              : status;
}

/* Gives up one snapshot after another, as far as `worst`, until `count` more would fit. */
static sf_status make_room(struct sf_attempt *attempt, uint64_t count, unsigned worst)
{
    struct sf_volume *volume = attempt->catalog.volume;
    const struct sf_commit *newest;
    if (attempt->keep == 0 || attempt->catalog.snapshot_count < 2)
        return SF_OK;
    SF_TRY(sf_catalog_newest(&attempt->catalog, &newest));
    /* A compressed snapshot reserves its full size while it is written. */
    uint64_t bytes =
        newest ? sf_max(newest->stored_bytes, newest->bytes - newest->bytes_by_cause[SF_UNCHANGED])
               : 0;
    if (attempt->unswept > 0 && sf_volume_room_bytes(volume) / count < bytes)
        SF_TRY(sweep(attempt));
    size_t removed = 0;
    for (unsigned shortage = attempt->keep == SF_AUTO ? 1 : SF_WORST_SHORTAGE;
         shortage <= worst && sf_volume_room_bytes(volume) / count < bytes; shortage++)
        SF_TRY(prune_anew(attempt, shortage, &removed));
    return SF_OK;
}

static void warn_if_failed(const struct sf_attempt *attempt, sf_status status)
{
    if (status != SF_OK)
        sf_warn("old snapshots stay in %s for now: %s", attempt->catalog.volume->location,
                sf_error_message());
}

void sf_prune_leftovers(struct sf_attempt *attempt)
{
    size_t removed = 0;
    warn_if_failed(attempt, prune(attempt, 0, attempt->last.attempt, &removed));
}

void sf_prune_after_commit(struct sf_attempt *attempt)
{
    const struct sf_catalog *catalog = &attempt->catalog;
    size_t removed = 0;
    sf_status status = attempt->unlisted ? prune_unlisted(attempt) : prune(attempt, 0, 0, &removed);
    for (size_t i = 0; i < catalog->snapshot_count; i++)
        if (!catalog->snapshots[i].commit && catalog->snapshots[i].status == SF_DAMAGED)
            sf_warn_once("older data in %s is not being removed, because %s. Run `stillframe "
                         "prune --damaged`",
                         catalog->volume->location, catalog->snapshots[i].problem);
    warn_if_failed(attempt, status == SF_OK ? make_room(attempt, 2, SF_OLDER_KEPT) : status);
}

void sf_prune_to_fit(struct sf_attempt *attempt)
{
    warn_if_failed(attempt, make_room(attempt, 1, SF_WORST_SHORTAGE));
}

bool sf_prune_for_space(struct sf_attempt *attempt)
{
    struct sf_error shortage = {0};
    size_t removed = 0;
    sf_error_keep(&shortage, SF_NO_SPACE);
    if (attempt->keep != 0)
        warn_if_failed(attempt, prune_anew(attempt, SF_WORST_SHORTAGE, &removed));
    sf_error_raise(&shortage);
    return removed > 0 || sf_prune_may_lag(attempt);
}

bool sf_prune_may_lag(const struct sf_attempt *attempt)
{
    return attempt->keep != 0 && attempt->catalog.snapshot_count >= SNAPSHOTS_FOR_EACH_UNSWEPT;
}

void sf_prune_at_close(struct sf_attempt *attempt)
{
    struct sf_volume *volume = attempt->catalog.volume;
    if (attempt->unswept > 0 && (!volume->ops->answers || volume->ops->answers(volume)))
        warn_if_failed(attempt, sweep(attempt));
}
