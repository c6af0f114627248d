/* Lists the files that no retained snapshot needs, and removes them. */
#include "store/retention.h"

#include "base/util.h"
#include "store/tags.h"

/*
 * A tag's record may stand for a commit, so it goes with them. Holders' files go before markers,
 * which pairs with sf_spot_check().
 */
static const enum sf_kind removal_order[] = {
    SF_KIND_TAG,    SF_KIND_COMMIT,  SF_KIND_MANIFEST,  SF_KIND_DATA,  SF_KIND_RECEIPT,
    SF_KIND_HOLDER, SF_KIND_ATTEMPT, SF_KIND_COMMITTED, SF_KIND_UNTAG, SF_KIND_PIN};

/* What the snapshots that stay may need. */
struct needs {
    struct sf_name *names;
    size_t count, capacity;
    /* A commit that cannot be read might point into any segment up to its own. */
    struct sf_id unknown_up_to;
};

static sf_status need(struct needs *needs, struct sf_name name)
{
    SF_TRY(sf_grow(&needs->names, needs->count, &needs->capacity, sizeof name));
    needs->names[needs->count++] = name;
    return SF_OK;
}

static sf_status need_snapshot(struct needs *needs, const struct sf_listed *listed)
{
    const struct sf_commit *commit = listed->commit;
    if (!commit && sf_id_order(listed->id, needs->unknown_up_to) > 0)
        needs->unknown_up_to = listed->id;
    for (size_t i = 0; commit && i < commit->manifest_count; i++)
        SF_TRY(need(needs, commit->manifests[i].name));
    for (size_t i = 0; commit && i < commit->segment_count; i++)
        SF_TRY(need(needs, commit->segments[i]));
    return need(needs, (struct sf_name){.kind = SF_KIND_COMMIT, .id = listed->id});
}

/* If it is named and unsealed, a repair is making a copy of it. */
static bool is_needed(const struct sf_entry *entry, const struct needs *needs)
{
    const struct sf_name *name = &entry->name;
    return sf_find(name, needs->names, needs->count, sizeof *name, sf_name_order) ||
           (entry->sealed && name->kind == SF_KIND_DATA &&
            sf_id_order(name->id, needs->unknown_up_to) <= 0);
}

/* `latest` is where the store's history stands: whatever comes after it may be under way. */
static bool is_garbage(const struct sf_catalog *catalog, const struct sf_entry *entry,
                       const struct needs *needs, struct sf_id latest)
{
    const struct sf_name *name = &entry->name;
    struct sf_name commit = {.kind = SF_KIND_COMMIT, .id = name->id};
    bool stays = sf_find(&commit, needs->names, needs->count, sizeof commit, sf_name_order);
    if (name->kind >= SF_KIND_UNTAG)
        return sf_tags_is_spent(catalog, entry, stays);
    if (name->kind >= SF_KIND_ATTEMPT)
        return name->id.attempt < latest.attempt &&
               (name->kind != SF_KIND_COMMITTED || !entry->sealed);
    /* The other ranks may have yet to read the newest verdict. */
    if (name->kind == SF_KIND_RECEIPT)
        return sf_id_order(name->id, latest) < (name->rank > 0);
    if (is_needed(entry, needs))
        return false;
    /* Anything later with no commit may belong to a save in progress. */
    bool committed = sf_catalog_has(catalog, &commit, true);
    if (entry->sealed && name->kind == SF_KIND_MANIFEST && committed)
        return !stays;
    if (name->kind == SF_KIND_MANIFEST && sf_tags_pinned(catalog, name->id))
        return false;
    return committed || sf_id_order(name->id, latest) < 0;
}

static sf_status plan(const struct sf_catalog *catalog, const struct sf_policy *policy, bool *stays,
                      struct needs *needs, struct sf_removals *removals)
{
    const struct sf_commit *newest;
    SF_TRY(sf_policy_choose(catalog, policy, stays, &newest));
    /* With no snapshot intact, any file may be what saves the run. */
    if (!newest && sf_catalog_ever_committed(catalog))
        return SF_OK;
    struct sf_id latest = {.attempt = policy->ended_before};
    if (newest && sf_id_order(newest->id, latest) > 0)
        latest = newest->id;
    for (size_t i = catalog->snapshot_count; i-- > 0;)
        if (stays[i])
            SF_TRY(need_snapshot(needs, &catalog->snapshots[i]));
    /* A pinned snapshot whose commit has gone may be about to come back in a tag's record. */
    for (size_t i = 0; i < catalog->pin_count; i++)
        if (!sf_catalog_find(catalog, catalog->pins[i]))
            SF_TRY(need_snapshot(needs, &(struct sf_listed){.id = catalog->pins[i]}));
    sf_sort(needs->names, needs->count, sizeof *needs->names, sf_name_order);

    for (size_t turn = 0; turn < SF_COUNT(removal_order); turn++) {
        for (size_t i = 0; i < catalog->entry_count; i++) {
            const struct sf_entry *entry = &catalog->entries[i];
            if (entry->name.kind != removal_order[turn] ||
                !is_garbage(catalog, entry, needs, latest))
                continue;
            SF_TRY(
                sf_grow(&removals->entries, removals->count, &removals->capacity, sizeof *entry));
            removals->entries[removals->count++] = *entry;
        }
    }
    return SF_OK;
}

static sf_status plan_all(const struct sf_catalog *catalog, struct sf_removals *removals)
{
    SF_CHECK_MEMORY(removals->entries =
                        sf_allocate(catalog->entry_count, sizeof *removals->entries));
    for (size_t turn = 0; turn < SF_COUNT(removal_order); turn++)
        for (size_t i = 0; i < catalog->entry_count; i++)
            if (catalog->entries[i].name.kind == removal_order[turn])
                removals->entries[removals->count++] = catalog->entries[i];
    return SF_OK;
}

sf_status sf_retention_plan(const struct sf_catalog *catalog, const struct sf_policy *policy,
                            struct sf_removals *removals)
{
    *removals = (struct sf_removals){0};
    if (policy->remove_all)
        return plan_all(catalog, removals);
    struct needs needs = {0};
    bool *stays = sf_allocate(catalog->snapshot_count, sizeof *stays);
    sf_status status = stays ? plan(catalog, policy, stays, &needs, removals) : sf_fail_memory();
    free(stays);
    free(needs.names);
    return status;
}

static sf_status need_newcomers(const struct sf_catalog *before, struct sf_catalog *now,
                                struct needs *needs)
{
    SF_TRY(sf_catalog_refresh_names(now));
    for (const struct sf_entry *at = now->entries; at < now->entries + now->entry_count; at++) {
        bool tags = at->sealed && (at->name.kind == SF_KIND_PIN || at->name.kind == SF_KIND_TAG);
        const struct sf_listed *tagged = tags ? sf_catalog_find(before, at->name.id) : NULL;
        if (tagged && !sf_catalog_has(before, &at->name, true))
            SF_TRY(need_snapshot(needs, tagged));
    }
    for (struct sf_listed *at = now->snapshots; at < now->snapshots + now->snapshot_count; at++) {
        if (sf_catalog_has(before, &(struct sf_name){.kind = SF_KIND_COMMIT, .id = at->id}, true))
            continue;
        SF_TRY(sf_catalog_load(now, at));
        SF_TRY(need_snapshot(needs, at));
    }
    sf_sort(needs->names, needs->count, sizeof *needs->names, sf_name_order);
    return SF_OK;
}

/*
 * Spares data that a snapshot has come to reuse since the listing, and snapshots that have been
 * tagged since. This pairs with check_bases() in attempt.c, and with tag_pinned() in tagging.c.
 */
static sf_status spare_newly_needed(const struct sf_catalog *catalog, struct sf_removals *removals,
                                    size_t *done)
{
    struct sf_catalog now = {.volume = catalog->volume};
    struct needs needs = {0};
    sf_status status = need_newcomers(catalog, &now, &needs);
    size_t count = 0, first = *done;
    for (size_t i = 0; i < removals->count; i++)
        if (!is_needed(&removals->entries[i], &needs))
            removals->entries[count++] = removals->entries[i];
        else if (i < first)
            --*done;
    removals->count = count;
    free(needs.names);
    sf_catalog_free(&now);
    return status;
}

static sf_status remove_together(struct sf_volume *volume, const struct sf_entry *entries,
                                 size_t count)
{
    struct sf_name_text *names = sf_allocate(count, sizeof *names);
    SF_CHECK_MEMORY(names);
    for (size_t i = 0; i < count; i++)
        names[i] = sf_name_format(&entries[i].name);
    sf_status status = sf_volume_remove_many(volume, names, count);
    free(names);
    return status;
}

sf_status sf_remove_entries(struct sf_volume *volume, const struct sf_entry *entries, size_t count)
{
    for (size_t first = 0, alike; first < count; first += alike) {
        const struct sf_entry *at = entries + first;
        alike = 1;
        while (first + alike < count && at->sealed && at[alike].sealed &&
               at[alike].name.kind == at->name.kind)
            alike++;
        SF_TRY(at->sealed ? remove_together(volume, at, alike)
                          : volume->ops->remove(volume, sf_name_format(&at->name).text, false));
    }
    return SF_OK;
}

sf_status sf_retention_apply(const struct sf_catalog *catalog, struct sf_removals *removals)
{
    if (removals->count == 0)
        return SF_OK;
    const struct sf_entry *entries = removals->entries;
    size_t done = 0;
    while (done < removals->count &&
           (entries[done].name.kind == SF_KIND_TAG || entries[done].name.kind == SF_KIND_COMMIT))
        done++;
    SF_TRY(sf_remove_entries(catalog->volume, entries, done));
    if (done < removals->count && entries[done].name.kind <= SF_KIND_DATA)
        SF_TRY(spare_newly_needed(catalog, removals, &done));
    return sf_remove_entries(catalog->volume, entries + done, removals->count - done);
}

/* ---- Between listings ---- */

static bool has_tag_record(const struct sf_catalog *catalog, struct sf_id id)
{
    for (size_t i = 0; i < catalog->tag_record_count; i++)
        if (sf_id_order(catalog->tag_records[i].name.id, id) == 0)
            return true;
    return false;
}

static sf_status choose_commits(const struct sf_catalog *catalog, const struct sf_policy *policy,
                                bool *stays, struct sf_removals *commits)
{
    const struct sf_commit *newest;
    SF_TRY(sf_policy_choose(catalog, policy, stays, &newest));
    for (size_t i = 0; i < catalog->snapshot_count; i++) {
        struct sf_entry commit = {{.kind = SF_KIND_COMMIT, .id = catalog->snapshots[i].id},
                                  .sealed = true};
        if (stays[i])
            continue;
        struct sf_lookup notice = sf_lookup_of(sf_notice_name(commit.name.id));
        SF_TRY(sf_volume_look_up(catalog->volume, &notice, 1, false));
        if (notice.status == SF_OK || has_tag_record(catalog, commit.name.id))
            return SF_PENDING;
        SF_TRY(sf_grow(&commits->entries, commits->count, &commits->capacity, sizeof commit));
        commits->entries[commits->count++] = commit;
    }
    return SF_OK;
}

sf_status sf_retention_remove_commits(struct sf_catalog *catalog, const struct sf_policy *policy)
{
    struct sf_removals commits = {0};
    bool *stays = sf_allocate(catalog->snapshot_count, sizeof *stays);
    sf_status status = stays ? choose_commits(catalog, policy, stays, &commits) : sf_fail_memory();
    if (status == SF_OK)
        status = sf_remove_entries(catalog->volume, commits.entries, commits.count);
    for (size_t i = 0; status == SF_OK && i < commits.count; i++)
        sf_catalog_forget(catalog, commits.entries[i].name.id);
    free(commits.entries);
    free(stays);
    return status;
}
