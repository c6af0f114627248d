/* A volume over others, its members, that stripes segments across them and keeps copies of each. */
#pragma once

#include "volume/volume.h"

#define SF_MIRROR_SCHEME "mirror:"
enum { SF_MAX_MEMBERS = 64 };

struct sf_mirror_options {
    enum sf_volume_mode mode;
    uint64_t copies;       /* at least this many; or 0 */
    uint64_t stripe_bytes; /* for a new mirror; or 0 */
    uint64_t generation;   /* of the label, if another rank has just opened it; or 0 */
    bool repairing;        /* change the labels even without SF_VOLUME_CREATE; `copies` is exact */
    bool replace;          /* give up the absent members, and take in those given that are none */
    bool accept_loss;      /* even if files go with them */
};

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

sf_status sf_mirror_open(const char *location, const struct sf_mirror_options *options,
                         struct sf_volume **volume);

/* Whether a segment of this name shows that its volume is a member. */
bool sf_is_label(const char *name);

/* The failure for a member that was named alone. It gives the location of the whole. */
sf_status sf_fail_as_member(struct sf_volume *volume);

struct sf_census {
    size_t members, absent;
    uint32_t copies;
    bool settled;     /* all that it holds has been seen to have that many */
    uint64_t changes; /* grows when a member goes or comes */
    uint64_t generation;
};

/* These two take any volume; one that is no mirror is its own single member. */
struct sf_census sf_mirror_census(struct sf_volume *volume);

/* For when every segment has been found to have its copies, with no change since `census`. */
sf_status sf_mirror_settle(struct sf_volume *volume, const struct sf_census *census);
