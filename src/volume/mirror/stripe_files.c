#include "volume/listing.h"
#include "volume/mirror/layout.h"

#include <string.h>

/* Columns with no sealed record are what is left of an unsealed segment. */
sf_status sf_stripes_list(struct sf_volume *volume, sf_segment_visitor visit, void *context)
{
    struct sf_mirror *mirror = (struct sf_mirror *)volume;
    struct sf_listing files, names = {0};
    sf_status status = sf_listing_take(&mirror->whole, &files);
    for (size_t i = 0; status == SF_OK && i < files.count; i++) {
        const struct sf_listed_name *at = &files.all[i];
        struct sf_file_name name;
        bool column = sf_layout_parse(mirror, at->name, &name) < SF_LAYOUT_RECORD;
        bool hidden =
            column ? at->sealed &&
                         sf_listing_find(
                             &files, sf_layout_name(mirror, name.text, SF_LAYOUT_RECORD).text, true)
                   : !mirror->folder && sf_is_label(at->name);
        if (!hidden)
            status = sf_listing_add(&names, name.text, at->sealed && !column);
    }
    sf_listing_tidy(&names);
    if (status == SF_OK)
        status = sf_listing_visit(&names, visit, context);
    sf_listing_free(&files);
    sf_listing_free(&names);
    return status;
}

static sf_status remove_unsealed(struct sf_mirror *mirror, const char *name)
{
    struct sf_volume *whole = &mirror->whole;
    struct sf_census before = sf_group_census(mirror->group);
    struct sf_listing files;
    sf_status status = sf_listing_take(whole, &files);
    /* An absent member may have the record. */
    bool orphaned =
        !sf_listing_find(&files, sf_layout_name(mirror, name, SF_LAYOUT_RECORD).text, true) &&
        before.absent == 0 && sf_group_census(mirror->group).changes == before.changes;
    for (size_t i = 0; status == SF_OK && i < files.count; i++) {
        const struct sf_listed_name *at = &files.all[i];
        struct sf_file_name owner;
        bool column = sf_layout_parse(mirror, at->name, &owner) < SF_LAYOUT_RECORD;
        if (strcmp(owner.text, name) == 0 && (!at->sealed || (column && orphaned)))
            status = whole->ops->remove(whole, at->name, at->sealed);
    }
    sf_listing_free(&files);
    return status;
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
    if (status == SF_DAMAGED)
        return remove_unsealed(mirror, name);
    for (size_t i = 0; i < layout.width; i++)
        SF_TRY(whole->ops->remove(whole, sf_layout_name(mirror, name, i).text, true));
    return SF_OK;
}

sf_status sf_stripes_audit(struct sf_volume *volume, const char *name, struct sf_audit *audit)
{
    struct sf_mirror *mirror = (struct sf_mirror *)volume;
    struct sf_file_name record = sf_layout_name(mirror, name, SF_LAYOUT_RECORD);
    sf_status status = sf_copies_audit(&mirror->whole, name, audit);
    if (status != SF_NOT_FOUND || !*record.text)
        return status;
    SF_TRY(sf_copies_audit(&mirror->whole, record.text, audit));
    struct sf_layout layout;
    status = sf_layout_find(mirror, name, &layout);
    for (size_t i = 0; status == SF_OK && i < layout.width; i++) {
        struct sf_file_name column = sf_layout_name(mirror, name, i);
        status = sf_copies_audit(&mirror->whole, column.text, audit);
        if (status == SF_NOT_FOUND && (status = sf_layout_find(mirror, name, &layout)) == SF_OK)
            status = sf_fail(SF_DAMAGED, "%s is missing", column.text);
    }
    if (status == SF_DAMAGED)
        sf_verdict_add(&audit->verdict, SF_BROKEN, 0, sf_error_message());
    return status == SF_DAMAGED ? SF_OK : status;
}
