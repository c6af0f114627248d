/* Looking up and removing many segments, in as few waits as the volume allows. */
#pragma once

#include "volume/volume.h"

/* The largest record that a lookup reads. */
enum { SF_MAX_LOOKUP_BYTES = SF_IO_ALIGN };

struct sf_lookup {
    struct sf_name_text name;
    sf_status status; /* SF_PENDING until it is known; then SF_OK if sealed, or SF_NOT_FOUND */
    uint8_t *data;    /* malloc'd: the record's checked bytes, if they were asked for */
    size_t size;
};

/* Settles each lookup that is pending, or fails. With `read`, each name must be a record's. */
sf_status sf_volume_look_up(struct sf_volume *volume, struct sf_lookup *lookups, size_t count,
                            bool read);

/* Frees the array too. It takes NULL. */
void sf_lookups_free(struct sf_lookup *lookups, size_t count);

/* As remove_many() in the table, on any volume. */
sf_status sf_volume_remove_many(struct sf_volume *volume, const struct sf_name_text *names,
                                size_t count);
