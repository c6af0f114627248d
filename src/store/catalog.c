/* Lists a location, and loads its commits as they are needed. */
#include "store/catalog.h"

#include "base/log.h"
#include "base/util.h"

enum { MAX_ENTRIES = 1 << 24, MAX_LISTINGS = 16 };

struct listing {
    struct sf_entry *entries;
    size_t count, capacity;
    bool labelled;
};

static int entry_order(const void *a, const void *b)
{
    int order = sf_name_order(a, b);
    return order != 0 ? order
                      : ((const struct sf_entry *)a)->sealed - ((const struct sf_entry *)b)->sealed;
}

static sf_status add_entry(void *context, const char *text, bool sealed)
{
    struct listing *listing = context;
    struct sf_entry entry = {.sealed = sealed};
    listing->labelled |= sealed && sf_is_label(text);
    if (!sf_name_parse(text, &entry.name))
        return SF_OK;
    if (listing->count == MAX_ENTRIES)
        return sf_fail(SF_INVALID, "the location holds over %d segments. Move some away",
                       MAX_ENTRIES);
    SF_TRY(sf_grow(&listing->entries, listing->count, &listing->capacity, sizeof entry));
    listing->entries[listing->count++] = entry;
    return SF_OK;
}

static bool same_listing(const struct listing *a, const struct listing *b)
{
    bool same = a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++)
        same = entry_order(&a->entries[i], &b->entries[i]) == 0;
    return same;
}

/* A listing taken while a job commits and prunes can miss both the old and the new snapshot. */
static sf_status list_until_settled(struct sf_volume *volume, struct listing *listing)
{
    bool settled = false;
    for (int round = 0; round < MAX_LISTINGS && !settled; round++) {
        struct listing before = *listing;
        *listing = (struct listing){0};
        sf_status status = volume->ops->list(volume, add_entry, listing);
        sf_sort(listing->entries, listing->count, sizeof *listing->entries, entry_order);
        settled = round > 0 && same_listing(&before, listing);
        free(before.entries);
        SF_TRY(status);
    }
    return listing->labelled ? sf_fail_as_member(volume) : SF_OK;
}

static int listed_order(const void *a, const void *b)
{
    return sf_id_order(((const struct sf_listed *)a)->id, ((const struct sf_listed *)b)->id);
}

/* Takes over the entries, after a failure too. */
static sf_status adopt(struct sf_catalog *catalog, struct sf_entry *entries, size_t count)
{
    struct sf_catalog fresh = {.volume = catalog->volume, .entry_count = count};
    fresh.entries = entries;
    fresh.snapshots = sf_allocate(count, sizeof *fresh.snapshots);
    if (!fresh.snapshots) {
        sf_catalog_free(&fresh);
        return sf_fail_memory();
    }
    for (size_t i = 0; i < fresh.entry_count; i++) {
        const struct sf_entry *entry = &fresh.entries[i];
        fresh.highest_attempt = entry->name.id.attempt;
        fresh.marked_committed |= entry->sealed && entry->name.kind == SF_KIND_COMMITTED;
        if (!entry->sealed || entry->name.kind != SF_KIND_COMMIT)
            continue;
        struct sf_listed *listed = &fresh.snapshots[fresh.snapshot_count++];
        listed->id = entry->name.id;
        struct sf_listed *known = sf_find(listed, catalog->snapshots, catalog->snapshot_count,
                                          sizeof *listed, listed_order);
        if (known) {
            listed->commit = known->commit;
            known->commit = NULL;
        }
    }
    fresh.intact = catalog->intact;
    fresh.intact_count = catalog->intact_count;
    fresh.intact_capacity = catalog->intact_capacity;
    catalog->intact = NULL;
    sf_catalog_free(catalog);
    *catalog = fresh;
    return SF_OK;
}

sf_status sf_catalog_refresh(struct sf_catalog *catalog)
{
    struct listing listing = {0};
    sf_status status = list_until_settled(catalog->volume, &listing);
    if (status == SF_OK)
        return adopt(catalog, listing.entries, listing.count);
    free(listing.entries);
    return status;
}

sf_status sf_catalog_refresh_from(struct sf_catalog *catalog, const struct sf_catalog *listed)
{
    struct sf_entry *entries = sf_duplicate(listed->entries, listed->entry_count, sizeof *entries);
    SF_CHECK_MEMORY(entries);
    return adopt(catalog, entries, listed->entry_count);
}

void sf_catalog_free(struct sf_catalog *catalog)
{
    for (size_t i = 0; i < catalog->snapshot_count; i++) {
        sf_commit_free(catalog->snapshots[i].commit);
        free(catalog->snapshots[i].problem);
    }
    free(catalog->snapshots);
    free(catalog->entries);
    free(catalog->intact);
    *catalog = (struct sf_catalog){.volume = catalog->volume};
}

sf_status sf_catalog_open_with(struct sf_catalog *catalog, const char *location,
                               const struct sf_volume_options *options)
{
    *catalog = (struct sf_catalog){0};
    SF_TRY(sf_volume_open_with(location, options, &catalog->volume));
    return sf_catalog_refresh(catalog);
}

sf_status sf_catalog_open(struct sf_catalog *catalog, const char *location,
                          enum sf_volume_mode mode)
{
    return sf_catalog_open_with(catalog, location, &(struct sf_volume_options){.mode = mode});
}

void sf_catalog_close(struct sf_catalog *catalog)
{
    sf_catalog_free(catalog);
    sf_volume_close(catalog->volume);
    catalog->volume = NULL;
}

bool sf_catalog_has(const struct sf_catalog *catalog, const struct sf_name *name, bool sealed)
{
    struct sf_entry wanted = {*name, sealed};
    return sf_find(&wanted, catalog->entries, catalog->entry_count, sizeof wanted, entry_order);
}

bool sf_catalog_was_pruned(const struct sf_catalog *catalog, struct sf_id id)
{
    return sf_volume_look_for(catalog->volume, sf_name_of(SF_KIND_COMMIT, id).text) == SF_NOT_FOUND;
}

sf_status sf_catalog_blame(const struct sf_catalog *catalog, struct sf_listed *listed,
                           sf_status status)
{
    if (status != SF_DAMAGED && status != SF_UNSUPPORTED && status != SF_NOT_FOUND)
        return status;
    free(listed->problem);
    listed->problem = strdup(sf_error_message());
    /* In a bucket, a file that is pruned cannot be read to its end. */
    if (status == SF_NOT_FOUND || (status == SF_DAMAGED && catalog->volume->in_bucket))
        status = sf_catalog_was_pruned(catalog, listed->id) ? SF_NOT_FOUND : SF_DAMAGED;
    listed->status = status;
    return listed->problem ? SF_OK : sf_fail_memory();
}

static sf_status require(const struct sf_catalog *catalog, const struct sf_name *name)
{
    return sf_catalog_has(catalog, name, true)
               ? SF_OK
               : sf_fail(SF_NOT_FOUND, "%s is missing", sf_name_format(name).text);
}

static sf_status load(const struct sf_catalog *catalog, struct sf_listed *listed)
{
    if (!listed->commit)
        SF_TRY(sf_commit_read(catalog->volume, listed->id, &listed->commit));
    if (catalog->secondhand)
        return SF_OK;
    for (size_t i = 0; i < listed->commit->manifest_count; i++)
        SF_TRY(require(catalog, &listed->commit->manifests[i].name));
    for (size_t i = 0; i < listed->commit->segment_count; i++)
        SF_TRY(require(catalog, &listed->commit->segments[i]));
    return SF_OK;
}

sf_status sf_catalog_load(const struct sf_catalog *catalog, struct sf_listed *listed)
{
    return listed->status == SF_OK ? sf_catalog_blame(catalog, listed, load(catalog, listed))
                                   : SF_OK;
}

sf_status sf_catalog_load_all(const struct sf_catalog *catalog)
{
    for (size_t i = 0; i < catalog->snapshot_count; i++)
        SF_TRY(sf_catalog_load(catalog, &catalog->snapshots[i]));
    return SF_OK;
}

static sf_status find_newest(const struct sf_catalog *catalog, bool healthy,
                             const struct sf_commit **commit)
{
    *commit = NULL;
    for (size_t i = catalog->snapshot_count; i-- > 0 && !*commit;) {
        SF_TRY(sf_catalog_load(catalog, &catalog->snapshots[i]));
        const struct sf_commit *found = catalog->snapshots[i].commit;
        *commit = found && healthy && found->diverged ? NULL : found;
    }
    return SF_OK;
}

sf_status sf_catalog_newest(const struct sf_catalog *catalog, const struct sf_commit **commit)
{
    return find_newest(catalog, false, commit);
}

sf_status sf_catalog_newest_healthy(const struct sf_catalog *catalog,
                                    const struct sf_commit **commit)
{
    return find_newest(catalog, true, commit);
}

sf_status sf_catalog_check_for_losses(const struct sf_catalog *catalog)
{
    const char *location = catalog->volume->location;
    if (catalog->snapshot_count == 0 && catalog->marked_committed)
        return sf_fail(SF_DAMAGED,
                       "%s has had snapshots, but their commits are gone. Copy them back, or start "
                       "over with fresh=True",
                       location);
    for (size_t i = catalog->entry_count; i-- > 0;) {
        const struct sf_entry *entry = &catalog->entries[i];
        if (!entry->sealed)
            continue;
        if (entry->name.kind == SF_KIND_MANIFEST) {
            struct sf_name commit = {.kind = SF_KIND_COMMIT, .id = entry->name.id};
            if (!sf_catalog_has(catalog, &commit, true))
                sf_warn("passing over step %" PRId64 " of %s, which has no commit: its save has "
                        "not finished, or the file was lost",
                        entry->name.id.step, location);
            break;
        }
    }
    return SF_OK;
}

bool sf_catalog_holds_tag(const struct sf_catalog *catalog, const struct sf_listed *listed)
{
    const char *tag = listed->commit ? listed->commit->tag : NULL;
    const struct sf_listed *end = catalog->snapshots + catalog->snapshot_count;
    for (const struct sf_listed *later = listed + 1; tag && later < end; later++)
        if (later->commit && later->commit->tag && strcmp(later->commit->tag, tag) == 0)
            return false;
    return tag != NULL;
}

struct sf_snapshot_info sf_catalog_info(const struct sf_catalog *catalog,
                                        const struct sf_listed *listed, struct sf_name_text *name)
{
    *name = sf_name_of(SF_KIND_COMMIT, listed->id);
    *strrchr(name->text, '.') = '\0';
    struct sf_snapshot_info info = {
        .name = name->text,
        .status = listed->status == SF_OK            ? "ok"
                  : listed->status == SF_UNSUPPORTED ? "unsupported"
                                                     : "damaged",
        .problem = listed->problem,
        .step = listed->id.step,
        .attempt = listed->id.attempt,
    };
    const struct sf_listed *newest = catalog->snapshots + catalog->snapshot_count - 1;
    while (newest > listed && !newest->commit)
        newest--;
    info.abandoned = newest->commit && sf_commit_abandons(newest->commit, listed->id);
    const struct sf_commit *commit = listed->commit;
    if (commit) {
        info.tag = sf_catalog_holds_tag(catalog, listed) ? commit->tag : NULL;
        info.meta = commit->meta;
        info.extra = commit->extra;
        info.time_ms = commit->time_ms;
        info.tensor_count = commit->tensor_count;
        info.bytes = commit->bytes;
        info.stored_bytes = commit->stored_bytes;
        info.ranks = (uint32_t)commit->manifest_count;
        info.reason = commit->reason;
        info.changed_bytes = commit->bytes_by_cause[SF_CHANGED];
        info.second_copy_bytes = commit->bytes_by_cause[SF_SECOND_COPY];
        info.rewritten_bytes = commit->bytes_by_cause[SF_REWRITTEN];
        info.unchanged_bytes = commit->bytes_by_cause[SF_UNCHANGED];
    }
    if (commit && commit->diverged && listed->status == SF_OK) {
        info.status = "diverged";
        info.problem = commit->diverged;
    }
    return info;
}

sf_status sf_list(const char *location,
                  void (*visit)(void *context, const struct sf_snapshot_info *info), void *context)
{
    struct sf_catalog catalog;
    sf_status status = sf_catalog_open(&catalog, location, SF_VOLUME_EXISTING);
    if (status == SF_OK)
        status = sf_catalog_load_all(&catalog);
    for (size_t i = 0; status == SF_OK && i < catalog.snapshot_count; i++) {
        struct sf_name_text name;
        struct sf_snapshot_info info = sf_catalog_info(&catalog, &catalog.snapshots[i], &name);
        if (catalog.snapshots[i].status != SF_NOT_FOUND)
            visit(context, &info);
    }
    sf_catalog_close(&catalog);
    return status;
}

bool sf_is_selected(const struct sf_catalog *catalog, const struct sf_listed *listed,
                    const struct sf_selector *selector)
{
    return (selector->step < 0 || selector->step == listed->id.step) &&
           (!selector->tag || (sf_catalog_holds_tag(catalog, listed) &&
                               strcmp(listed->commit->tag, selector->tag) == 0));
}
