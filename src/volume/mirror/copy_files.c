/* Lists and removes whole segments on all members. */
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

/* What an absent member keeps of a sealed segment would bring it back, in part. */
sf_status sf_copies_remove(struct sf_volume *whole, const char *name, bool sealed)
{
    struct sf_mirror *mirror = sf_mirror_of_whole(whole);
    struct sf_roster roster;
    SF_TRY(sf_group_require(mirror->group, sealed ? SF_TO_DELETE : SF_TO_READ, &roster));
    SF_EACH (member, roster.present) {
        struct sf_volume *volume;
        sf_status status = sf_mirror_member(mirror, member, SF_VOLUME_EXISTING, &volume);
        if (status == SF_OK)
            status = volume->ops->remove(volume, name, sealed);
        if (status == SF_UNREACHABLE)
            sf_member_blame(&mirror->group->members[member], status);
        if (status == SF_OK || status == SF_NOT_FOUND || (!sealed && sf_may_go_round(status)))
            continue;
        /* A member that has gone just now must not fail a job that could do without it. */
        if (status == SF_UNREACHABLE)
            SF_TRY(sf_group_require(mirror->group, SF_TO_DELETE, NULL));
        sf_error_prefix("on %s", mirror->group->members[member].given);
        if (status == SF_IO)
            sf_error_append(". To give that member up, leave it out and use --replace");
        return status;
    }
    return SF_OK;
}
