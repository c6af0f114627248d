/* Lists, looks up and removes whole segments on all members. */
#include "base/overlap.h"
#include "volume/batch.h"
#include "volume/listing.h"
#include "volume/mirror/group.h"

static sf_status list_member(struct sf_mirror *mirror, size_t member, struct sf_listing *listing)
{
    struct sf_volume *volume;
    sf_status status = sf_mirror_member(mirror, member, SF_VOLUME_EXISTING, &volume);
    if (status == SF_OK)
        status = volume->ops->list(volume, sf_listing_add, listing);
    sf_member_blame(&mirror->group->members[member], status);
    return status == SF_NOT_FOUND ? SF_OK : status;
}

static sf_status gather(struct sf_mirror *mirror, struct sf_listing *listing)
{
    enum { MAX_LOOKS = 4 };
    struct sf_group *group = mirror->group;
    sf_members listed = 0;
    sf_group_probe(group);
    for (int look = 0; look < MAX_LOOKS; look++) {
        struct sf_roster roster;
        SF_TRY(sf_group_require(group, SF_TO_READ, &roster));
        if (!(roster.present & ~listed))
            return SF_OK;
        SF_EACH (member, roster.present & ~listed) {
            sf_status status = list_member(mirror, member, listing);
            if (status != SF_IO && status != SF_UNREACHABLE)
                SF_TRY(status);
            if (status == SF_OK && sf_member_confirm(&group->members[member]))
                listed |= sf_just(member);
        }
    }
    sf_error_prefix("a member of %s keeps failing", group->location);
    return SF_IO;
}

sf_status sf_copies_list(struct sf_volume *whole, sf_segment_visitor visit, void *context)
{
    struct sf_listing listing = {0};
    sf_status status = gather(sf_mirror_of_whole(whole), &listing);
    sf_listing_tidy(&listing);
    if (status == SF_OK)
        status = sf_listing_visit(&listing, visit, context);
    sf_listing_free(&listing);
    return status;
}

static void change_status(struct sf_lookup *lookups, size_t count, sf_status from, sf_status to)
{
    for (size_t i = 0; i < count; i++)
        if (lookups[i].status == from)
            lookups[i].status = to;
}

/*
 * Each member is asked for what the ones before it lack. After any trouble the rest stays pending,
 * for a plain open, which goes round a member and knows when too few are left.
 */
sf_status sf_copies_look_up(struct sf_volume *whole, struct sf_lookup *lookups, size_t count,
                            bool read)
{
    struct sf_mirror *mirror = sf_mirror_of_whole(whole);
    struct sf_roster roster;
    bool all_answered = true;
    SF_TRY(sf_group_require(mirror->group, SF_TO_READ, &roster));
    SF_EACH (member, roster.present) {
        struct sf_volume *volume;
        sf_status status = sf_mirror_member(mirror, member, SF_VOLUME_EXISTING, &volume);
        if (status == SF_OK)
            status = sf_volume_look_up(volume, lookups, count, read);
        if (status == SF_UNREACHABLE)
            sf_member_blame(&mirror->group->members[member], status);
        all_answered &= status == SF_OK || status == SF_NOT_FOUND;
        change_status(lookups, count, SF_NOT_FOUND, SF_PENDING);
    }
    if (all_answered && sf_group_roster(mirror->group).present == roster.present)
        change_status(lookups, count, SF_PENDING, SF_NOT_FOUND);
    return SF_OK;
}

struct removal {
    struct sf_mirror *mirror;
    const struct sf_name_text *names;
    size_t count;
    bool sealed; /* if not, there is only one */
    sf_members present;
};

static sf_status remove_from(void *context, size_t member)
{
    const struct removal *it = context;
    struct sf_group *group = it->mirror->group;
    struct sf_volume *volume;
    if (!(it->present & sf_just(member)))
        return SF_OK;
    sf_status status = sf_mirror_member(it->mirror, member, SF_VOLUME_EXISTING, &volume);
    if (status == SF_OK)
        status = it->sealed ? sf_volume_remove_many(volume, it->names, it->count)
                            : volume->ops->remove(volume, it->names->text, false);
    if (status == SF_UNREACHABLE)
        sf_member_blame(&group->members[member], status);
    if (status == SF_OK || status == SF_NOT_FOUND || (!it->sealed && sf_may_go_round(status)))
        return SF_OK;
    /* A member that has gone just now must not fail a job that could do without it. */
    if (status == SF_UNREACHABLE)
        SF_TRY(sf_group_require(group, SF_TO_DELETE, NULL));
    sf_error_prefix("on %s", group->members[member].given);
    if (status == SF_IO)
        sf_error_append(". To give that member up, leave it out and use --replace");
    return status;
}

/* What an absent member keeps of a sealed segment would bring it back, in part. */
static sf_status remove_everywhere(struct removal removal)
{
    struct sf_group *group = removal.mirror->group;
    struct sf_roster roster;
    SF_TRY(sf_group_require(group, removal.sealed ? SF_TO_DELETE : SF_TO_READ, &roster));
    removal.present = roster.present;
    return sf_overlap(group->count, removal.count > 1 ? group->count : 1, remove_from, &removal);
}

sf_status sf_copies_remove(struct sf_volume *whole, const char *name, bool sealed)
{
    struct sf_name_text one;
    snprintf(one.text, sizeof one.text, "%s", name);
    return remove_everywhere(
        (struct removal){sf_mirror_of_whole(whole), &one, 1, .sealed = sealed});
}

sf_status sf_copies_remove_many(struct sf_volume *whole, const struct sf_name_text *names,
                                size_t count)
{
    return remove_everywhere(
        (struct removal){sf_mirror_of_whole(whole), names, count, .sealed = true});
}
