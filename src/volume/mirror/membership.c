/*
 * The mirror's membership. Every change is a new generation of the label, which goes to a newcomer
 * before the others. The highest that any member shows holds, and whoever writes next hands it to
 * those that lack it.
 *
 * No other thread has the group yet, except in sf_group_settle().
 */
#include "base/log.h"
#include "volume/mirror/group.h"

#define STRIPE_BYTES (4 * SF_MIB)

static enum sf_volume_mode mode_of(const struct sf_group *group, enum sf_volume_mode more)
{
    return (group->options.mode & SF_VOLUME_SERVE) | more;
}

static bool is_present(const struct sf_group *group, const struct sf_member *member)
{
    return group->roster.present & sf_just((size_t)(member - group->members));
}

static bool is_unlabelled(const struct sf_member *member)
{
    return member->status == SF_NOT_FOUND;
}

static sf_status raise_failure(const struct sf_member *member)
{
    return sf_fail(member->status, "%s", member->why);
}

/*
 * Even a volume that exists is created again, since whoever made it may have been killed before it
 * was durable.
 */
static sf_status make_sure_of_volume(struct sf_member *member)
{
    struct sf_volume *volume;
    SF_TRY(sf_volume_open_one(member->given, SF_VOLUME_CREATE, &volume));
    if (!member->volume)
        sf_member_look(member, mode_of(member->group, SF_VOLUME_EXISTING));
    sf_volume_close(volume);
    return member->volume ? SF_OK : raise_failure(member);
}

static void look_at_all(struct sf_group *group, bool only_unlabelled)
{
    for (size_t i = 0; i < group->count; i++)
        if (!only_unlabelled || is_unlabelled(&group->members[i]))
            sf_member_look(&group->members[i], mode_of(group, SF_VOLUME_EXISTING));
}

static sf_status give_label(struct sf_member *member, const struct sf_label *label, uint64_t id)
{
    sf_lock(&member->group->monitor);
    struct sf_volume *volume = member->volume;
    sf_unlock(&member->group->monitor);
    struct sf_error error = {0};
    sf_status status = sf_label_write(volume, label, id);
    if (status != SF_OK)
        sf_error_prefix("cannot label %s", volume->location);
    sf_error_keep(&error, status);
    sf_member_look(member, mode_of(member->group, SF_VOLUME_EXISTING));
    sf_lock(&member->group->monitor);
    bool overtaken = status == SF_NOT_FOUND && member->status == SF_OK &&
                     member->generation >= label->generation;
    sf_unlock(&member->group->monitor);
    return overtaken ? SF_OK : sf_error_raise(&error);
}

/* Whoever labelled a member may have failed before that was durable. Any removal syncs. */
static sf_status make_sure_of_labels(struct sf_group *group, const struct sf_label *label)
{
    for (struct sf_member *at = group->members; at < group->members + group->count; at++) {
        sf_lock(&group->monitor);
        struct sf_volume *volume =
            is_present(group, at) && at->generation == label->generation ? at->volume : NULL;
        sf_unlock(&group->monitor);
        if (volume)
            SF_TRY(volume->ops->remove(volume, sf_label_name(label->generation).text, false));
    }
    return SF_OK;
}

/*
 * Labels are written in the order of the entries, so that if any member is past generation 0, the
 * first is.
 */
static sf_status spread(struct sf_group *group, const struct sf_label *label)
{
    size_t given = 0;
    for (const struct sf_label_entry *entry = label->entries; entry < label->entries + label->count;
         entry++) {
        for (struct sf_member *at = group->members; at < group->members + group->count; at++) {
            sf_lock(&group->monitor);
            bool lacks = is_present(group, at) && at->id == entry->id &&
                         (at->damaged_label || at->generation < label->generation);
            sf_unlock(&group->monitor);
            if (lacks && given++ == 0)
                SF_TRY(make_sure_of_labels(group, label));
            if (lacks)
                SF_TRY(give_label(at, label, entry->id));
        }
    }
    return SF_OK;
}

/* ---- Entries and places ---- */

static uint64_t places_in(const struct sf_label *label)
{
    uint64_t places = 0;
    for (size_t i = 0; i < label->count; i++)
        places |= sf_just(label->entries[i].place);
    return places;
}

/* A member shares the place of those on its drive or host, unless they have been set apart. */
static void add_entry(struct sf_label *label, struct sf_member *newcomer)
{
    const struct sf_group *group = newcomer->group;
    uint64_t near = 0;
    for (const struct sf_member *at = group->members; at < group->members + group->count; at++) {
        const struct sf_label_entry *entry =
            at != newcomer && at->volume ? sf_label_find(label, at->id) : NULL;
        if (entry && at->volume->hardware == newcomer->volume->hardware)
            near |= sf_just(entry->place);
    }
    uint32_t place = (uint32_t)sf_first_of(sf_size_of(near) == 1 ? near : ~places_in(label));
    struct sf_label_entry *entry = &label->entries[label->count++];
    *entry = (struct sf_label_entry){.id = newcomer->id = sf_random() | 1, .place = place};
    snprintf(entry->location, sizeof entry->location, "%s", newcomer->volume->location);
}

static sf_status make_room_for_copies(const struct sf_group *group, struct sf_label *label)
{
    if (label->copies > label->count)
        return sf_fail(
            SF_INVALID,
            "%s would have %zu member%s, too few for %u copies. Name more, or lower --copies",
            group->location, label->count, label->count == 1 ? "" : "s", label->copies);
    if (sf_size_of(places_in(label)) >= label->copies)
        return SF_OK;
    sf_warn("the members of %s are on too few drives or hosts to keep %u copies apart, so losing "
            "one of those may lose snapshots",
            group->location, label->copies);
    for (size_t i = 0; i < label->count; i++)
        label->entries[i].place = (uint32_t)i;
    return SF_OK;
}

/* ---- A new mirror ---- */

static int location_order(const void *a, const void *b)
{
    return strcmp(sf_member_name(*(struct sf_member *const *)a),
                  sf_member_name(*(struct sf_member *const *)b));
}

static sf_status check_distinct(const struct sf_group *group)
{
    for (size_t i = 0; i < group->count; i++)
        for (size_t j = 0; j < i; j++)
            if (strcmp(sf_member_name(&group->members[i]), sf_member_name(&group->members[j])) == 0)
                return sf_fail(SF_INVALID, "%s is named twice. Name each member once",
                               sf_member_name(&group->members[i]));
    return SF_OK;
}

/* Two who race to make it meet at the first member, and both go on with the label that won. */
static sf_status draft(struct sf_group *group, struct sf_label *label)
{
    const struct sf_volume_options *options = &group->options;
    *label = (struct sf_label){.set = sf_random(),
                               .stripe_bytes =
                                   options->stripe_bytes ? options->stripe_bytes : STRIPE_BYTES,
                               .copies = (uint32_t)sf_max(options->copies, 1)};
    label->assured = label->copies;
    struct sf_member *sorted[SF_MAX_MEMBERS] = {group->members};
    for (size_t i = 0; i < group->count; i++) {
        SF_TRY(make_sure_of_volume(sorted[i] = &group->members[i]));
        if (!sorted[i]->blank)
            label->assured = 1;
    }
    SF_TRY(check_distinct(group));
    sf_sort(sorted, group->count, sizeof(struct sf_member *), location_order);
    for (size_t i = 0; i < group->count; i++)
        add_entry(label, sorted[i]);
    SF_TRY(make_room_for_copies(group, label));
    SF_TRY(give_label(sorted[0], label, label->entries[0].id));
    look_at_all(group, false);
    return SF_OK;
}

static struct sf_member *find_listed(struct sf_group *group, const struct sf_label_entry *entry)
{
    for (struct sf_member *at = group->members; at < group->members + group->count; at++)
        if (is_present(group, at) && at->id == entry->id)
            return at;
    return NULL;
}

static bool is_draft(struct sf_group *group)
{
    return group->label.count > 0 && group->label.generation == 0 &&
           find_listed(group, group->label.entries);
}

static sf_status finish_draft(struct sf_group *group, struct sf_label *label)
{
    *label = group->label;
    for (struct sf_member *at = group->members; at < group->members + group->count; at++)
        if (!at->volume)
            SF_TRY(make_sure_of_volume(at));
    SF_TRY(make_sure_of_labels(group, label));
    for (const struct sf_label_entry *entry = label->entries; entry < label->entries + label->count;
         entry++)
        for (struct sf_member *at = group->members; at < group->members + group->count; at++)
            if (is_unlabelled(at) && at->volume && sf_label_entry_is_at(entry, sf_member_name(at)))
                SF_TRY(give_label(at, label, entry->id));
    SF_TRY(sf_group_require(group, SF_TO_START, NULL));
    label->generation = 1;
    return spread(group, label);
}

/* With no label to say what is missing, every member must be there, and at most one hold a run. */
static sf_status check_unlabelled(const struct sf_group *group, bool *any_exists)
{
    const struct sf_member *holder = NULL;
    *any_exists = false;
    for (const struct sf_member *at = group->members; at < group->members + group->count; at++) {
        if (at->status != SF_OK && !is_unlabelled(at))
            return raise_failure(at);
        *any_exists |= at->volume != NULL;
        if (at->blank || at->status == SF_OK)
            continue;
        if (holder)
            return sf_fail(SF_INVALID,
                           "%s and %s both hold files, and are no mirror. Name one of them with "
                           "empty members",
                           sf_member_name(holder), sf_member_name(at));
        holder = at;
    }
    return SF_OK;
}

static sf_status start_mirror(struct sf_group *group, bool writes, struct sf_label *label)
{
    bool any_exists;
    SF_TRY(check_unlabelled(group, &any_exists));
    if (!any_exists && !(group->options.mode & SF_VOLUME_CREATE))
        return raise_failure(group->members);
    group->provisional = !writes;
    sf_group_count(group);
    if (group->provisional)
        return SF_OK;
    if (group->options.copies > group->count) {
        *label =
            (struct sf_label){.copies = (uint32_t)group->options.copies, .count = group->count};
        return make_room_for_copies(group, label);
    }
    if (group->label.count == 0)
        SF_TRY(draft(group, label));
    if (group->label.count == 0)
        return raise_failure(group->members);
    return is_draft(group) ? finish_draft(group, label) : SF_OK;
}

/* ---- Changes ---- */

static sf_status drop_absent(struct sf_group *group, struct sf_label *label)
{
    /* It may have failed only just now, and not be the one that is meant. */
    for (const struct sf_member *at = group->members; at < group->members + group->count; at++)
        if (at->status != SF_OK && !is_unlabelled(at) && !at->damaged_label)
            return sf_fail(at->status, "%s. To give that member up, leave it out of the list",
                           at->why);
    size_t lost = sf_size_of(group->roster.absent_places);
    if (lost >= label->assured && !group->options.accept_loss) {
        sf_status status = sf_group_require(group, SF_TO_READ, NULL);
        sf_error_append(" --accept-loss, if it is gone for good");
        return status;
    }
    label->assured = lost < label->assured ? label->assured - (uint32_t)lost : 1;
    label->count = 0;
    for (size_t i = 0; i < group->label.count; i++)
        if (find_listed(group, &group->label.entries[i]))
            label->entries[label->count++] = group->label.entries[i];
    return SF_OK;
}

static bool may_join(const struct sf_group *group, const struct sf_member *member)
{
    if (is_present(group, member))
        return false;
    /* While a member is absent, an empty directory may be where its drive belongs. */
    if (!group->options.replace)
        return is_unlabelled(member) && member->blank && !group->roster.absent_places;
    bool was_one = member->damaged_label ||
                   (member->status == SF_OK && !sf_label_find(&group->label, member->id));
    for (size_t i = 0; is_unlabelled(member) && i < group->label.count; i++)
        was_one |= sf_label_entry_is_at(&group->label.entries[i], sf_member_name(member));
    return was_one || (is_unlabelled(member) && member->blank);
}

/* Members that had to stand as places of their own no longer need to, once there are enough. */
static void regroup(const struct sf_group *group, struct sf_label *label)
{
    uint64_t hardware[SF_MAX_MEMBERS] = {0}, places = 0;
    uint32_t first_alike[SF_MAX_MEMBERS];
    bool set_apart = false;
    for (uint32_t i = 0; i < label->count; i++) {
        const struct sf_member *member = group->members;
        while (member < group->members + group->count &&
               !(member->volume && member->id == label->entries[i].id))
            member++;
        if (member == group->members + group->count)
            return;
        hardware[i] = member->volume->hardware;
        for (first_alike[i] = 0; hardware[first_alike[i]] != hardware[i];)
            first_alike[i]++;
        places |= sf_just(first_alike[i]);
        set_apart |= label->entries[i].place != label->entries[first_alike[i]].place;
    }
    if (!set_apart || sf_size_of(places) < label->copies)
        return;
    for (size_t i = 0; i < label->count; i++)
        label->entries[i].place = first_alike[i];
    label->assured = 1;
}

static bool holds_nothing(const struct sf_group *group)
{
    /* A server's labels lie above its runs. */
    bool nothing = !group->roster.absent_places && !(group->options.mode & SF_VOLUME_SERVE);
    for (size_t i = 0; i < group->count; i++)
        nothing &= group->members[i].blank;
    return nothing;
}

static bool differs(const struct sf_label *a, const struct sf_label *b)
{
    bool same = a->count == b->count && a->copies == b->copies && a->assured == b->assured;
    for (size_t i = 0; same && i < a->count; i++)
        same = a->entries[i].id == b->entries[i].id && a->entries[i].place == b->entries[i].place &&
               sf_label_entry_is_at(&a->entries[i], b->entries[i].location);
    return !same;
}

static sf_status change(struct sf_group *group, struct sf_label *label)
{
    const struct sf_volume_options *options = &group->options;
    *label = group->label;
    if (options->replace)
        SF_TRY(drop_absent(group, label));
    else
        SF_TRY(sf_group_require(group, SF_TO_READ, NULL));
    if (options->copies > label->copies || (options->repairing && options->copies > 0))
        label->copies = (uint32_t)options->copies;
    label->assured = (uint32_t)sf_min(label->assured, label->copies);

    sf_members newcomers = 0;
    bool any_damaged = false;
    for (size_t i = 0; i < group->count; i++) {
        struct sf_member *member = &group->members[i];
        any_damaged |= is_present(group, member) && member->damaged_label;
        if (!may_join(group, member) || label->count == SF_MAX_MEMBERS)
            continue;
        SF_TRY(make_sure_of_volume(member));
        add_entry(label, member);
        newcomers |= sf_just(i);
    }
    SF_TRY(check_distinct(group));
    /* Only a repair notes where members are now, or jobs on two hosts would take turns at it. */
    for (size_t i = 0; options->repairing && i < label->count; i++) {
        const struct sf_member *member = find_listed(group, &label->entries[i]);
        if (member)
            snprintf(label->entries[i].location, SF_LABEL_LOCATION_BYTES, "%s",
                     sf_member_name(member));
    }
    if (options->repairing)
        regroup(group, label);
    if (holds_nothing(group))
        label->assured = label->copies;
    if (!any_damaged && !differs(label, &group->label))
        return SF_OK;
    SF_TRY(make_room_for_copies(group, label));
    label->generation++;
    SF_EACH (i, newcomers) {
        struct sf_member *member = &group->members[i];
        uint64_t id = member->id;
        SF_TRY(sf_label_remove_before(member->volume, NULL));
        SF_TRY(give_label(member, label, id));
    }
    return spread(group, label);
}

/* A name that cannot be used, and that no member has ever had, is no drive that has failed. */
static bool is_mistyped(const struct sf_group *group, const struct sf_member *member)
{
    bool known = false;
    for (size_t i = 0; i < group->label.count; i++)
        known |= sf_label_entry_is_at(&group->label.entries[i], member->given);
    return member->status == SF_INVALID && !known;
}

static sf_status check_one_set(const struct sf_group *group)
{
    const struct sf_member *first = NULL;
    SF_TRY(check_distinct(group));
    for (const struct sf_member *at = group->members; at < group->members + group->count; at++) {
        if (at->status == SF_EXISTS || at->status == SF_UNSUPPORTED || is_mistyped(group, at))
            return raise_failure(at);
        if (at->status == SF_OK && first && at->set != first->set)
            return sf_fail(SF_INVALID, "%s and %s belong to different mirrors. Check the names",
                           sf_member_name(first), sf_member_name(at));
        if (at->status == SF_OK)
            first = at;
    }
    return SF_OK;
}

static sf_status register_memory(struct sf_group *group, struct sf_label *scratch)
{
    const struct sf_volume_options *options = &group->options;
    bool writes = options->mode & SF_VOLUME_CREATE || options->repairing;
    look_at_all(group, false);
    /* Another job may be labelling them at this moment. */
    if (group->label.count > 0)
        look_at_all(group, true);
    SF_TRY(check_one_set(group));
    if (group->label.count == 0 || is_draft(group))
        SF_TRY(start_mirror(group, writes, scratch));
    if (group->label.generation == 0 && !group->provisional)
        return sf_group_require(group, SF_TO_START, NULL);
    if (writes) {
        SF_TRY(change(group, scratch));
        *scratch = group->label;
        SF_TRY(spread(group, scratch));
    }
    return sf_group_require(group, SF_TO_READ, NULL);
}

sf_status sf_group_update_membership(struct sf_group *group)
{
    struct sf_label *scratch = sf_allocate(1, sizeof *scratch);
    sf_status status = scratch ? register_memory(group, scratch) : sf_fail_memory();
    free(scratch);
    return status;
}

sf_status sf_group_settle(struct sf_group *group, uint64_t changes)
{
    struct sf_label *label = sf_allocate(1, sizeof *label);
    SF_CHECK_MEMORY(label);
    sf_lock(&group->monitor);
    *label = group->label;
    bool due = label->assured < label->copies && !group->roster.absent_places &&
               changes == group->changes && !group->provisional;
    sf_unlock(&group->monitor);
    label->assured = label->copies;
    label->generation++;
    sf_status status = due ? spread(group, label) : SF_OK;
    free(label);
    return status;
}
