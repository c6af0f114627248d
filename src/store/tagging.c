/*
 * A prune removes commits, lists again, and only then removes manifests and data. This writes a
 * pin, and then looks for the commit. So either the tag fails, or the prune sees the pin or the
 * record and spares the rest. The commit itself may still go, which is why the record has a copy.
 */
#include "store/tagging.h"

#include "base/log.h"
#include "base/util.h"
#include "store/lease.h"
#include "store/spot_check.h"
#include "store/tags.h"
#include "volume/record.h"

static sf_status look_again(struct sf_catalog *catalog)
{
    SF_TRY(sf_catalog_refresh(catalog));
    return sf_catalog_load_all(catalog);
}

static sf_status write_record(const struct sf_catalog *catalog, const char *tag, struct sf_id id,
                              const struct sf_commit *commit, struct sf_name *name)
{
    uint32_t number = 0;
    uint64_t after = sf_id_age(sf_catalog_last(catalog));
    for (size_t i = 0; i < catalog->entry_count; i++)
        if (sf_is_tag_record(catalog->entries[i].name.kind))
            number = (uint32_t)sf_max(number, catalog->entries[i].name.rank);
    for (size_t i = 0; i < catalog->tag_record_count; i++)
        after = sf_max(after, catalog->tag_records[i].after);
    if (number == UINT32_MAX || (commit && catalog->tag_record_count >= SF_MAX_TAG_RECORDS / 2))
        return sf_fail(SF_INVALID, "the run has the records of %d tags. Delete some, and prune it",
                       SF_MAX_TAG_RECORDS / 2);
    *name = (struct sf_name){commit ? SF_KIND_TAG : SF_KIND_UNTAG, number + 1,
                             sf_tag_record_digest(tag), id};
    char text[SF_MAX_TAG_BYTES + 1];
    snprintf(text, sizeof text, "%s", tag);
    struct sf_tag_record record = {
        .name = *name, .tag = text, .after = sf_max(after, sf_id_age(id))};
    return sf_tag_record_write(catalog->volume, &record, commit);
}

/* A run that no job prunes would otherwise gather a record for each move. */
static sf_status remove_spent(struct sf_catalog *catalog)
{
    SF_TRY(look_again(catalog));
    for (size_t i = 0; i < catalog->entry_count; i++) {
        const struct sf_entry *entry = &catalog->entries[i];
        if (sf_is_tag_record(entry->name.kind) && sf_tags_is_spent(catalog, entry, true))
            SF_TRY(catalog->volume->ops->remove(catalog->volume, sf_name_format(&entry->name).text,
                                                entry->sealed));
    }
    return SF_OK;
}

static void warn_of_leftovers(const struct sf_catalog *catalog, sf_status status)
{
    if (status != SF_OK)
        sf_warn("a small file stays in %s until a later prune: %s", catalog->volume->location,
                sf_error_message());
}

static sf_status find_whole(const struct sf_catalog *catalog, struct sf_id id,
                            const struct sf_commit **commit)
{
    const struct sf_listed *listed = sf_catalog_find(catalog, id);
    if (!listed || listed->status == SF_NOT_FOUND)
        return sf_fail(SF_NOT_FOUND, "it was pruned just now. Tag a later step");
    *commit = listed->commit;
    return listed->status == SF_OK
               ? SF_OK
               : sf_fail(listed->status, "%s. Tag an intact step", listed->problem);
}

/* A job of a release that knows no records would prune the snapshot all the same. */
static sf_status check_job_heeds(struct sf_catalog *catalog)
{
    const struct sf_commit *newest;
    SF_TRY(sf_catalog_newest(catalog, &newest));
    if (!newest || newest->heeds_tag_records || newest->id.attempt < catalog->highest_attempt)
        return SF_OK;
    sf_status status = sf_lease_check_free(&(struct sf_lease){0}, catalog);
    return status != SF_SUPERSEDED
               ? status
               : sf_fail(SF_UNSUPPORTED,
                         "the job there runs an older stillframe, which would prune "
                         "it all the same. Upgrade the job, or copy the step");
}

static sf_status give_notice(const struct sf_catalog *catalog, struct sf_id id)
{
    struct sf_name notice = sf_notice_name(id);
    if (catalog->snapshot_count <= SF_FEW_SNAPSHOTS || !sf_lease_holder(catalog) ||
        sf_catalog_has(catalog, &notice, true))
        return SF_OK;
    sf_status status = sf_record_write(catalog->volume, sf_name_format(&notice).text, NULL, 0);
    return status == SF_EXISTS ? SF_OK : status;
}

static sf_status tag_pinned(struct sf_catalog *catalog, const char *tag, const struct sf_name *pin)
{
    struct sf_volume *volume = catalog->volume;
    const struct sf_commit *commit;
    struct sf_name record;
    SF_TRY(look_again(catalog));
    SF_TRY(find_whole(catalog, pin->id, &commit));
    SF_TRY(give_notice(catalog, pin->id));
    SF_TRY(write_record(catalog, tag, pin->id, commit, &record));
    sf_status status = sf_volume_look_for(volume, sf_name_format(pin).text);
    if (status != SF_NOT_FOUND)
        return status;
    SF_TRY(volume->ops->remove(volume, sf_name_format(&record).text, true));
    return sf_fail(SF_LOST, "a prune took this command for dead. Check that the machines' clocks "
                            "agree, and run it again");
}

static sf_status set(struct sf_catalog *catalog, const char *tag, struct sf_id id)
{
    struct sf_volume *volume = catalog->volume;
    const struct sf_commit *commit;
    SF_TRY(sf_check_tag(tag));
    SF_TRY(sf_catalog_load_all(catalog));
    SF_TRY(find_whole(catalog, id, &commit));
    if (sf_tags_held_by(catalog, tag, id) && sf_tags_check(catalog, tag) == SF_OK)
        return SF_OK;
    SF_TRY(check_job_heeds(catalog));
    struct sf_name pin = {SF_KIND_PIN, (uint32_t)sf_random(), (uint32_t)(sf_wall_time_ms() / 1000),
                          id};
    SF_TRY(sf_record_write(volume, sf_name_format(&pin).text, NULL, 0));
    struct sf_error error = {0};
    sf_error_keep(&error, tag_pinned(catalog, tag, &pin));
    /* A record that is on its way to a store may yet arrive, and needs its snapshot then. */
    if (error.status != SF_UNREACHABLE)
        warn_of_leftovers(catalog, volume->ops->remove(volume, sf_name_format(&pin).text, true));
    if (error.status == SF_OK)
        warn_of_leftovers(catalog, remove_spent(catalog));
    return sf_error_raise(&error);
}

sf_status sf_tag_set(struct sf_catalog *catalog, const char *tag, struct sf_id id)
{
    sf_status status = set(catalog, tag, id);
    return sf_in_context(status, "cannot tag step %" PRId64 " of %s", id.step,
                         catalog->volume->location);
}

sf_status sf_tag_release(struct sf_catalog *catalog, const char *tag, struct sf_id *holder)
{
    SF_TRY(sf_check_tag(tag));
    SF_TRY(sf_catalog_load_all(catalog));
    struct sf_claim claim = sf_tags_claim(catalog, tag);
    const struct sf_tag_record *unreadable = sf_tags_unreadable(catalog, tag);
    if (!claim.held && !unreadable)
        return sf_fail(SF_NOT_FOUND, "%s has no tag \"%s\"", catalog->volume->location, tag);
    *holder = unreadable ? unreadable->name.id : claim.holder;
    struct sf_name record;
    sf_status status = write_record(catalog, tag, *holder, NULL, &record);
    if (status == SF_OK)
        warn_of_leftovers(catalog, remove_spent(catalog));
    return sf_in_context(status, "cannot delete the tag \"%s\" of %s", tag,
                         catalog->volume->location);
}

static sf_status copy_claim(const struct sf_catalog *from, struct sf_catalog *to, const char *tag)
{
    struct sf_claim ours = sf_tags_claim(from, tag), theirs = sf_tags_claim(to, tag);
    const struct sf_listed *copy = sf_catalog_find(to, ours.holder);
    /* A job at the destination has saved with that tag since. */
    if (ours.record && !theirs.record && sf_id_age(theirs.holder) > ours.record->after)
        return SF_OK;
    if (!ours.held)
        return theirs.held ? sf_tag_release(to, tag, &theirs.holder) : SF_OK;
    return copy && copy->status == SF_OK ? sf_tag_set(to, tag, ours.holder) : SF_OK;
}

sf_status sf_tags_copy(const struct sf_catalog *from, struct sf_catalog *to,
                       const struct sf_selector *selector)
{
    bool all = selector->step < 0 && !selector->tag;
    for (size_t i = 0; i < from->tag_record_count; i++) {
        const struct sf_tag_record *record = &from->tag_records[i];
        const struct sf_listed *listed = sf_catalog_find(from, record->name.id);
        if (record->tag && sf_tags_claim(from, record->tag).record == record &&
            (all || (listed && sf_is_selected(from, listed, selector))))
            SF_TRY(copy_claim(from, to, record->tag));
    }
    return selector->tag ? copy_claim(from, to, selector->tag) : SF_OK;
}
