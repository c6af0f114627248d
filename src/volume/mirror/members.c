/* Looks at the members, and decides whether enough of them are there. */
#include "base/log.h"
#include "volume/mirror/group.h"
#include "volume/remote/remote.h"

#define PROBE_SECONDS 5.0

const char *sf_member_name(const struct sf_member *member)
{
    return member->volume ? member->volume->location : member->given;
}

uint64_t sf_places_of(const struct sf_roster *roster, sf_members members)
{
    uint64_t places = 0;
    SF_EACH (member, members)
        places |= sf_just(roster->places[member]);
    return places;
}

/* A damaged label still shows that the drive is mounted, so where it is says which it is. */
static const struct sf_label_entry *entry_of(const struct sf_label *label, struct sf_member *member)
{
    if (member->status == SF_OK)
        return member->set == label->set ? sf_label_find(label, member->id) : NULL;
    for (size_t i = 0; member->damaged_label && i < label->count; i++)
        if (sf_label_entry_is_at(&label->entries[i], sf_member_name(member)))
            return &label->entries[i];
    return NULL;
}

static const char *why_absent(const struct sf_group *group, const struct sf_member *member)
{
    if (member->status == SF_NOT_FOUND && member->volume)
        return member->blank ? "it is empty, as if its drive were not mounted"
                             : "it has files, but no label";
    if (member->status != SF_OK)
        return member->why;
    return member->set != group->label.set            ? "it belongs to another mirror"
           : sf_label_find(&group->label, member->id) ? "it is a copy of another member"
                                                      : "it has been replaced";
}

static void announce(struct sf_group *group)
{
    for (size_t i = 0; i < group->count; i++) {
        struct sf_member *member = &group->members[i];
        bool absent = !(group->roster.present & sf_just(i));
        if (absent && !member->warned_absent)
            sf_warn(group->roster.absent_places
                        ? "going on without %s: %s. Nothing is deleted meanwhile. Bring it back, "
                          "or replace it with `stillframe %s --replace`"
                        : "%s is no member, and is not used: %s. Leave it out, or take it in with "
                          "`stillframe %s --replace`",
                    sf_member_name(member), why_absent(group, member),
                    group->options.mode & SF_VOLUME_SERVE ? "serve" : "repair");
        if (!absent && member->warned_absent)
            sf_note("%s is back", sf_member_name(member));
        member->warned_absent = absent;
    }
}

static bool suffices(const struct sf_roster *roster, enum sf_need need)
{
    return sf_size_of(roster->absent_places) < (need >= SF_TO_DELETE ? 1 : roster->assured) &&
           (need != SF_TO_WRITE || sf_has_copies(roster, roster->present));
}

void sf_group_count(struct sf_group *group)
{
    const struct sf_label *label = &group->label;
    struct sf_roster roster = {.copies = label->copies, .assured = label->assured};
    uint64_t listed = 0;
    memcpy(roster.places, group->roster.places, sizeof roster.places);
    /* Members with an intact label go first, so that none loses its entry to a guess. */
    for (size_t i = 0; i < 2 * group->count; i++) {
        size_t at = i % group->count;
        struct sf_member *member = &group->members[at];
        const struct sf_label_entry *entry = entry_of(label, member);
        if (!entry || member->damaged_label != (i != at) ||
            listed & sf_just((size_t)(entry - label->entries)))
            continue;
        listed |= sf_just((size_t)(entry - label->entries));
        member->id = entry->id;
        roster.present |= sf_just(at);
        roster.places[at] = (uint8_t)entry->place;
    }
    for (size_t i = 0; i < label->count; i++)
        if (!(listed & sf_just(i)))
            roster.absent_places |= sf_just(label->entries[i].place);
    for (size_t i = 0; group->provisional && i < group->count; i++) {
        roster.copies = roster.assured = 1;
        roster.absent_places = 0;
        roster.present |= sf_just(i);
    }
    group->changes += roster.present != group->roster.present ||
                      roster.copies != group->roster.copies ||
                      memcmp(roster.places, group->roster.places, sizeof roster.places) != 0;
    group->roster = roster;
    if (group->opened && suffices(&roster, SF_TO_READ))
        announce(group);
}

/* The caller holds the monitor. */
static void set_failure(struct sf_member *member, sf_status status)
{
    member->status = status;
    member->damaged_label = false;
    snprintf(member->why, sizeof member->why, "%s", sf_error_message());
}

void sf_member_blame(struct sf_member *member, sf_status status)
{
    if (status != SF_IO && status != SF_UNREACHABLE)
        return;
    sf_lock(&member->group->monitor);
    set_failure(member, status);
    sf_group_count(member->group);
    sf_unlock(&member->group->monitor);
}

/* A server that is away is waited for only if the others cannot do without it. */
static bool give_up_on(void *context)
{
    struct sf_member *member = context;
    struct sf_group *group = member->group;
    size_t number = (size_t)(member - group->members);
    sf_lock(&group->monitor);
    struct sf_roster without = group->roster;
    bool present = without.present & sf_just(number);
    without.present &= ~sf_just(number);
    without.absent_places |= sf_just(without.places[number]);
    bool spared =
        suffices(&without, group->options.mode & SF_VOLUME_CREATE ? SF_TO_WRITE : SF_TO_READ);
    if (present && spared) {
        set_failure(member, SF_UNREACHABLE);
        sf_group_count(group);
    }
    sf_unlock(&group->monitor);
    return spared || !present;
}

struct sight {
    struct sf_volume *volume;
    struct sf_label label;
    uint64_t id;
    uint64_t expected; /* the label's generation, or 0 */
    bool blank;
};

static sf_status read_label(struct sight *sight)
{
    struct sf_volume *volume = sight->volume;
    uint64_t unused;
    if (volume->served)
        SF_TRY(volume->ops->examine(volume, &unused));
    if (volume->ops->answers && !volume->ops->answers(volume))
        return SF_UNREACHABLE;
    /* A listing grows with the ranks, and every rank opens every member. */
    sight->blank = false;
    if (sight->expected > 0 && sf_label_read_one(volume, sf_label_name(sight->expected).text,
                                                 &sight->label, &sight->id) == SF_OK)
        return SF_OK;
    return sf_label_read(volume, &sight->label, &sight->id, &sight->blank);
}

static sf_status open_and_read(struct sf_member *member, enum sf_volume_mode mode,
                               struct sight *sight)
{
    sight->blank = true;
    sf_status status = sf_volume_open_one(member->given, mode, &sight->volume);
    if (status != SF_OK)
        return status == SF_DAMAGED ? SF_IO : status;
    sight->volume->may_give_up = give_up_on;
    sight->volume->holder = member;
    return read_label(sight);
}

/* A directory that was made anew, or mounted since, is not the one that is open. */
static sf_status look_afresh(struct sf_member *member, struct sight *sight, sf_status status)
{
    struct sf_group *group = member->group;
    struct sf_volume *old = sight->volume;
    struct sf_error first = {0};
    sf_error_keep(&first, status);
    sight->volume = NULL;
    bool found = open_and_read(member, group->options.mode & SF_VOLUME_SERVE, sight) == SF_OK;
    sf_lock(&group->monitor);
    found = found && sf_grow(&group->replaced, group->replaced_count, &group->replaced_capacity,
                             sizeof(struct sf_volume *)) == SF_OK;
    if (found)
        group->replaced[group->replaced_count++] = old;
    sf_unlock(&group->monitor);
    if (found)
        return SF_OK;
    sf_volume_close(sight->volume);
    sight->volume = old;
    return sf_error_raise(&first);
}

static void take_in(struct sf_member *member, const struct sight *sight, sf_status status)
{
    struct sf_group *group = member->group;
    sf_lock(&group->monitor);
    set_failure(member, status);
    member->volume = sight->volume;
    member->blank = sight->blank;
    member->damaged_label = status == SF_DAMAGED;
    if (status == SF_OK) {
        const struct sf_label *label = &sight->label;
        member->set = label->set;
        member->generation = label->generation;
        member->id = sight->id;
        if (group->label.count == 0 ||
            (label->set == group->label.set && label->generation > group->label.generation))
            group->label = *label;
    }
    sf_group_count(group);
    sf_unlock(&group->monitor);
}

void sf_member_look(struct sf_member *member, enum sf_volume_mode mode)
{
    struct sight *sight = sf_allocate(1, sizeof *sight);
    if (!sight)
        return;
    sight->expected = member->group->opened ? 0 : member->group->options.generation;
    pthread_mutex_lock(&member->looking);
    bool was_open = (sight->volume = member->volume);
    sf_status status = was_open ? read_label(sight) : open_and_read(member, mode, sight);
    bool blank = sight->blank;
    if (was_open && (status == SF_NOT_FOUND || status == SF_IO) && member->group->opened &&
        !sf_is_remote(member->given) && (status = look_afresh(member, sight, status)) != SF_OK)
        sight->blank = blank;
    take_in(member, sight, status);
    pthread_mutex_unlock(&member->looking);
    free(sight);
}

static void look_at(struct sf_group *group, sf_members members)
{
    for (size_t i = 0; i < group->count; i++)
        if (members & sf_just(i))
            sf_member_look(&group->members[i], group->options.mode & SF_VOLUME_SERVE);
}

struct sf_roster sf_group_roster(struct sf_group *group)
{
    sf_lock(&group->monitor);
    struct sf_roster roster = group->roster;
    sf_unlock(&group->monitor);
    return roster;
}

struct sf_census sf_group_census(struct sf_group *group)
{
    sf_lock(&group->monitor);
    const struct sf_roster *roster = &group->roster;
    size_t members = group->provisional ? group->count : group->label.count;
    struct sf_census census = {members,        members - sf_size_of(roster->present),
                               roster->copies, roster->assured == roster->copies,
                               group->changes, group->label.generation};
    sf_unlock(&group->monitor);
    return census;
}

bool sf_member_confirm(struct sf_member *member)
{
    struct sf_group *group = member->group;
    sf_members itself = sf_just((size_t)(member - group->members));
    sf_lock(&group->monitor);
    struct sf_volume *volume = member->volume;
    struct sf_short_text name = sf_label_name(member->generation);
    sf_unlock(&group->monitor);
    uint64_t unused;
    sf_status status = group->provisional ? SF_OK : sf_volume_look_for(volume, name.text);
    if (status == SF_UNREACHABLE)
        sf_member_blame(member, status);
    else if (status != SF_OK || (!group->provisional && volume->served &&
                                 volume->ops->examine(volume, &unused) != SF_OK))
        look_at(group, itself);
    return sf_group_roster(group).present & itself;
}

bool sf_member_excuse(struct sf_member *member, sf_status status)
{
    if (status != SF_IO) {
        sf_member_blame(member, status);
        return status != SF_UNREACHABLE;
    }
    struct sf_error cause = {0};
    sf_error_keep(&cause, status);
    bool present = sf_member_confirm(member);
    sf_error_raise(&cause);
    return present;
}

/* The caller holds the monitor. */
static sf_status explain(struct sf_group *group, enum sf_need need)
{
    const struct sf_label *label = &group->label;
    const struct sf_roster *roster = &group->roster;
    if (need == SF_TO_DELETE)
        sf_error_set("nothing is deleted while a member is absent");
    else if (need == SF_TO_START)
        sf_error_set("%s is still being labelled, and needs all its members", group->location);
    else if (suffices(roster, SF_TO_READ))
        sf_error_set("too few members are there to keep %u copies", roster->copies);
    else
        sf_error_set("what is absent of %s may hold the only copy of a file", group->location);
    sf_status status = SF_IO;
    for (const struct sf_label_entry *entry = label->entries; entry < label->entries + label->count;
         entry++) {
        bool accounted_for = false;
        for (size_t i = 0; i < group->count; i++)
            accounted_for |= roster->present & sf_just(i)
                                 ? group->members[i].id == entry->id
                                 : sf_label_entry_is_at(entry, sf_member_name(&group->members[i]));
        if (!accounted_for)
            sf_error_append(". %s is not there", entry->location);
    }
    for (size_t i = 0; i < group->count; i++) {
        const struct sf_member *member = &group->members[i];
        if (roster->present & sf_just(i))
            continue;
        sf_error_append(". %s: %s", sf_member_name(member), why_absent(group, member));
        if (member->status == SF_UNREACHABLE && need != SF_TO_DELETE)
            status = SF_UNREACHABLE;
    }
    sf_error_append(". Bring back what is absent, or replace it with `stillframe %s --replace`",
                    group->options.mode & SF_VOLUME_SERVE ? "serve" : "repair");
    return status;
}

sf_status sf_group_require(struct sf_group *group, enum sf_need need, struct sf_roster *roster)
{
    struct sf_roster before = sf_group_roster(group);
    /* Pruning can wait, and a look at a silent server takes seconds. */
    if (!suffices(&before, need) && need != SF_TO_DELETE && group->opened)
        look_at(group, ~before.present);
    sf_lock(&group->monitor);
    sf_status status = suffices(&group->roster, need) ? SF_OK : explain(group, need);
    if (roster)
        *roster = group->roster;
    sf_unlock(&group->monitor);
    return status;
}

static void *probe(void *context)
{
    struct sf_group *group = context;
    look_at(group, ~sf_group_roster(group).present);
    sf_lock(&group->monitor);
    group->probed_at = sf_now_seconds();
    group->probing = false;
    sf_unlock(&group->monitor);
    return NULL;
}

void sf_group_probe(struct sf_group *group)
{
    sf_lock(&group->monitor);
    bool due = sf_size_of(group->roster.present) < group->count && !group->probing &&
               sf_now_seconds() - group->probed_at > PROBE_SECONDS;
    if (due) {
        sf_group_stop_probing(group);
        group->probing = group->prober_started =
            sf_thread_start(&group->prober, "sf-probe", probe, group) == SF_OK;
    }
    bool alone = due && !group->probing;
    sf_members absent = ~group->roster.present;
    sf_unlock(&group->monitor);
    if (alone)
        look_at(group, absent);
}

void sf_group_stop_probing(struct sf_group *group)
{
    if (group->prober_started)
        pthread_join(group->prober, NULL);
    group->prober_started = false;
}
