/* A tag's last record decides who holds it, unless a commit made after that record has it. */
#include "store/tags.h"

#include "base/system.h"
#include "base/util.h"

/* A pin lasts for moments, unless its command was killed. */
enum { PIN_SECONDS = 3600 };

#define EACH_RECORD(each, catalog)                                                                 \
    for (const struct sf_tag_record *(each) = (catalog)->tag_records;                              \
         (each) && (each) < (catalog)->tag_records + (catalog)->tag_record_count; (each)++)

static bool is_later(const struct sf_tag_record *a, const struct sf_tag_record *b)
{
    return a->name.rank != b->name.rank ? a->name.rank > b->name.rank
                                        : sf_name_order(&a->name, &b->name) > 0;
}

/* Of a record that cannot be read, only the digest in its name is known. */
static bool may_share_tag(const struct sf_tag_record *a, const struct sf_tag_record *b)
{
    return a->name.part == b->name.part && (!a->tag || !b->tag || strcmp(a->tag, b->tag) == 0);
}

static bool is_overruled(const struct sf_catalog *catalog, const struct sf_tag_record *record)
{
    EACH_RECORD (other, catalog)
        if (other->tag && may_share_tag(other, record) && is_later(other, record))
            return true;
    return false;
}

static bool was_saved_with(const struct sf_listed *listed, const char *tag)
{
    return listed->commit && listed->commit->tag && strcmp(listed->commit->tag, tag) == 0;
}

struct sf_claim sf_tags_claim(const struct sf_catalog *catalog, const char *tag)
{
    const struct sf_tag_record *last = NULL;
    EACH_RECORD (record, catalog)
        if (record->tag && strcmp(record->tag, tag) == 0 && (!last || is_later(record, last)))
            last = record;
    for (size_t i = catalog->snapshot_count; i-- > 0;) {
        const struct sf_listed *listed = &catalog->snapshots[i];
        if (last && sf_id_age(listed->id) <= last->after)
            break;
        if (was_saved_with(listed, tag))
            return (struct sf_claim){.held = true, .holder = listed->id};
    }
    return last ? (struct sf_claim){last->name.kind == SF_KIND_TAG, last->name.id, last}
                : (struct sf_claim){0};
}

bool sf_tags_held_by(const struct sf_catalog *catalog, const char *tag, struct sf_id id)
{
    struct sf_claim claim = sf_tags_claim(catalog, tag);
    return claim.held && sf_id_order(claim.holder, id) == 0;
}

const char *sf_tags_next(const struct sf_catalog *catalog, const struct sf_listed *listed,
                         size_t *cursor)
{
    if (*cursor == 0) {
        *cursor = 1;
        if (sf_catalog_holds_tag(catalog, listed))
            return listed->commit->tag;
    }
    while (*cursor <= catalog->tag_record_count) {
        const struct sf_tag_record *record = &catalog->tag_records[(*cursor)++ - 1];
        if (record->name.kind == SF_KIND_TAG && record->tag &&
            sf_id_order(record->name.id, listed->id) == 0 && !was_saved_with(listed, record->tag) &&
            sf_tags_claim(catalog, record->tag).record == record)
            return record->tag;
    }
    return NULL;
}

const struct sf_tag_record *sf_tags_unreadable(const struct sf_catalog *catalog, const char *tag)
{
    EACH_RECORD (record, catalog)
        if (!record->tag && (!tag || record->name.part == sf_tag_record_digest(tag)) &&
            !is_overruled(catalog, record))
            return record;
    return NULL;
}

sf_status sf_tags_check(const struct sf_catalog *catalog, const char *tag)
{
    const struct sf_tag_record *record = sf_tags_unreadable(catalog, tag);
    if (!record)
        return SF_OK;
    return sf_fail(SF_DAMAGED,
                   "the record of a tag on step %" PRId64 " of %s cannot be read: %s. Set or "
                   "delete that tag again with `stillframe tag`",
                   record->name.id.step, catalog->volume->location, record->problem);
}

bool sf_tags_pinned(const struct sf_catalog *catalog, struct sf_id id)
{
    for (size_t i = 0; i < catalog->pin_count; i++)
        if (sf_id_order(catalog->pins[i], id) == 0)
            return true;
    return false;
}

bool sf_tags_shield(const struct sf_catalog *catalog, const struct sf_listed *listed)
{
    EACH_RECORD (record, catalog)
        if (!record->tag && record->name.kind == SF_KIND_TAG &&
            sf_id_order(record->name.id, listed->id) == 0 && !is_overruled(catalog, record))
            return true;
    return sf_tags_next(catalog, listed, &(size_t){0}) || sf_tags_pinned(catalog, listed->id);
}

/* Whether some snapshot might get the tag back, were the release to go. */
static bool holds_back_any(const struct sf_catalog *catalog, const struct sf_tag_record *release)
{
    EACH_RECORD (other, catalog)
        if (other != release && may_share_tag(other, release))
            return true;
    for (size_t i = 0; i < catalog->snapshot_count; i++) {
        const struct sf_listed *listed = &catalog->snapshots[i];
        if (sf_id_age(listed->id) <= release->after &&
            (!listed->commit || was_saved_with(listed, release->tag)))
            return true;
    }
    return false;
}

bool sf_tags_is_spent(const struct sf_catalog *catalog, const struct sf_entry *entry, bool stays)
{
    const struct sf_name *name = &entry->name;
    if (sf_is_notice(name))
        return !stays;
    if (name->kind == SF_KIND_PIN)
        return llabs(sf_wall_time_ms() / 1000 - (int64_t)name->part) > PIN_SECONDS;
    const struct sf_tag_record *record = sf_find(
        name, catalog->tag_records, catalog->tag_record_count, sizeof *record, sf_name_order);
    if (!entry->sealed || !record)
        return !stays;
    if (name->kind == SF_KIND_TAG)
        return !stays ||
               (is_overruled(catalog, record) && !sf_catalog_lacks_commit(catalog, name->id));
    return is_overruled(catalog, record) ||
           (!stays && record->tag && !holds_back_any(catalog, record));
}

void sf_tags_encode(struct sf_encoder *out, const struct sf_catalog *catalog)
{
    sf_put_u64(out, catalog->tag_record_count);
    EACH_RECORD (record, catalog) {
        sf_put_text(out, sf_name_format(&record->name).text);
        sf_put_u64(out, record->after);
        sf_put_u32(out, record->tag != NULL);
        sf_put_text(out, record->tag ? record->tag : record->problem);
    }
}

sf_status sf_tags_decode(struct sf_decoder *in, struct sf_catalog *catalog)
{
    size_t count = sf_get_count(in, sizeof(uint64_t), SF_MAX_TAG_RECORDS);
    SF_CHECK_MEMORY(catalog->tag_records = sf_allocate(count, sizeof *catalog->tag_records));
    catalog->tag_record_count = count;
    for (size_t i = 0; i < count; i++) {
        struct sf_tag_record *record = &catalog->tag_records[i];
        in->failed |= !sf_name_parse(sf_get_text(in, SF_SEGMENT_NAME_BYTES - 1), &record->name);
        record->after = sf_get_u64(in);
        char **text = sf_get_u32(in) ? &record->tag : &record->problem;
        SF_TRY(sf_copy_text(sf_get_text(in, SF_MESSAGE_BYTES), text));
    }
    return SF_OK;
}
