/* An open segment of a mirror, whose I/O is split among its columns. */
#include "base/overlap.h"
#include "volume/mirror/column.h"
#include "volume/mirror/layout.h"
#include "volume/remote/remote.h"
#include "volume/s3/s3.h"

struct striped {
    struct sf_segment base;
    struct sf_layout layout;
    struct sf_segment *top; /* the layout's record; or with no columns, the segment itself */
    bool top_may_be_sealed;
    bool half_shortened; /* its record and its columns may disagree */
    pthread_mutex_t lock;
    size_t column_count;
    struct sf_column columns[SF_MAX_MEMBERS];
};

static struct striped *self_of(struct sf_segment *segment)
{
    return (struct striped *)segment;
}

static struct sf_mirror *mirror_of(const struct striped *self)
{
    return (struct sf_mirror *)self->base.volume;
}

static struct sf_name_text file_name(const struct striped *self, size_t file)
{
    return sf_layout_name(mirror_of(self), self->base.name, file);
}

/*
 * On drives the record is kept up to date, to resume from. On servers it is written once, at the
 * seal: after a break they check every write, and one that was written over would count as lost.
 * A bucket could not take it twice either.
 */
static bool may_be_resumed(const struct striped *self)
{
    const struct sf_group *group = mirror_of(self)->group;
    for (size_t i = 0; i < group->count; i++)
        if (sf_is_remote(group->members[i].given) || sf_is_s3(group->members[i].given))
            return false;
    return true;
}

static void end(struct striped *self, bool discard)
{
    void (*let_go)(struct sf_segment *) = discard ? sf_segment_close : sf_segment_leave;
    for (size_t i = 0; i < self->column_count; i++) {
        struct sf_column *column = &self->columns[i];
        let_go(column->segment);
        if (discard && column->sealed_here && !self->top_may_be_sealed)
            (void)sf_copies_ops.remove(&mirror_of(self)->whole, file_name(self, i).text, true);
        free(column->written);
    }
    let_go(self->top);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

void sf_stripes_close(struct sf_segment *segment)
{
    end(self_of(segment), true);
}

void sf_stripes_leave(struct sf_segment *segment)
{
    end(self_of(segment), false);
}

static sf_status begin(struct sf_volume *volume, const char *name, struct striped **self)
{
    SF_CHECK_MEMORY(*self = sf_allocate(1, sizeof **self));
    (*self)->base.volume = volume;
    snprintf((*self)->base.name, sizeof(*self)->base.name, "%s", name);
    pthread_mutex_init(&(*self)->lock, NULL);
    return SF_OK;
}

static sf_status finish(struct striped *self, sf_status status, struct sf_segment **segment)
{
    if (status != SF_OK) {
        sf_segment_close(&self->base);
        return status;
    }
    self->base.size = self->column_count > 0 ? self->layout.size : self->top->size;
    *segment = &self->base;
    return SF_OK;
}

enum opening { TO_CREATE, TO_READ, TO_RESUME };

static sf_status open_columns(struct striped *self, enum opening opening)
{
    struct sf_volume *whole = &mirror_of(self)->whole;
    while (self->column_count < self->layout.width) {
        size_t number = self->column_count++;
        struct sf_column *column = &self->columns[number];
        struct sf_name_text name = file_name(self, number);
        struct sf_segment *segment;
        column->data_bytes = sf_layout_column_bytes(&self->layout, number);
        column->sealed = opening == TO_READ;
        uint64_t size = sf_column_stored_bytes(column->data_bytes, self->layout.stripe_bytes);
        SF_TRY(opening == TO_CREATE ? whole->ops->create(whole, name.text, size, &segment)
               : opening == TO_READ
                   ? whole->ops->open(whole, name.text, &segment)
                   : whole->ops->resume(whole, name.text, &segment, &column->sealed));
        column->segment = segment;
        if (opening == TO_RESUME && segment->size > size && !column->sealed)
            SF_TRY(whole->ops->shorten(segment, size));
        if (opening == TO_RESUME && segment->size != size)
            return sf_fail(SF_NOT_FOUND, "%s has the wrong length", name.text);
    }
    return SF_OK;
}

static sf_status create_striped(struct striped *self)
{
    SF_TRY(sf_layout_create(mirror_of(self), self->base.name, &self->top));
    if (may_be_resumed(self))
        SF_TRY(sf_layout_write(self->top, &self->layout));
    return open_columns(self, TO_CREATE);
}

sf_status sf_stripes_create(struct sf_volume *volume, const char *name, uint64_t size,
                            struct sf_segment **segment)
{
    struct striped *self;
    SF_TRY(begin(volume, name, &self));
    struct sf_mirror *mirror = mirror_of(self);
    self->layout = sf_layout_choose(mirror, name, size);
    sf_status status = self->layout.width == 1
                           ? sf_copies_ops.create(&mirror->whole, name, size, &self->top)
                           : create_striped(self);
    mirror->leftovers.started++;
    return finish(self, status, segment);
}

static sf_status open_sealed(struct striped *self)
{
    struct sf_mirror *mirror = mirror_of(self);
    sf_status status = sf_copies_ops.open(&mirror->whole, self->base.name, &self->top);
    if (status != SF_NOT_FOUND)
        return status;
    SF_TRY(sf_layout_find(mirror, self->base.name, &self->layout));
    if ((status = open_columns(self, TO_READ)) != SF_NOT_FOUND)
        return status;
    /* A missing column is damage, unless the segment was being removed just now. */
    SF_TRY(sf_layout_find(mirror, self->base.name, &self->layout));
    return sf_fail(SF_DAMAGED, "%s is missing", file_name(self, self->column_count - 1).text);
}

sf_status sf_stripes_open(struct sf_volume *volume, const char *name, struct sf_segment **segment)
{
    struct striped *self;
    SF_TRY(begin(volume, name, &self));
    return finish(self, open_sealed(self), segment);
}

static sf_status pick_up(struct striped *self, bool *sealed)
{
    struct sf_volume *whole = &mirror_of(self)->whole;
    struct sf_name_text record = file_name(self, SF_LAYOUT_RECORD);
    struct sf_segment *top;
    sf_status status = whole->ops->resume(whole, self->base.name, &top, sealed);
    bool striped = status == SF_NOT_FOUND && *record.text;
    SF_TRY(striped ? whole->ops->resume(whole, record.text, &top, sealed) : status);
    self->top = top;
    if (!striped)
        return SF_OK;
    status = sf_layout_read(top, &self->layout);
    SF_TRY(status == SF_DAMAGED ? SF_NOT_FOUND : status);
    /* What a shortening that broke off may have left. */
    for (size_t i = self->layout.width; !*sealed && i < mirror_of(self)->group->count; i++)
        (void)whole->ops->remove(whole, file_name(self, i).text, false);
    return open_columns(self, *sealed ? TO_READ : TO_RESUME);
}

sf_status sf_stripes_resume(struct sf_volume *volume, const char *name, struct sf_segment **segment,
                            bool *sealed)
{
    struct striped *self;
    SF_TRY(begin(volume, name, &self));
    return finish(self, pick_up(self, sealed), segment);
}

void sf_stripes_submit(struct sf_segment *segment, struct sf_io *io)
{
    struct striped *self = self_of(segment);
    if (self->column_count == 0) {
        sf_copies_submit(self->top, io);
        return;
    }
    sf_status status = sf_segment_check_range(segment, io->write, io->offset, io->size);
    if (status != SF_OK) {
        io->done(io, status);
        return;
    }
    uint64_t unit = self->layout.stripe_bytes;
    struct sf_io_parts *parts = sf_io_split(io, io->size / unit + 2);
    if (!parts)
        return;
    for (size_t skip = 0, size; skip < io->size; skip += size) {
        uint64_t stripe = (io->offset + skip) / unit, within = (io->offset + skip) % unit;
        struct sf_column *column = &self->columns[stripe % self->column_count];
        size = sf_min(unit - within, io->size - skip);
        struct sf_io *part =
            sf_io_next_part(parts, skip, size, stripe / self->column_count * unit + within);
        if (io->write)
            sf_column_note(column, &self->lock, part);
        sf_copies_submit(column->segment, part);
    }
    sf_io_join(parts);
}

/* The record goes first, so that resume() can finish the rest. */
static sf_status shorten_columns(struct striped *self, uint64_t size)
{
    struct sf_layout *layout = &self->layout;
    self->half_shortened = true;
    sf_layout_shorten(layout, size);
    if (may_be_resumed(self))
        SF_TRY(sf_layout_write(self->top, layout));
    self->base.size = size;
    while (self->column_count > layout->width) {
        struct sf_column *column = &self->columns[--self->column_count];
        sf_segment_close(column->segment);
        free(column->written);
    }
    for (size_t i = 0; i < self->column_count; i++)
        SF_TRY(sf_column_shorten(&self->columns[i], sf_layout_column_bytes(layout, i),
                                 layout->stripe_bytes));
    self->half_shortened = false;
    return SF_OK;
}

static sf_status check_not_half_shortened(const struct striped *self)
{
    return self->half_shortened
               ? sf_fail(SF_LOST, "%s could not be shortened. Write it again", self->base.name)
               : SF_OK;
}

sf_status sf_stripes_shorten(struct sf_segment *segment, uint64_t size)
{
    struct striped *self = self_of(segment);
    if (self->column_count == 0) {
        sf_status status = sf_copies_ops.shorten(self->top, size);
        segment->size = self->top->size;
        return status;
    }
    bool unsealed = true;
    for (size_t i = 0; i < self->column_count; i++)
        unsealed &= !self->columns[i].sealed;
    SF_TRY(sf_segment_check_shortening(segment, unsealed, size));
    SF_TRY(check_not_half_shortened(self));
    return shorten_columns(self, size);
}

/* A name may have been sealed whole, or striped, when there were other members. */
static sf_status check_name_is_free(struct striped *self)
{
    struct sf_name_text record = file_name(self, SF_LAYOUT_RECORD);
    if (*record.text)
        SF_TRY(sf_copies_check_free(mirror_of(self), record.text));
    return sf_copies_check_free(mirror_of(self), self->base.name);
}

static sf_status seal_column(void *context, size_t number)
{
    struct sf_column *column = &((struct striped *)context)->columns[number];
    return column->sealed ? SF_OK : sf_column_seal(column);
}

sf_status sf_stripes_seal(struct sf_segment *segment)
{
    struct striped *self = self_of(segment);
    struct sf_group *group = mirror_of(self)->group;
    uint64_t changes = sf_group_census(group).changes;
    SF_TRY(check_not_half_shortened(self));
    SF_TRY(check_name_is_free(self));
    if (self->column_count > 0 && !may_be_resumed(self))
        SF_TRY(sf_layout_write(self->top, &self->layout));
    /* The columns are sealed at once, or the members' flushes would add up. */
    SF_TRY(sf_overlap(self->column_count, self->column_count, seal_column, self));
    self->top_may_be_sealed = true;
    SF_TRY(sf_copies_seal_free_name(self->top));
    /* No repair could see the columns until now. */
    for (size_t i = 0; i < self->column_count && sf_group_census(group).changes != changes; i++)
        SF_TRY(sf_copies_top_up(mirror_of(self), file_name(self, i).text, 0));
    return SF_OK;
}
