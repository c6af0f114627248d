/* How much more a mirror will take, given that each copy needs a place of its own. */
#include "volume/mirror/group.h"

/* Directories on one file system each report all of its room. */
static size_t count_sharers(struct sf_volume *const *roots, const uint64_t *capacities,
                            sf_members present, size_t member)
{
    size_t count = 1;
    SF_EACH (other, present & ~sf_just(member))
        count += roots[other]->hardware == roots[member]->hardware &&
                 capacities[other] == capacities[member];
    return count;
}

static int larger_first(const void *a, const void *b)
{
    return SF_COMPARE(*(const uint64_t *)b, *(const uint64_t *)a);
}

/* The N roomiest places hold at most N of the copies, so the others must hold the rest. */
static uint64_t room_after_copies(uint64_t places[SF_MAX_MEMBERS], uint32_t copies)
{
    uint64_t rest = 0, room = UINT64_MAX;
    sf_sort(places, SF_MAX_MEMBERS, sizeof *places, larger_first);
    for (size_t i = SF_MAX_MEMBERS; i-- > 0;) {
        rest += places[i];
        if (i < copies)
            room = sf_min(room, rest / (copies - i));
    }
    return room;
}

uint64_t sf_mirror_room_bytes(struct sf_volume *volume)
{
    struct sf_mirror *mirror = (struct sf_mirror *)volume;
    struct sf_roster roster = sf_group_roster(mirror->group);
    struct sf_volume *roots[SF_MAX_MEMBERS];
    uint64_t rooms[SF_MAX_MEMBERS], capacities[SF_MAX_MEMBERS], places[SF_MAX_MEMBERS] = {0};
    SF_EACH (member, roster.present) {
        struct sf_volume *root = roots[member] = sf_group_root(mirror->group, member);
        rooms[member] = root ? sf_volume_room_bytes(root) : UINT64_MAX;
        if (!root || rooms[member] > UINT64_MAX / SF_MAX_MEMBERS)
            return UINT64_MAX;
        capacities[member] = root->ops->capacity_bytes(root);
    }
    SF_EACH (member, roster.present)
        places[roster.places[member]] +=
            rooms[member] / count_sharers(roots, capacities, roster.present, member);
    return room_after_copies(places, roster.copies);
}
