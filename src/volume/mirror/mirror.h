/* A volume over others, its members, that stripes segments across them and keeps copies of each. */
#pragma once

#include "volume/volume.h"

#define SF_MIRROR_SCHEME "mirror:"
enum { SF_MAX_MEMBERS = 64 };

/* Whether it is mirror:A,B or sf://A,B/RUN. */
bool sf_is_mirror(const char *location);

/* The members that a location names. Free them after a failure too. */
struct sf_locations {
    char *all[SF_MAX_MEMBERS];
    size_t count;
};

sf_status sf_locations_parse(const char *location, struct sf_locations *locations);
void sf_locations_free(struct sf_locations *locations);

/* The one location that names them all; malloc'd, or NULL. */
char *sf_locations_join(const char *const *locations, size_t count);

sf_status sf_mirror_open(const char *location, const struct sf_volume_options *options,
                         struct sf_volume **volume);
