/* Lists, looks up, removes and audits segments, whether they are striped or whole. */
#include "volume/batch.h"
#include "volume/listing.h"
#include "volume/mirror/layout.h"

static uint64_t epoch_of(struct sf_mirror *mirror)
{
    return mirror->leftovers.started + sf_group_census(mirror->group).changes;
}

/* Columns with no sealed record are what is left of an unsealed segment. */
static sf_status sort_out(struct sf_mirror *mirror, const struct sf_listing *files,
                          struct sf_listing *names, struct sf_listing *leftovers)
{
    for (const struct sf_listed_name *at = files->all; at < files->all + files->count; at++) {
        struct sf_name_text name;
        bool column = sf_layout_parse(mirror, at->name, &name) < SF_LAYOUT_RECORD;
        if (column && at->sealed &&
            sf_listing_find(files, sf_layout_name(mirror, name.text, SF_LAYOUT_RECORD).text, true))
            continue;
        if (column || !at->sealed)
            SF_TRY(sf_listing_add(leftovers, at->name, at->sealed));
        if (column || mirror->folder || !sf_is_label(at->name))
            SF_TRY(sf_listing_add(names, name.text, at->sealed && !column));
    }
    sf_listing_tidy(names);
    return SF_OK;
}

/* Free `names` after a failure too. */
static sf_status take_stock(struct sf_mirror *mirror, struct sf_listing *names)
{
    struct sf_listing files, found = {0};
    uint64_t epoch = epoch_of(mirror);
    sf_status status = sf_listing_take(&mirror->whole, &files);
    if (status == SF_OK && files.count > 0)
        status = sort_out(mirror, &files, names, &found);
    sf_listing_free(&files);
    struct sf_leftovers *leftovers = &mirror->leftovers;
    pthread_mutex_lock(&leftovers->lock);
    sf_listing_free(&leftovers->files);
    leftovers->files = found;
    leftovers->known = status == SF_OK;
    leftovers->epoch = epoch;
    pthread_mutex_unlock(&leftovers->lock);
    return status;
}

sf_status sf_stripes_list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    struct sf_listing names = {0};
    sf_status status = take_stock((struct sf_mirror *)volume, &names);
    if (status == SF_OK)
        status = sf_listing_visit(&names, visit, context);
    sf_listing_free(&names);
    return status;
}

static sf_status know_leftovers(struct sf_mirror *mirror)
{
    struct sf_leftovers *leftovers = &mirror->leftovers;
    uint64_t epoch = epoch_of(mirror);
    pthread_mutex_lock(&leftovers->lock);
    bool known = leftovers->known && leftovers->epoch == epoch;
    pthread_mutex_unlock(&leftovers->lock);
    struct sf_listing unused = {0};
    sf_status status = known ? SF_OK : take_stock(mirror, &unused);
    sf_listing_free(&unused);
    return status;
}

static bool is_leftover(struct sf_mirror *mirror, const char *file, bool sealed)
{
    pthread_mutex_lock(&mirror->leftovers.lock);
    bool found = sf_listing_find(&mirror->leftovers.files, file, sealed);
    pthread_mutex_unlock(&mirror->leftovers.lock);
    return found;
}

/* The record may have been sealed since the listing, or be on a member that is absent. */
static bool has_no_record(struct sf_mirror *mirror, const char *record)
{
    struct sf_census before = sf_group_census(mirror->group);
    return sf_copies_check_free(mirror, record) == SF_OK && before.absent == 0 &&
           sf_group_census(mirror->group).changes == before.changes;
}

static sf_status remove_unsealed(struct sf_mirror *mirror, const char *name)
{
    struct sf_volume *whole = &mirror->whole;
    struct sf_name_text record = sf_layout_name(mirror, name, SF_LAYOUT_RECORD);
    SF_TRY(know_leftovers(mirror));
    if (is_leftover(mirror, name, false))
        SF_TRY(whole->ops->remove(whole, name, false));
    /* The record goes first, so that it cannot be sealed once its columns start to go. */
    if (is_leftover(mirror, record.text, false))
        SF_TRY(whole->ops->remove(whole, record.text, false));
    for (size_t i = 0; i < SF_MAX_MEMBERS; i++) {
        struct sf_name_text column = sf_layout_name(mirror, name, i);
        if (is_leftover(mirror, column.text, false))
            SF_TRY(whole->ops->remove(whole, column.text, false));
        if (is_leftover(mirror, column.text, true) && has_no_record(mirror, record.text))
            SF_TRY(whole->ops->remove(whole, column.text, true));
    }
    return SF_OK;
}

sf_status sf_stripes_remove(struct sf_volume *volume, const char *name, bool sealed)
{
    struct sf_mirror *mirror = (struct sf_mirror *)volume;
    struct sf_volume *whole = &mirror->whole;
    if (!sealed)
        return remove_unsealed(mirror, name);
    SF_TRY(whole->ops->remove(whole, name, true));
    struct sf_layout layout;
    sf_status status = sf_layout_find(mirror, name, &layout);
    if (status != SF_OK && status != SF_DAMAGED)
        return status == SF_NOT_FOUND ? SF_OK : status;
    SF_TRY(whole->ops->remove(whole, sf_layout_name(mirror, name, SF_LAYOUT_RECORD).text, true));
    /* A damaged record does not say how many columns there were. */
    for (size_t i = 0; i < (status == SF_OK ? layout.width : SF_MAX_MEMBERS); i++)
        SF_TRY(whole->ops->remove(whole, sf_layout_name(mirror, name, i).text, true));
    return SF_OK;
}

/* A name that is too long has no record. */
static bool may_have_record(const struct sf_mirror *mirror, const char *name)
{
    return *sf_layout_name(mirror, name, SF_LAYOUT_RECORD).text;
}

static bool may_be_striped(const struct sf_mirror *mirror, const struct sf_lookup *whole)
{
    return whole->status == SF_NOT_FOUND && may_have_record(mirror, whole->name.text);
}

static struct sf_lookup lookup_of_record(const struct sf_mirror *mirror, const char *name)
{
    return (struct sf_lookup){sf_layout_name(mirror, name, SF_LAYOUT_RECORD), .status = SF_PENDING};
}

sf_status sf_stripes_look_up(struct sf_volume *volume, struct sf_lookup *lookups, size_t count,
                             bool read)
{
    struct sf_mirror *mirror = (struct sf_mirror *)volume;
    SF_TRY(sf_copies_look_up(&mirror->whole, lookups, count, read));
    struct sf_lookup *records = sf_allocate(count, sizeof *records);
    SF_CHECK_MEMORY(records);
    size_t asked = 0;
    for (size_t i = 0; i < count; i++)
        if (may_be_striped(mirror, &lookups[i]))
            records[asked++] = lookup_of_record(mirror, lookups[i].name.text);
    sf_status status = sf_copies_look_up(&mirror->whole, records, asked, false);
    const struct sf_lookup *record = records;
    for (size_t i = 0; status == SF_OK && i < count; i++)
        if (may_be_striped(mirror, &lookups[i])) {
            lookups[i].status = record->status == SF_OK && read ? SF_PENDING : record->status;
            record++;
        }
    free(records);
    return status;
}

struct files {
    struct sf_name_text *all;
    size_t count, capacity;
};

static sf_status add_file(struct files *files, struct sf_name_text name)
{
    SF_TRY(sf_grow(&files->all, files->count, &files->capacity, sizeof name));
    files->all[files->count++] = name;
    return SF_OK;
}

/* A segment whose record could not be made out is removed at once, by itself. */
static sf_status sort_files(struct sf_mirror *mirror, const struct sf_name_text *name,
                            const struct sf_lookup *record, struct files *tops,
                            struct files *columns)
{
    struct sf_layout layout;
    if (record->status == SF_NOT_FOUND)
        return add_file(tops, *name);
    if (record->status != SF_OK ||
        sf_layout_parse_record((struct sf_decoder){.at = record->data, .left = record->size},
                               record->name.text, &layout) != SF_OK)
        return sf_stripes_remove(&mirror->base, name->text, true);
    for (size_t i = 0; i < layout.width; i++)
        SF_TRY(add_file(columns, sf_layout_name(mirror, name->text, i)));
    SF_TRY(add_file(tops, *name));
    return add_file(tops, record->name);
}

static sf_status sort_batch(struct sf_mirror *mirror, const struct sf_name_text *names,
                            size_t count, struct files *tops, struct files *columns)
{
    struct sf_lookup *records = sf_allocate(count, sizeof *records);
    SF_CHECK_MEMORY(records);
    size_t asked = 0;
    for (size_t i = 0; i < count; i++)
        if (may_have_record(mirror, names[i].text))
            records[asked++] = lookup_of_record(mirror, names[i].text);
    sf_status status = sf_copies_look_up(&mirror->whole, records, asked, true);
    for (size_t i = 0, next = 0; status == SF_OK && i < count; i++)
        status = may_have_record(mirror, names[i].text)
                     ? sort_files(mirror, &names[i], &records[next++], tops, columns)
                     : add_file(tops, names[i]);
    sf_lookups_free(records, asked);
    return status;
}

/* The records go before the columns, as for one segment. */
sf_status sf_stripes_remove_many(struct sf_volume *volume, const struct sf_name_text *names,
                                 size_t count)
{
    enum { RECORDS_AT_ONCE = 1024 };
    struct sf_mirror *mirror = (struct sf_mirror *)volume;
    struct files tops = {0}, columns = {0};
    sf_status status = sf_group_require(mirror->group, SF_TO_DELETE, NULL);
    for (size_t first = 0; status == SF_OK && first < count; first += RECORDS_AT_ONCE)
        status = sort_batch(mirror, names + first, sf_min(count - first, RECORDS_AT_ONCE), &tops,
                            &columns);
    if (status == SF_OK)
        status = sf_volume_remove_many(&mirror->whole, tops.all, tops.count);
    if (status == SF_OK)
        status = sf_volume_remove_many(&mirror->whole, columns.all, columns.count);
    free(tops.all);
    free(columns.all);
    return status;
}

static sf_status audit_files(struct sf_volume *volume, const char *name, struct sf_audit *audit)
{
    struct sf_mirror *mirror = (struct sf_mirror *)volume;
    struct sf_name_text record = sf_layout_name(mirror, name, SF_LAYOUT_RECORD);
    sf_status status = sf_copies_audit(&mirror->whole, name, audit);
    if (status != SF_NOT_FOUND || !*record.text)
        return status;
    SF_TRY(sf_copies_audit(&mirror->whole, record.text, audit));
    struct sf_layout layout;
    status = sf_layout_find(mirror, name, &layout);
    for (size_t i = 0; status == SF_OK && i < layout.width; i++) {
        struct sf_name_text column = sf_layout_name(mirror, name, i);
        status = sf_copies_audit(&mirror->whole, column.text, audit);
        if (status == SF_NOT_FOUND && (status = sf_layout_find(mirror, name, &layout)) == SF_OK)
            status = sf_fail(SF_DAMAGED, "%s is missing", column.text);
    }
    if (status == SF_DAMAGED)
        sf_verdict_add(&audit->verdict, SF_BROKEN, 0, sf_error_message());
    return status == SF_DAMAGED ? SF_OK : status;
}

/* What is beyond repair gets no more copies, so one failed read must not decide that. */
sf_status sf_stripes_audit(struct sf_volume *volume, const char *name, struct sf_audit *audit)
{
    struct sf_verdict before = audit->verdict;
    SF_TRY(audit_files(volume, name, audit));
    if (!audit->repair || audit->verdict.health != SF_BROKEN)
        return SF_OK;
    before.repaired = audit->verdict.repaired;
    audit->verdict = before;
    return audit_files(volume, name, audit);
}
