/* The time of a segment, whose copies and columns each have their own. */
#include "volume/mirror/layout.h"

struct stamping {
    struct sf_mirror *mirror;
    bool renew;
    sf_members asked; /* less those that have turned out to be away */
    int64_t latest_ms;
    struct sf_error refusal, silence;
};

/* `volume` is the member itself, or a folder on it. Returns whether it has the file. */
static bool stamp_on(struct stamping *self, size_t member, struct sf_volume *volume,
                     const char *file, int64_t *time_ms)
{
    sf_status status = volume->ops->stamp
                           ? volume->ops->stamp(volume, file, self->renew, time_ms)
                           : sf_fail(SF_UNSUPPORTED, "%s keeps no times", volume->location);
    if (status == SF_OK || status == SF_NOT_FOUND)
        return status == SF_OK;
    bool away =
        status == SF_UNREACHABLE || !volume->ops->stamp ||
        (status == SF_IO && !sf_member_excuse(&self->mirror->group->members[member], status));
    if (away)
        self->asked &= ~sf_just(member);
    sf_error_keep(away ? &self->silence : &self->refusal, status);
    return false;
}

static bool stamp_copies(struct stamping *self, const char *file)
{
    bool found = false;
    SF_EACH (member, *file ? self->asked : 0) {
        struct sf_volume *volume;
        int64_t time_ms;
        if (sf_mirror_member(self->mirror, member, SF_VOLUME_EXISTING, &volume) != SF_OK ||
            !stamp_on(self, member, volume, file, &time_ms))
            continue;
        found = true;
        self->latest_ms = time_ms > self->latest_ms ? time_ms : self->latest_ms;
    }
    return found;
}

/* Reading the record might wait for a server, so the columns are found by their names. */
static void renew_columns(struct stamping *self, const char *name)
{
    for (size_t i = 0; i < SF_MAX_MEMBERS; i++)
        if (!stamp_copies(self, sf_layout_name(self->mirror, name, i).text) &&
            i >= self->mirror->group->count)
            return;
}

static void renew_labels(struct stamping *self)
{
    struct sf_group *group = self->mirror->group;
    SF_EACH (member, self->asked) {
        sf_lock(&group->monitor);
        struct sf_volume *root = group->members[member].volume;
        struct sf_short_text label = sf_label_name(group->members[member].generation);
        sf_unlock(&group->monitor);
        int64_t unused;
        /* A bucket renews only empty objects, and a label is not one. */
        if (root && !root->in_bucket)
            (void)stamp_on(self, member, root, label.text, &unused);
    }
}

sf_status sf_mirror_stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms)
{
    struct sf_mirror *mirror = (struct sf_mirror *)volume;
    struct sf_roster roster = sf_group_roster(mirror->group);
    struct stamping self = {
        .mirror = mirror, .renew = renew, .asked = roster.present, .latest_ms = INT64_MIN};
    bool whole = stamp_copies(&self, name);
    bool striped =
        !whole && stamp_copies(&self, sf_layout_name(mirror, name, SF_LAYOUT_RECORD).text);
    if (renew && striped)
        renew_columns(&self, name);
    if (renew)
        renew_labels(&self);
    *time_ms = self.latest_ms;
    if (whole || striped)
        return renew ? sf_error_raise(&self.refusal) : SF_OK;
    SF_TRY(sf_error_raise(&self.refusal));
    SF_TRY(sf_error_raise(&self.silence));
    return sf_size_of(roster.absent_places) < roster.assured
               ? sf_fail(SF_NOT_FOUND, "cannot find %s: no member has it", name)
               : sf_fail(SF_UNREACHABLE, "cannot find %s: too many members of %s are absent", name,
                         volume->location);
}
