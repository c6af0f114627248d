/* Lists a location, and loads its commits as they are needed. */
#include "store/catalog.h"

#include "base/log.h"
#include "base/util.h"
#include "store/tags.h"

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

/* A prune may take a commit just as it is being tagged. The snapshot lives on in the record. */
static sf_status imply_commits(struct listing *listing)
{
    size_t listed = listing->count;
    for (size_t i = 0; i < listed; i++) {
        struct sf_entry commit = {{.kind = SF_KIND_COMMIT, .id = listing->entries[i].name.id},
                                  .sealed = true,
                                  .implied = true};
        if (listing->entries[i].name.kind != SF_KIND_TAG || !listing->entries[i].sealed ||
            entry_order(&commit, &listing->entries[listing->count - 1]) == 0 ||
            sf_find(&commit, listing->entries, listed, sizeof commit, entry_order))
            continue;
        SF_TRY(sf_grow(&listing->entries, listing->count, &listing->capacity, sizeof commit));
        listing->entries[listing->count++] = commit;
    }
    if (listing->count > listed)
        sf_sort(listing->entries, listing->count, sizeof *listing->entries, entry_order);
    return SF_OK;
}

/* Records that `known` has read stay read. */
static sf_status adopt_tags(struct sf_catalog *fresh, const struct sf_catalog *known)
{
    size_t record_capacity = 0, pin_capacity = 0;
    for (size_t i = 0; i < fresh->entry_count; i++) {
        const struct sf_name *name = &fresh->entries[i].name;
        if (name->kind < SF_KIND_UNTAG || !fresh->entries[i].sealed || sf_is_notice(name))
            continue;
        if (fresh->tag_record_count + fresh->pin_count == SF_MAX_TAG_RECORDS)
            return sf_fail(SF_INVALID, "the location holds over %d files of tags. Move some away",
                           SF_MAX_TAG_RECORDS);
        if (name->kind == SF_KIND_PIN) {
            SF_TRY(sf_grow(&fresh->pins, fresh->pin_count, &pin_capacity, sizeof name->id));
            fresh->pins[fresh->pin_count++] = name->id;
            continue;
        }
        struct sf_tag_record record = {.name = *name};
        SF_TRY(
            sf_grow(&fresh->tag_records, fresh->tag_record_count, &record_capacity, sizeof record));
        const struct sf_tag_record *before = sf_find(
            name, known->tag_records, known->tag_record_count, sizeof record, sf_name_order);
        if (before) {
            record.after = before->after;
            SF_TRY(sf_copy_text(before->tag, &record.tag));
        }
        fresh->tag_records[fresh->tag_record_count++] = record;
    }
    return SF_OK;
}

static int listed_order(const void *a, const void *b)
{
    return sf_id_order(((const struct sf_listed *)a)->id, ((const struct sf_listed *)b)->id);
}

/* Takes over the entries, after a failure too. */
static sf_status adopt(struct sf_catalog *catalog, struct sf_entry *entries, size_t count,
                       const struct sf_catalog *known_tags)
{
    struct sf_catalog fresh = {.volume = catalog->volume, .entry_count = count};
    fresh.entries = entries;
    fresh.snapshots = sf_allocate(count, sizeof *fresh.snapshots);
    sf_status status = fresh.snapshots ? adopt_tags(&fresh, known_tags) : sf_fail_memory();
    if (status != SF_OK) {
        sf_catalog_free(&fresh);
        return status;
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

/* A record that cannot be read must not stop a job. Sets `stale` if one has gone meanwhile. */
static sf_status read_tag_records(struct sf_catalog *catalog, bool *stale)
{
    struct sf_error error = {0};
    *stale = false;
    for (size_t i = 0; i < catalog->tag_record_count; i++) {
        struct sf_tag_record *record = &catalog->tag_records[i];
        sf_status status = record->tag    ? SF_OK
                           : error.status ? error.status
                                          : sf_tag_record_read(catalog->volume, record, NULL);
        if (status == SF_UNREACHABLE || status == SF_NO_MEMORY)
            sf_error_keep(&error, status);
        if (status != SF_OK)
            SF_TRY(sf_copy_text(sf_error_message(), &record->problem));
        *stale |= status == SF_NOT_FOUND;
        /* The next job's commits must come after it, even if those that it followed are gone. */
        catalog->highest_attempt = (uint32_t)sf_max(catalog->highest_attempt, record->after >> 32);
    }
    return sf_error_raise(&error);
}

sf_status sf_catalog_refresh_names(struct sf_catalog *catalog)
{
    struct listing listing = {0};
    sf_status status = list_until_settled(catalog->volume, &listing);
    if (status == SF_OK)
        status = imply_commits(&listing);
    if (status == SF_OK)
        return adopt(catalog, listing.entries, listing.count, catalog);
    free(listing.entries);
    return status;
}

sf_status sf_catalog_refresh(struct sf_catalog *catalog)
{
    bool stale = true;
    for (int round = 0; stale && round < MAX_LISTINGS; round++) {
        SF_TRY(sf_catalog_refresh_names(catalog));
        SF_TRY(read_tag_records(catalog, &stale));
    }
    return SF_OK;
}

sf_status sf_catalog_refresh_from(struct sf_catalog *catalog, const struct sf_catalog *listed)
{
    struct sf_entry *entries = sf_duplicate(listed->entries, listed->entry_count, sizeof *entries);
    SF_CHECK_MEMORY(entries);
    bool stale;
    SF_TRY(adopt(catalog, entries, listed->entry_count, listed));
    return read_tag_records(catalog, &stale);
}

void sf_catalog_free(struct sf_catalog *catalog)
{
    for (size_t i = 0; i < catalog->snapshot_count; i++) {
        sf_commit_free(catalog->snapshots[i].commit);
        free(catalog->snapshots[i].problem);
    }
    for (size_t i = 0; i < catalog->tag_record_count; i++)
        sf_tag_record_clear(&catalog->tag_records[i]);
    free(catalog->tag_records);
    free(catalog->pins);
    free(catalog->snapshots);
    free(catalog->entries);
    free(catalog->intact);
    *catalog = (struct sf_catalog){.volume = catalog->volume};
}

sf_status sf_catalog_append(struct sf_catalog *catalog, struct sf_id newest)
{
    struct sf_listed *all =
        reallocarray(catalog->snapshots, catalog->snapshot_count + 1, sizeof *all);
    SF_CHECK_MEMORY(all);
    catalog->snapshots = all;
    all[catalog->snapshot_count++] = (struct sf_listed){.id = newest, .files_seen = true};
    return SF_OK;
}

void sf_catalog_forget(struct sf_catalog *catalog, struct sf_id id)
{
    struct sf_listed *listed = sf_catalog_find(catalog, id);
    if (!listed)
        return;
    sf_commit_free(listed->commit);
    free(listed->problem);
    size_t later = --catalog->snapshot_count - (size_t)(listed - catalog->snapshots);
    memmove(listed, listed + 1, later * sizeof *listed);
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
    struct sf_entry wanted = {.name = *name, .sealed = sealed};
    return sf_find(&wanted, catalog->entries, catalog->entry_count, sizeof wanted, entry_order);
}

bool sf_catalog_lacks_commit(const struct sf_catalog *catalog, struct sf_id id)
{
    struct sf_entry wanted = {{.kind = SF_KIND_COMMIT, .id = id}, .sealed = true};
    const struct sf_entry *found =
        sf_find(&wanted, catalog->entries, catalog->entry_count, sizeof wanted, entry_order);
    return !found || found->implied;
}

struct sf_listed *sf_catalog_find(const struct sf_catalog *catalog, struct sf_id id)
{
    return sf_find(&(struct sf_listed){.id = id}, catalog->snapshots, catalog->snapshot_count,
                   sizeof(struct sf_listed), listed_order);
}

static bool copies_commit(const struct sf_name *record, struct sf_id id)
{
    return record->kind == SF_KIND_TAG && sf_id_order(record->id, id) == 0;
}

bool sf_catalog_was_pruned(const struct sf_catalog *catalog, struct sf_id id)
{
    for (size_t i = 0; i < catalog->tag_record_count; i++) {
        const struct sf_name *name = &catalog->tag_records[i].name;
        if (copies_commit(name, id) &&
            sf_volume_look_for(catalog->volume, sf_name_format(name).text) != SF_NOT_FOUND)
            return false;
    }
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

static sf_status read_commit(const struct sf_catalog *catalog, struct sf_listed *listed)
{
    sf_status status = sf_commit_read(catalog->volume, listed->id, &listed->commit);
    bool gone = status == SF_NOT_FOUND;
    for (size_t i = 0; gone && !listed->commit && i < catalog->tag_record_count; i++) {
        struct sf_tag_record record = {.name = catalog->tag_records[i].name};
        if (copies_commit(&record.name, listed->id))
            status = sf_tag_record_read(catalog->volume, &record, &listed->commit);
        sf_tag_record_clear(&record);
    }
    return status;
}

static sf_status load(const struct sf_catalog *catalog, struct sf_listed *listed)
{
    if (!listed->commit)
        SF_TRY(read_commit(catalog, listed));
    if (catalog->secondhand || listed->files_seen)
        return SF_OK;
    for (size_t i = 0; i < listed->commit->manifest_count; i++)
        SF_TRY(require(catalog, &listed->commit->manifests[i].name));
    for (size_t i = 0; i < listed->commit->segment_count; i++)
        SF_TRY(require(catalog, &listed->commit->segments[i]));
    listed->files_seen = true;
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
    return tag && sf_tags_held_by(catalog, tag, listed->id);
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
        info.tag = sf_tags_next(catalog, listed, &(size_t){0});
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
           (!selector->tag || sf_tags_held_by(catalog, selector->tag, listed->id));
}
