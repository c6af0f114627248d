/* Uses a volume's own way to do many at once, and its single calls for the rest. */
#include "volume/batch.h"

#include "base/overlap.h"
#include "volume/record.h"

struct looking {
    struct sf_volume *volume;
    struct sf_lookup *lookups;
    bool read;
};

static sf_status look_up_one(void *context, size_t number)
{
    const struct looking *self = context;
    struct sf_lookup *it = &self->lookups[number];
    if (it->status != SF_PENDING)
        return SF_OK;
    sf_status status = self->read ? sf_record_read(self->volume, it->name.text, SF_MAX_LOOKUP_BYTES,
                                                   &it->data, &it->size)
                                  : sf_volume_look_for(self->volume, it->name.text);
    if (status != SF_OK && status != SF_NOT_FOUND)
        return status;
    it->status = status;
    return SF_OK;
}

sf_status sf_volume_look_up(struct sf_volume *volume, struct sf_lookup *lookups, size_t count,
                            bool read)
{
    if (volume->ops->look_up)
        SF_TRY(volume->ops->look_up(volume, lookups, count, read));
    size_t pending = 0;
    for (size_t i = 0; i < count; i++)
        pending += lookups[i].status == SF_PENDING;
    size_t width = sf_max(sf_width_for_brief(pending), sf_min(pending, volume->readers));
    return sf_overlap(count, width, look_up_one, &(struct looking){volume, lookups, read});
}

void sf_lookups_free(struct sf_lookup *lookups, size_t count)
{
    for (size_t i = 0; lookups && i < count; i++)
        free(lookups[i].data);
    free(lookups);
}

sf_status sf_volume_remove_many(struct sf_volume *volume, const struct sf_name_text *names,
                                size_t count)
{
    if (count > 1 && volume->ops->remove_many)
        return volume->ops->remove_many(volume, names, count);
    for (size_t i = 0; i < count; i++)
        SF_TRY(volume->ops->remove(volume, names[i].text, true));
    return SF_OK;
}
