/* Audits each copy of a segment, and makes the copies that are missing or damaged. */
#include "volume/mirror/group.h"

struct repairing {
    struct sf_mirror *mirror;
    struct sf_copies *source; /* held open, so that a bad copy serves until it has been replaced */
    struct sf_index index;    /* of the source, once it has been poured */
    struct sf_audit *audit;
    struct sf_roster roster;
    sf_members good, bad;
    struct sf_verdict verdict;
    struct sf_error failure; /* to make a copy */
};

static void note(struct repairing *self, size_t member, enum sf_health health, uint32_t repaired,
                 const char *finding)
{
    struct sf_group *group = self->mirror->group;
    char text[sizeof self->verdict.finding] = "";
    sf_lock(&group->monitor);
    if (*finding)
        snprintf(text, sizeof text, "on %.250s, %.340s", sf_member_name(&group->members[member]),
                 finding);
    sf_unlock(&group->monitor);
    sf_verdict_add(&self->verdict, health, repaired, text);
}

static sf_status judge_copies(struct repairing *self, sf_members doubted)
{
    const struct sf_copies *source = self->source;
    self->bad = source->odd | (source->live & doubted);
    SF_EACH (member, source->odd) {
        sf_error_set("%s has the wrong length", source->base.name);
        note(self, member, SF_WHOLE, 0, source->on[member] ? sf_error_message() : source->why);
    }
    SF_EACH (member, source->live & ~doubted) {
        struct sf_audit audit = *self->audit;
        audit.verdict = (struct sf_verdict){0};
        sf_status status = sf_audit_segment(source->on[member]->volume, source->base.name, &audit);
        if (!sf_member_excuse(&self->mirror->group->members[member], status) ||
            status == SF_NOT_FOUND)
            continue;
        SF_TRY(status);
        bool broken = audit.verdict.health == SF_BROKEN;
        *(broken ? &self->bad : &self->good) |= sf_just(member);
        note(self, member, broken ? SF_WHOLE : audit.verdict.health, audit.verdict.repaired,
             audit.verdict.finding);
    }
    return SF_OK;
}

/* Checks every byte, and passes it to `copy` unless that is NULL. */
static sf_status pour(struct repairing *self, struct sf_segment *copy, bool *intact,
                      sf_status *written)
{
    uint64_t size = self->source->base.size;
    struct sf_io io = {.data = self->audit->buffer->data, .region = self->audit->buffer};
    for (*intact = true; *intact && *written == SF_OK && io.offset < size; io.offset += io.size) {
        io.size = sf_min(SF_AUDIT_BUFFER_BYTES, size - io.offset);
        io.write = false;
        sf_status status = size % SF_IO_ALIGN != 0
                               ? SF_DAMAGED
                               : sf_copies_read_verified(self->source, &io, &self->index, intact);
        if (status != SF_DAMAGED)
            SF_TRY(status);
        io.write = true;
        if ((*intact &= status == SF_OK) && copy)
            *written = sf_segment_transfer(copy, io);
        SF_TRY(sf_audit_advance(self->audit, io.size));
    }
    return SF_OK;
}

static sf_status put_in_place(const struct repairing *self, size_t member, struct sf_segment *copy)
{
    const struct sf_volume_ops *ops = copy->volume->ops;
    if (!(self->bad & sf_just(member)))
        return ops->seal(copy);
    /* While no copy is good, each bad one may hold bytes that no other does. */
    if (!self->good)
        return ops->replace(copy);
    SF_TRY(ops->remove(copy->volume, copy->name, true));
    return ops->seal(copy);
}

/* A failure of the member that was to take it goes into `failure`. */
static sf_status make_copy(struct repairing *self, size_t member, bool *intact)
{
    const struct sf_segment *source = &self->source->base;
    struct sf_volume *volume;
    struct sf_segment *copy = NULL;
    sf_status written = sf_mirror_member(self->mirror, member, SF_VOLUME_CREATE, &volume);
    if (written == SF_OK)
        written = sf_create_past_leftover(volume, source->name, source->size, &copy);
    sf_status status = pour(self, copy, intact, &written);
    bool ready = status == SF_OK && *intact;
    if (ready && written == SF_OK && (written = put_in_place(self, member, copy)) == SF_OK) {
        self->good |= sf_just(member);
        self->bad &= ~sf_just(member);
        self->verdict.repaired++;
    }
    sf_error_keep(&self->failure,
                  written == SF_NOT_FOUND || written == SF_EXISTS ? SF_IO : written);
    if (written == SF_UNREACHABLE)
        sf_member_blame(&self->mirror->group->members[member], written);
    sf_segment_close(copy);
    return status;
}

static sf_status make_copies(struct repairing *self, bool *intact)
{
    struct sf_group *group = self->mirror->group;
    for (sf_members untried = self->roster.present & ~self->good;
         *intact && !sf_has_copies(&self->roster, self->good);) {
        sf_members chosen = sf_copies_choose(group, &self->roster, untried & self->bad, self->good);
        if (!chosen && !(chosen = sf_copies_choose(group, &self->roster, untried, self->good)))
            return SF_OK;
        untried &= ~chosen;
        SF_TRY(make_copy(self, sf_first_of(chosen), intact));
    }
    SF_EACH (member, *intact ? self->bad : 0) {
        struct sf_volume *volume;
        sf_status status = sf_mirror_member(self->mirror, member, SF_VOLUME_EXISTING, &volume);
        if (status == SF_OK &&
            (status = volume->ops->remove(volume, self->source->base.name, true)) == SF_OK)
            self->bad &= ~sf_just(member);
        sf_error_keep(&self->failure, status);
    }
    return SF_OK;
}

static sf_status examine(struct repairing *self, sf_members doubted)
{
    const char *name = self->source->base.name;
    bool intact = true;
    sf_status unused = SF_OK;
    self->source->warned = true;
    SF_TRY(judge_copies(self, doubted));
    SF_TRY(sf_group_require(self->mirror->group, SF_TO_READ, &self->roster));
    if (!self->good && !self->bad)
        return sf_fail(self->roster.absent_places ? SF_IO : SF_NOT_FOUND,
                       "%s went while it was being checked", name);
    if (!self->bad && sf_has_copies(&self->roster, self->good))
        return SF_OK;
    sf_error_set("%s has %zu of %u copies", name,
                 sf_size_of(sf_places_of(&self->roster, self->good)), self->roster.copies);
    sf_verdict_add(&self->verdict, SF_WHOLE, 0, sf_error_message());
    if (!self->good)
        SF_TRY(pour(self, NULL, &intact, &unused));
    if (self->audit->repair && intact)
        SF_TRY(make_copies(self, &intact));
    sf_error_set("no copy of %s is intact", name);
    if (!intact)
        sf_verdict_add(&self->verdict, SF_BROKEN, 0, sf_error_message());
    else if (self->bad || !sf_has_copies(&self->roster, self->good))
        sf_verdict_add(&self->verdict, SF_SHORT, 0, self->failure.message);
    return SF_OK;
}

static sf_status run(struct repairing *self, const char *name, sf_members doubted)
{
    SF_TRY(sf_copies_open(self->mirror, name, &self->source));
    sf_status status = examine(self, doubted);
    free(self->index.chunks);
    sf_segment_close(&self->source->base);
    return status;
}

sf_status sf_copies_audit(struct sf_volume *whole, const char *name, struct sf_audit *audit)
{
    struct repairing self = {.mirror = sf_mirror_of_whole(whole), .audit = audit};
    sf_status status = run(&self, name, 0);
    if (status == SF_DAMAGED)
        sf_verdict_add(&self.verdict, SF_BROKEN, 0, sf_error_message());
    sf_verdict_add(&audit->verdict, self.verdict.health, self.verdict.repaired,
                   self.verdict.finding);
    return status == SF_DAMAGED ? SF_OK : status;
}

sf_status sf_copies_top_up(struct sf_mirror *mirror, const char *name, sf_members doubted)
{
    struct sf_region buffer;
    SF_TRY(sf_group_require(mirror->group, SF_TO_WRITE, NULL));
    SF_TRY(sf_region_open_host(&buffer, SF_AUDIT_BUFFER_BYTES, NULL));
    struct repairing self = {
        .mirror = mirror,
        .audit = &(struct sf_audit){.repair = true, .shallow = true, .buffer = &buffer}};
    sf_status status = run(&self, name, doubted);
    sf_region_close(&buffer);
    if (status == SF_OK && !sf_has_copies(&self.roster, self.good) &&
        (status = sf_group_require(mirror->group, SF_TO_WRITE, NULL)) == SF_OK &&
        (status = sf_error_raise(&self.failure)) == SF_OK)
        status = sf_fail(SF_IO, "%s. Check the drives", self.verdict.finding);
    return status == SF_NOT_FOUND ? SF_IO : status;
}
