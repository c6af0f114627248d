/*
 * A segment counts as sealed once it is in `copies` places. Fewer places than that may be absent,
 * so every listing shows it. An empty segment is a marker that jobs race for: it goes to every
 * member that is there, so that any two who try meet on one.
 */
#include "base/log.h"
#include "volume/mirror/group.h"

static struct sf_copies *copies_of(struct sf_segment *segment)
{
    return (struct sf_copies *)segment;
}

sf_members sf_copies_choose(struct sf_group *group, const struct sf_roster *roster,
                            sf_members candidates, sf_members holders)
{
    uint64_t taken = sf_places_of(roster, holders);
    const struct sf_member *best = NULL;
    sf_lock(&group->monitor);
    for (size_t i = 0; i < group->count; i++) {
        size_t at = (group->turn + i) % group->count;
        if (candidates & sf_just(at) && !(taken & sf_just(roster->places[at])) &&
            (!best || group->members[at].unsealed_bytes < best->unsealed_bytes))
            best = &group->members[at];
    }
    if (best)
        group->turn = (size_t)(best - group->members) + 1;
    sf_unlock(&group->monitor);
    return best ? sf_just((size_t)(best - group->members)) : 0;
}

static struct sf_copies *start(struct sf_mirror *mirror, const char *name, uint64_t size)
{
    struct sf_copies *self = sf_allocate(1, sizeof *self);
    if (!self)
        return NULL;
    self->base = (struct sf_segment){.volume = &mirror->whole, .size = size};
    snprintf(self->base.name, sizeof self->base.name, "%s", name);
    self->mirror = mirror;
    return self;
}

/* Its copies may go to other members than those of another that has the same name. */
static sf_status claim(struct sf_copies *self)
{
    struct sf_group *group = self->mirror->group;
    const char *folder = self->mirror->folder;
    sf_lock(&group->monitor);
    const struct sf_copies *other = group->unsealed;
    while (other && (strcmp(other->base.name, self->base.name) != 0 ||
                     (folder && other->mirror->folder ? strcmp(folder, other->mirror->folder) != 0
                                                      : folder != other->mirror->folder)))
        other = other->next;
    if (!other) {
        self->next = group->unsealed;
        group->unsealed = self;
        self->unsealed = true;
    }
    sf_unlock(&group->monitor);
    return other ? sf_fail(SF_EXISTS, "cannot create %s: it exists", self->base.name) : SF_OK;
}

static void give_up_claim(struct sf_copies *self)
{
    struct sf_group *group = self->mirror->group;
    sf_lock(&group->monitor);
    struct sf_copies **link = &group->unsealed;
    while (*link && *link != self)
        link = &(*link)->next;
    if (*link)
        *link = self->next;
    SF_EACH (member, self->charged)
        group->members[member].unsealed_bytes -= self->base.size;
    self->charged = 0;
    self->unsealed = false;
    sf_unlock(&group->monitor);
}

static void end(struct sf_copies *self, sf_members left)
{
    for (size_t i = 0; i < SF_MAX_MEMBERS; i++)
        (left & sf_just(i) ? sf_segment_leave : sf_segment_close)(self->on[i]);
    if (self->unsealed)
        give_up_claim(self);
    free(self);
}

static void close_segment(struct sf_segment *segment)
{
    end(copies_of(segment), 0);
}

static void leave(struct sf_segment *segment)
{
    end(copies_of(segment), copies_of(segment)->live);
}

/* ---- Writing ---- */

/* Only silence counts against the member: any client can ask for what a file system refuses. */
static sf_status create_on(struct sf_copies *self, size_t number)
{
    struct sf_group *group = self->mirror->group;
    struct sf_member *member = &group->members[number];
    struct sf_volume *volume;
    sf_status status = sf_mirror_member(self->mirror, number, SF_VOLUME_CREATE, &volume);
    if (status == SF_OK)
        status = volume->ops->create(volume, self->base.name, self->base.size, &self->on[number]);
    if (status == SF_UNREACHABLE)
        sf_member_blame(member, status);
    if (status == SF_NOT_FOUND)
        status = SF_IO;
    sf_lock(&group->monitor);
    if (status == SF_OK) {
        self->live |= sf_just(number);
        self->charged |= sf_just(number);
        member->unsealed_bytes += self->base.size;
    } else if (status == SF_IO || status == SF_NO_SPACE) {
        if (!member->warned_refusal)
            sf_warn("%s takes no copy: %s", sf_member_name(member), sf_error_message());
        member->warned_refusal = true;
    }
    sf_unlock(&group->monitor);
    return status;
}

static bool is_enough(const struct sf_copies *self, const struct sf_roster *roster,
                      sf_members members)
{
    uint64_t missed = roster->absent_places | sf_places_of(roster, roster->present & ~members);
    return sf_has_copies(roster, members) &&
           (self->base.size > 0 || sf_size_of(missed) < roster->assured);
}

static sf_status place(struct sf_copies *self)
{
    struct sf_group *group = self->mirror->group;
    struct sf_roster roster;
    sf_group_probe(group);
    SF_TRY(sf_group_require(group, SF_TO_WRITE, &roster));
    SF_TRY(claim(self));
    bool marker = self->base.size == 0;
    struct sf_error refusal = {0};
    for (sf_members untried = roster.present;
         untried && (marker || !sf_has_copies(&roster, self->live));) {
        sf_members chosen = marker ? sf_just(sf_first_of(untried))
                                   : sf_copies_choose(group, &roster, untried, self->live);
        if (!chosen)
            break;
        untried &= ~chosen;
        sf_status status = create_on(self, sf_first_of(chosen));
        if (!sf_may_go_round(status))
            SF_TRY(status);
        sf_error_keep(&refusal, status);
    }
    return is_enough(self, &roster, self->live) ? SF_OK : sf_never_ok(sf_error_raise(&refusal));
}

static sf_status finish_opening(struct sf_copies *self, sf_status status,
                                struct sf_segment **segment)
{
    if (status == SF_OK)
        *segment = &self->base;
    else if (self)
        end(self, 0);
    return status;
}

static sf_status create(struct sf_volume *whole, const char *name, uint64_t size,
                        struct sf_segment **segment)
{
    struct sf_copies *self = start(sf_mirror_of_whole(whole), name, size);
    return finish_opening(self, self ? place(self) : sf_fail_memory(), segment);
}

static sf_status shorten(struct sf_segment *segment, uint64_t size)
{
    struct sf_copies *self = copies_of(segment);
    struct sf_group *group = self->mirror->group;
    SF_TRY(sf_segment_check_shortening(segment, self->unsealed, size));
    sf_lock(&group->monitor);
    sf_members live = self->live;
    SF_EACH (member, self->charged)
        group->members[member].unsealed_bytes -= segment->size - size;
    segment->size = size;
    sf_unlock(&group->monitor);
    SF_EACH (member, live) {
        sf_status status = self->on[member]->volume->ops->shorten(self->on[member], size);
        if (status != SF_OK)
            sf_copies_drop(self, member, status);
    }
    return sf_copies_raise_failure(self);
}

static sf_status open_on(struct sf_mirror *mirror, size_t member, const char *name,
                         struct sf_segment **segment)
{
    struct sf_volume *volume;
    sf_status status = sf_mirror_member(mirror, member, SF_VOLUME_EXISTING, &volume);
    if (status == SF_OK)
        status = volume->ops->open(volume, name, segment);
    return status;
}

/* SF_IO if the member has failed; SF_DAMAGED if it is well, and keeps failing on this one file. */
static sf_status open_or_blame(struct sf_copies *self, size_t number)
{
    struct sf_member *member = &self->mirror->group->members[number];
    sf_status status = SF_IO;
    for (int tries = 0; status == SF_IO && tries < 2; tries++)
        if (!sf_member_excuse(
                member, status = open_on(self->mirror, number, self->base.name, &self->on[number])))
            return SF_IO;
    if (status == SF_IO || status == SF_DAMAGED) {
        self->failure = status;
        snprintf(self->why, sizeof self->why, "%s", sf_error_message());
    }
    return status == SF_IO ? SF_DAMAGED : status;
}

/* A look that ends with fewer members than it began with may have missed what a new one finds. */
static sf_status open_all(struct sf_copies *self, sf_members *found)
{
    enum { MAX_LOOKS = 3 };
    struct sf_roster roster;
    sf_members asked = 0;
    for (int look = 0; look < MAX_LOOKS; look++) {
        sf_status status = sf_group_require(self->mirror->group, SF_TO_READ, &roster);
        if (status != SF_OK || !(roster.present & ~asked))
            return *found ? SF_OK : status;
        SF_EACH (member, roster.present & ~asked) {
            if ((status = open_or_blame(self, member)) == SF_IO)
                continue;
            asked |= sf_just(member);
            if (status == SF_OK)
                *found |= sf_just(member);
            else if (status == SF_DAMAGED)
                self->odd |= sf_just(member);
            else if (status != SF_NOT_FOUND)
                return status;
        }
    }
    return *found ? SF_OK : SF_IO;
}

sf_status sf_copies_check_free(struct sf_mirror *mirror, const char *name)
{
    struct sf_copies *other;
    sf_status status = sf_copies_open(mirror, name, &other);
    if (status == SF_OK)
        end(other, 0);
    return status == SF_OK || status == SF_DAMAGED
               ? sf_fail(SF_EXISTS, "cannot seal %s: it exists", name)
           : status == SF_NOT_FOUND ? SF_OK
                                    : status;
}

sf_status sf_copies_seal_free_name(struct sf_segment *segment)
{
    struct sf_copies *self = copies_of(segment);
    struct sf_group *group = self->mirror->group;
    sf_members tried = self->live;
    SF_EACH (member, tried) {
        sf_status status = self->on[member]->volume->ops->seal(self->on[member]);
        if (status == SF_EXISTS && segment->size == 0)
            return status;
        if (status != SF_OK)
            sf_copies_drop(self, member, status);
    }
    give_up_claim(self);
    struct sf_roster roster = sf_group_roster(group);
    if (!self->live || (segment->size == 0 && !is_enough(self, &roster, self->live))) {
        SF_TRY(sf_group_require(group, SF_TO_WRITE, NULL));
        return self->failure == SF_OK
                   ? sf_fail(SF_IO, "cannot seal %s: the members changed. Try again", segment->name)
                   : sf_fail(self->failure, "%s", self->why);
    }
    /* A repair changes the label and then lists, so it sees this, or this sees its label. */
    SF_EACH (member, roster.present)
        (void)sf_member_confirm(&group->members[member]);
    roster = sf_group_roster(group);
    if (sf_has_copies(&roster, self->live & roster.present))
        return SF_OK;
    for (size_t i = 0; i < SF_MAX_MEMBERS; i++) {
        if (self->live & sf_just(i))
            continue;
        sf_segment_close(self->on[i]);
        self->on[i] = NULL;
    }
    return sf_copies_top_up(self->mirror, segment->name, tried & ~self->live);
}

static sf_status seal(struct sf_segment *segment)
{
    SF_TRY(sf_copies_check_free(copies_of(segment)->mirror, segment->name));
    return sf_copies_seal_free_name(segment);
}

/* ---- Reading ---- */

/* Where copies differ in size, one whose index is intact is right; else the largest is best. */
static void agree_on_size(struct sf_copies *self, sf_members found)
{
    bool differ = false;
    SF_EACH (member, found) {
        differ |= self->on[member]->size != self->on[sf_first_of(found)]->size;
        self->base.size = sf_max(self->base.size, self->on[member]->size);
    }
    SF_EACH (member, differ ? found : 0) {
        struct sf_index index;
        if (!sf_copies_read_index(self, member, &index))
            continue;
        free(index.chunks);
        self->base.size = self->on[member]->size;
        break;
    }
    SF_EACH (member, found)
        *(self->on[member]->size == self->base.size ? &self->live : &self->odd) |= sf_just(member);
}

sf_status sf_copies_open(struct sf_mirror *mirror, const char *name, struct sf_copies **copies)
{
    struct sf_copies *self = start(mirror, name, 0);
    sf_members found = 0;
    sf_status status = self ? open_all(self, &found) : sf_fail_memory();
    if (status == SF_OK && !found)
        status = self->odd ? sf_fail(self->failure, "%s", self->why)
                           : sf_fail(SF_NOT_FOUND, "cannot open %s: no member has it", name);
    if (status == SF_OK)
        agree_on_size(self, found);
    struct sf_segment *unused;
    *copies = self;
    return finish_opening(self, status, &unused);
}

static sf_status open_segment(struct sf_volume *whole, const char *name,
                              struct sf_segment **segment)
{
    struct sf_copies *self;
    SF_TRY(sf_copies_open(sf_mirror_of_whole(whole), name, &self));
    struct sf_group *group = self->mirror->group;
    sf_lock(&group->monitor);
    const struct sf_roster *roster = &group->roster;
    if (!group->warned_short && !group->options.repairing && !roster->absent_places &&
        sf_size_of(self->live) < roster->assured) {
        group->warned_short = true;
        sf_warn("%s of %s is short of a copy. Unless a job is writing or pruning it, run "
                "`stillframe repair`",
                name, group->location);
    }
    sf_unlock(&group->monitor);
    *segment = &self->base;
    return SF_OK;
}

/* It goes on with one copy, which the client checks. Sealing makes the others from that. */
static sf_status pick_up(struct sf_copies *self, bool *sealed)
{
    struct sf_mirror *mirror = self->mirror;
    struct sf_roster roster;
    sf_members doubted = 0;
    SF_TRY(sf_group_require(mirror->group, SF_TO_WRITE, &roster));
    SF_TRY(claim(self));
    *sealed = false;
    SF_EACH (member, roster.present) {
        struct sf_volume *volume;
        bool copy_sealed;
        sf_status status = sf_mirror_member(mirror, member, SF_VOLUME_EXISTING, &volume);
        if (status == SF_OK)
            status = volume->ops->resume(volume, self->base.name, &self->on[member], &copy_sealed);
        if (status != SF_OK) {
            self->on[member] = NULL;
            doubted |= status == SF_NOT_FOUND ? 0 : sf_just(member);
        } else if (copy_sealed) {
            *sealed = true;
        } else if (!self->live || self->base.size + self->on[member]->size == 0) {
            self->live |= sf_just(member);
            self->base.size = self->on[member]->size;
        }
    }
    for (size_t i = 0; i < SF_MAX_MEMBERS; i++) {
        if (!*sealed && self->live & sf_just(i))
            continue;
        sf_segment_close(self->on[i]);
        self->on[i] = NULL;
    }
    if (*sealed)
        return sf_copies_top_up(mirror, self->base.name, doubted);
    return self->live ? SF_OK : sf_fail(SF_NOT_FOUND, "no member has %s", self->base.name);
}

static sf_status resume(struct sf_volume *whole, const char *name, struct sf_segment **segment,
                        bool *sealed)
{
    struct sf_copies *self = start(sf_mirror_of_whole(whole), name, 0);
    SF_TRY(finish_opening(self, self ? pick_up(self, sealed) : sf_fail_memory(), segment));
    if (!*sealed)
        return SF_OK;
    end(self, 0);
    return open_segment(whole, name, segment);
}

const struct sf_volume_ops sf_copies_ops = {
    .create = create,
    .open = open_segment,
    .submit = sf_copies_submit,
    .shorten = shorten,
    .seal = seal,
    .close = close_segment,
    .list = sf_copies_list,
    .remove = sf_copies_remove,
    .remove_many = sf_copies_remove_many,
    .look_up = sf_copies_look_up,
    .leave = leave,
    .resume = resume,
    .audit = sf_copies_audit,
};
