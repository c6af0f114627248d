/* The seam between the store and storage: a volume holds named, immutable segments. */
#pragma once

#include "block/io.h"

#include <stdatomic.h>

enum { SF_SEGMENT_NAME_BYTES = 128, SF_FOLDER_BYTES = 384 };

/* A label lists a mirror's members. A raw drive keeps room for it, to allow a repair. */
#define SF_LABEL_PREFIX "label-"

/* The store's names of no attempt start so. Any job removes such a segment that is left. */
#define SF_TRIAL_PREFIX "step-0000000000.0-"

/* A mirror names a segment's stripes NAME_sK in a client, and NAME+sK in a server. */
#define SF_STRIPE_MARKS "_+"

enum sf_volume_mode {
    SF_VOLUME_EXISTING = 0,
    SF_VOLUME_CREATE = 1,
    SF_VOLUME_SERVE = 2, /* as a server's drive, which no other server may have */
    SF_VOLUME_CREATE_AND_SERVE = SF_VOLUME_CREATE | SF_VOLUME_SERVE
};

/* Only `mode` is for every kind of volume. The rest is for one that has members. */
struct sf_volume_options {
    enum sf_volume_mode mode;
    uint64_t copies;       /* at least this many; or 0 */
    uint64_t stripe_bytes; /* for a new mirror; or 0 */
    uint64_t generation;   /* of the label, if another rank has just opened it; or 0 */
    bool repairing;        /* change the labels even without SF_VOLUME_CREATE; `copies` is exact */
    bool replace;          /* give up the absent members, and take in the new ones that are named */
    bool accept_loss;      /* do that even if files are lost with them */
};

/* How a volume's members stand. A volume with no members counts as its own only one. */
struct sf_census {
    size_t members, absent;
    uint32_t copies;
    bool settled;     /* every segment has been seen to have that many copies */
    uint64_t changes; /* grows when a member goes or comes */
    uint64_t generation;
};

struct sf_volume {
    const struct sf_volume_ops *ops;
    char *location;
    uint64_t hardware;    /* the same for volumes that would fail together: a drive, or a host */
    bool redundant;       /* it keeps more than one copy */
    bool served;          /* it is a server's drive, or a folder on one */
    bool in_bucket;       /* wholly or in part: requests cost money, and removals cut reads short */
    bool local;           /* it is one drive of this machine, which a short queue keeps busy */
    size_t readers;       /* how many reads at once it takes to be fast, or 0 for the usual */
    uint64_t grain_bytes; /* on such a drive, a file takes a multiple of this */
    /* May be NULL. In an outage, it asks the mirror in `holder` whether to stop retrying. */
    bool (*may_give_up)(void *holder);
    void *holder;
    atomic_uint sharers; /* besides whoever opened it */
};

struct sf_name_text {
    char text[SF_SEGMENT_NAME_BYTES];
};

struct sf_segment {
    struct sf_volume *volume;
    uint64_t size;
    char name[SF_SEGMENT_NAME_BYTES];
};

typedef sf_status (*sf_segment_visitor)(void *context, const char *name, bool sealed);

/* A run, or one of its files. */
struct sf_stored {
    const char *folder; /* TENANT/RUN */
    const char *name;   /* "" unless it is a sealed segment */
    uint64_t bytes;
    int64_t time_ms; /* since 1970 */
};

typedef void (*sf_stored_visitor)(void *context, const struct sf_stored *stored);

struct sf_audit;
struct sf_lookup;
struct sf_run_search;

/* All may be called from several threads at once. */
struct sf_volume_ops {
    /* Starts a segment and reserves its space. SF_EXISTS if it was started before. */
    sf_status (*create)(struct sf_volume *volume, const char *name, uint64_t size,
                        struct sf_segment **segment);
    /* Opens a sealed segment. Unless it is in a bucket, it stays readable if it is then removed. */
    sf_status (*open)(struct sf_volume *volume, const char *name, struct sf_segment **segment);
    /*
     * Queues a read or a write; may wait for room. A read that cannot be served is SF_DAMAGED. In a
     * bucket, a page may be written again only with the same bytes.
     */
    void (*submit)(struct sf_segment *segment, struct sf_io *io);
    /*
     * Makes a created segment `size` long, and gives back the rest of its space. Needs all I/O to
     * be done, and none to have gone past `size`. Writes may follow. After a failure, close it.
     */
    sf_status (*shorten)(struct sf_segment *segment, uint64_t size);
    /*
     * After SF_OK the segment survives a power cut, and list() shows it sealed. SF_EXISTS if the
     * name is taken. After any other failure it may or may not be sealed.
     */
    sf_status (*seal)(struct sf_segment *segment);
    /*
     * Like seal(), but it replaces a segment of that name, so that there is always one or the
     * other. A mirror has NULL here.
     */
    sf_status (*replace)(struct sf_segment *segment);
    /* All I/O must be done first. Discards a segment that was created and not sealed. */
    void (*close)(struct sf_segment *segment);
    sf_status (*list)(struct sf_volume *volume, sf_segment_visitor visit, void *context);
    /*
     * After SF_OK the segment stays gone through a power cut. A missing one is no failure. An
     * unsealed one may stay if someone else started it after this volume's latest list().
     */
    sf_status (*remove)(struct sf_volume *volume, const char *name, bool sealed);
    /* May be NULL. The same for several sealed segments. After a failure, any may be gone. */
    sf_status (*remove_many)(struct sf_volume *volume, const struct sf_name_text *names,
                             size_t count);
    /* May be NULL. As sf_volume_look_up(), but it may leave any lookup pending. */
    sf_status (*look_up)(struct sf_volume *volume, struct sf_lookup *lookups, size_t count,
                         bool read);
    /* 0 if unknown. Of a cluster's file system, it is only one job's share. */
    uint64_t (*capacity_bytes)(struct sf_volume *volume);
    /* May be NULL. How many more bytes of segments fit, within any quota; UINT64_MAX if unknown. */
    uint64_t (*room_bytes)(struct sf_volume *volume);
    /*
     * May be NULL. Gives a sealed segment's time of writing, in ms since 1970 by the store's own
     * clock. With `renew` it first sets that time to now, on every file that holds a part or a copy
     * of the segment and on the volume's labels, so that a purge by age spares them. Renewing needs
     * no free space and need not survive a power cut. One try, with no waiting for a store that is
     * away. A bucket renews only empty segments, and the rest are SF_UNSUPPORTED.
     */
    sf_status (*stamp)(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms);
    /* How I/O is done, as a static string. */
    const char *(*describe)(struct sf_volume *volume);
    void (*destroy)(struct sf_volume *volume);

    /* ---- Only for a volume that a server serves ---- */

    /* Like close(), but an unsealed segment stays, as it would after a kill. */
    void (*leave)(struct sf_segment *segment);
    /* Opens a created segment again, to read, write and seal; or only to read, if it is sealed. */
    sf_status (*resume)(struct sf_volume *volume, const char *name, struct sf_segment **segment,
                        bool *sealed);

    /* ---- Only for a server's drive ---- */

    /* Opens TENANT/RUN as a volume, which must be closed before this one. */
    sf_status (*open_folder)(struct sf_volume *volume, const char *path, enum sf_volume_mode mode,
                             struct sf_volume **folder);
    /* Visits a tenant's runs and files, or with NULL everyone's. `visit` may do no I/O. */
    sf_status (*survey)(struct sf_volume *volume, const char *tenant, sf_stored_visitor visit,
                        void *context);
    /* Fails if the drive is gone. One that cannot be written has no bytes free. */
    sf_status (*examine)(struct sf_volume *volume, uint64_t *free_bytes);

    /* ---- Only for a volume that has, or may have, several copies ---- */

    /* As sf_audit_segment(). */
    sf_status (*audit)(struct sf_volume *volume, const char *name, struct sf_audit *audit);
    /* Both or neither may be NULL. The second records that every segment had its copies, unless
     * members have changed since `census`. */
    struct sf_census (*census)(struct sf_volume *volume);
    sf_status (*settle)(struct sf_volume *volume, const struct sf_census *census);

    /* ---- Only for a volume that can be away: across a network, or on a mount ---- */

    /* May be NULL. Whether a NIC can move this GPU memory; with no `data`, whether it might. */
    bool (*reaches)(struct sf_volume *volume, struct sf_region *region);
    /* One try. */
    bool (*answers)(struct sf_volume *volume);

    /*
     * May be NULL. How many other runs are writing to it now. One try, with no waiting for a server
     * that is away; 0 if unknown.
     */
    uint32_t (*other_writers)(struct sf_volume *volume);
    /* May be NULL. Fills in `transport` and `route`, and any counts of requests. */
    void (*describe_route)(struct sf_volume *volume, struct sf_stats *stats);
};

/* These three find the kind of volume that the location names, in the table in kinds.c. */
sf_status sf_volume_open(const char *location, enum sf_volume_mode mode, struct sf_volume **volume);
sf_status sf_volume_open_with(const char *location, const struct sf_volume_options *options,
                              struct sf_volume **volume);
/* This one is for a mirror's member or a server's drive, which cannot have members itself. */
sf_status sf_volume_open_one(const char *location, enum sf_volume_mode mode,
                             struct sf_volume **volume);

/* Whether only the run's owner may read the segment. */
static inline bool sf_is_private(const char *name)
{
    return strncmp(name, SF_TRIAL_PREFIX, strlen(SF_TRIAL_PREFIX)) == 0;
}

/* Whether a segment of this name shows that its volume is one member of a mirror. */
bool sf_is_label(const char *name);

/* The failure for such a member that was named alone. It gives the location of the whole. */
sf_status sf_fail_as_member(struct sf_volume *volume);

static inline struct sf_census sf_volume_census(struct sf_volume *volume)
{
    return volume->ops->census ? volume->ops->census(volume)
                               : (struct sf_census){.members = 1, .copies = 1, .settled = true};
}

static inline sf_status sf_volume_settle(struct sf_volume *volume, const struct sf_census *census)
{
    return volume->ops->settle ? volume->ops->settle(volume, census) : SF_OK;
}

/* It then stays open until it has been closed once more. */
static inline struct sf_volume *sf_volume_share(struct sf_volume *volume)
{
    volume->sharers++;
    return volume;
}

/* Takes NULL, and leaves this thread's message as it was. */
void sf_volume_close(struct sf_volume *volume);

/* Fills in `io`, `transport` and `route`. */
void sf_volume_describe_route(struct sf_volume *volume, struct sf_stats *stats);

static inline bool sf_volume_reaches(struct sf_volume *volume, struct sf_region *region)
{
    return volume->ops->reaches && volume->ops->reaches(volume, region);
}

static inline uint64_t sf_volume_room_bytes(struct sf_volume *volume)
{
    return volume->ops->room_bytes ? volume->ops->room_bytes(volume) : UINT64_MAX;
}

static inline sf_status sf_volume_stamp(struct sf_volume *volume, const char *name, bool renew,
                                        int64_t *time_ms)
{
    return volume->ops->stamp ? volume->ops->stamp(volume, name, renew, time_ms)
                              : sf_fail(SF_UNSUPPORTED, "it keeps no times");
}

/* How long to pause between two looks. In a bucket that grows with the wait. */
double sf_volume_pause_seconds(const struct sf_volume *volume, double usual_seconds,
                               double waited_seconds);

/* SF_OK if it is there and sealed, and SF_NOT_FOUND if not. */
sf_status sf_volume_look_for(struct sf_volume *volume, const char *name);

/* These submit and wait. The read is a verified one. */
sf_status sf_segment_transfer(struct sf_segment *segment, struct sf_io io);
sf_status sf_segment_read(struct sf_segment *segment, uint64_t offset, uint8_t *data, size_t size);
sf_status sf_segment_write(struct sf_segment *segment, uint64_t offset, uint8_t *data, size_t size);

/* Past the end, a write is SF_INVALID and a read is SF_DAMAGED. */
sf_status sf_segment_check_range(const struct sf_segment *segment, bool write, uint64_t offset,
                                 uint64_t size);

/* SF_INVALID unless it is unsealed, and `size` is whole pages, at least one, of what it has. */
sf_status sf_segment_check_shortening(const struct sf_segment *segment, bool unsealed,
                                      uint64_t size);

#define sf_fail_open_twice(name)                                                                   \
    sf_fail(SF_INVALID, "cannot shorten %s: it is open twice. Check what else uses the run", name)

/* Both take NULL, and leave this thread's message as it was. A volume with no leave() closes. */
void sf_segment_close(struct sf_segment *segment);
void sf_segment_leave(struct sf_segment *segment);
