/*
 * The parts of a mirror. The lower half keeps whole segments on `copies` members. The upper half
 * cuts a large segment into columns, each of which is such a segment.
 *
 *   operations.c     the mirror's own table, its opening and its folders
 *   stripes.c        an open segment, and its columns
 *   stripe_files.c   listing, looking up, removing and auditing them
 *   copies.c         whole segments: where they go, and when they count as sealed
 *   copy_files.c     listing, looking up and removing those
 *   transfer.c       their I/O, on each member's threads
 *   verified_read.c  reading that checks, and picks the copy that is intact
 *   repair.c         audits, and making copies
 *   free_space.c     how much more fits
 *   stamp.c          the times of files
 *   members.c        which members are there
 *   membership.c     changing the label
 *
 * A set of members is a mask of their positions in the location.
 */
#pragma once

#include "base/system.h"
#include "volume/audit.h"
#include "volume/listing.h"
#include "volume/mirror/label.h"

#include <stdatomic.h>

enum { SF_WORKERS = 8, SF_WHY_BYTES = 700 };

typedef uint64_t sf_members;

static inline sf_members sf_just(size_t member)
{
    return (sf_members)1 << member;
}

static inline size_t sf_first_of(sf_members members)
{
    return (size_t)__builtin_ctzll(members);
}

static inline size_t sf_size_of(uint64_t set)
{
    return (size_t)__builtin_popcountll(set);
}

#define SF_EACH(member, members)                                                                   \
    for (size_t rest_ = (members), (member) = 0; rest_ && ((member) = sf_first_of(rest_), true);   \
         rest_ &= rest_ - 1)

struct sf_member {
    struct sf_group *group;
    char *given;
    pthread_mutex_t looking; /* taken before the group's monitor */

    /* Under the monitor: what the last look found. */
    struct sf_volume *volume; /* or NULL; lasts as long as the group, even if it is replaced */
    sf_status status;         /* SF_OK with a label, SF_NOT_FOUND without; else what failed */
    bool blank, damaged_label;
    uint64_t set, id, generation;
    char why[SF_WHY_BYTES];
    bool warned_absent, warned_refusal;

    /* Under the monitor: its work. */
    uint64_t unsealed_bytes;
    pthread_t workers[SF_WORKERS];
    size_t worker_count, working, reading;
    pthread_cond_t wanted;
    double seconds_per_byte, measured_at;
};

/* Who was there at one moment. */
struct sf_roster {
    sf_members present;
    uint8_t places[SF_MAX_MEMBERS];
    uint64_t absent_places;
    uint32_t copies, assured;
};

struct sf_group {
    struct sf_volume_options options;
    char *location;
    size_t count;
    struct sf_member members[SF_MAX_MEMBERS];

    struct sf_monitor monitor;
    struct sf_label label; /* the newest that any member has shown; empty before that */
    bool provisional;      /* it has no labels yet, and is only read */
    bool opened, stopping, warned_short;
    struct sf_roster roster;
    uint64_t changes;
    struct sf_volume **replaced;
    size_t replaced_count, replaced_capacity;
    pthread_t prober;
    bool probing, prober_started;
    double probed_at;
    struct sf_copies *unsealed;
    size_t turn; /* of the members, for what goes where all else is equal */
    struct sf_io *first, *last;
    size_t queued;
};

/*
 * The files of unsealed segments, as last listed. A killed job leaves some for each rank, and
 * removing each must not take a listing of its own.
 */
struct sf_leftovers {
    pthread_mutex_t lock;
    struct sf_listing files;
    bool known;
    uint64_t epoch;               /* of that listing */
    atomic_uint_fast64_t started; /* segments, here; the epoch adds the group's changes */
};

/* The mirror itself, or one of a server's folders on it. */
struct sf_mirror {
    struct sf_volume base;
    struct sf_volume whole; /* the lower half */
    struct sf_group *group;
    char *folder; /* or NULL */
    pthread_mutex_t opening;
    struct sf_member_folder {
        struct sf_volume *volume, *root;
        struct sf_member_folder
            *earlier; /* on a root that was replaced; segments may be open in it */
        bool durable; /* it has been opened to be written */
    } folders[SF_MAX_MEMBERS];
    struct sf_leftovers leftovers;
};

static inline struct sf_mirror *sf_mirror_of_whole(struct sf_volume *whole)
{
    return (struct sf_mirror *)((char *)whole - offsetof(struct sf_mirror, whole));
}

/* A whole segment. */
struct sf_copies {
    struct sf_segment base;
    struct sf_mirror *mirror;
    struct sf_segment *on[SF_MAX_MEMBERS];
    sf_members odd; /* that have it at another size, or cannot open it */
    bool unsealed;
    atomic_bool warned;

    /* Under the group's monitor. */
    sf_members live, charged;
    sf_status failure; /* of the last copy that was dropped */
    char why[SF_WHY_BYTES];
    struct sf_copies *next;
};

/* ---- members.c ---- */

/* Opens it if need be, reads its label, and counts everyone again. */
void sf_member_look(struct sf_member *member, enum sf_volume_mode mode);

/* The callers of these two hold the monitor. */
void sf_group_count(struct sf_group *group);
const char *sf_member_name(const struct sf_member *member);

/* Counts it absent if this thread's failure is about the member, and not about one file. */
void sf_member_blame(struct sf_member *member, sf_status status);

/* The same, unless its label can still be read. Returns whether it is present. */
bool sf_member_excuse(struct sf_member *member, sf_status status);

/* After its listing: looks again if its label has changed. Returns whether it is present. */
bool sf_member_confirm(struct sf_member *member);

/* The last two need all members. */
enum sf_need { SF_TO_READ, SF_TO_WRITE, SF_TO_DELETE, SF_TO_START };

/* Fails if too few members are there, even on a second look. `roster` may be NULL. */
sf_status sf_group_require(struct sf_group *group, enum sf_need need, struct sf_roster *roster);
struct sf_roster sf_group_roster(struct sf_group *group);
struct sf_census sf_group_census(struct sf_group *group);

/* Has the absent members looked at in the background, now and then. */
void sf_group_probe(struct sf_group *group);
void sf_group_stop_probing(struct sf_group *group);

uint64_t sf_places_of(const struct sf_roster *roster, sf_members members);

static inline bool sf_has_copies(const struct sf_roster *roster, sf_members members)
{
    return sf_size_of(sf_places_of(roster, members)) >= roster->copies;
}

/* ---- membership.c ---- */

/* Looks at all members, and makes the labels what the options ask for. */
sf_status sf_group_update_membership(struct sf_group *group);
sf_status sf_group_settle(struct sf_group *group, uint64_t changes);

/* ---- operations.c ---- */

/* The member's own volume, or NULL. */
struct sf_volume *sf_group_root(struct sf_group *group, size_t member);

/* SF_NOT_FOUND means that the member has nothing of this mirror or folder. */
sf_status sf_mirror_member(struct sf_mirror *mirror, size_t member, enum sf_volume_mode mode,
                           struct sf_volume **volume);

/* ---- copies.c ---- */

extern const struct sf_volume_ops sf_copies_ops;

/* Opens every copy there is. */
sf_status sf_copies_open(struct sf_mirror *mirror, const char *name, struct sf_copies **copies);

/* SF_EXISTS if any member has it sealed. */
sf_status sf_copies_check_free(struct sf_mirror *mirror, const char *name);

/* seal(), for a caller that has made that check. */
sf_status sf_copies_seal_free_name(struct sf_segment *segment);

/* The least busy of `candidates` that is in none of the places of `holders`; or no one. */
sf_members sf_copies_choose(struct sf_group *group, const struct sf_roster *roster,
                            sf_members candidates, sf_members holders);

/* Whether another member might do what one has failed to. */
static inline bool sf_may_go_round(sf_status status)
{
    return status == SF_IO || status == SF_UNREACHABLE || status == SF_NO_SPACE ||
           status == SF_LOST;
}

/* ---- copy_files.c ---- */

sf_status sf_copies_list(struct sf_volume *whole, sf_segment_visitor visit, void *context);
sf_status sf_copies_remove(struct sf_volume *whole, const char *name, bool sealed);
sf_status sf_copies_remove_many(struct sf_volume *whole, const struct sf_name_text *names,
                                size_t count);
sf_status sf_copies_look_up(struct sf_volume *whole, struct sf_lookup *lookups, size_t count,
                            bool read);

/* ---- transfer.c ---- */

void sf_copies_submit(struct sf_segment *segment, struct sf_io *io);
void sf_group_stop_workers(struct sf_group *group);

/* For this thread's failure: the copy is not used again. */
void sf_copies_drop(struct sf_copies *copies, size_t member, sf_status status);

/* Once no copy is left, the last one's failure. */
sf_status sf_copies_raise_failure(struct sf_copies *copies);

/* The live copies that are worth reading first. */
sf_members sf_copies_readable(struct sf_copies *copies, sf_members untried);

/* ---- verified_read.c ---- */

/* With this thread's failure, once for a segment. */
void sf_copies_warn_of_damage(struct sf_copies *copies, size_t member);

/* Whether the index of that copy is intact. If so, the caller frees index->chunks. */
bool sf_copies_read_index(struct sf_copies *copies, size_t member, struct sf_index *index);

/*
 * Sets `intact` unless some of what it gives could be checked in no copy. `index` starts zeroed,
 * and is kept from one read to the next. The caller frees index->chunks.
 */
sf_status sf_copies_read_verified(struct sf_copies *copies, const struct sf_io *io,
                                  struct sf_index *index, bool *intact);

/* ---- repair.c ---- */

sf_status sf_copies_audit(struct sf_volume *whole, const char *name, struct sf_audit *audit);

/* Brings a sealed segment up to its copies, not counting those on `doubted`. */
sf_status sf_copies_top_up(struct sf_mirror *mirror, const char *name, sf_members doubted);

/* ---- stripes.c: as the volume's table has them ---- */

sf_status sf_stripes_create(struct sf_volume *volume, const char *name, uint64_t size,
                            struct sf_segment **segment);
sf_status sf_stripes_open(struct sf_volume *volume, const char *name, struct sf_segment **segment);
sf_status sf_stripes_resume(struct sf_volume *volume, const char *name, struct sf_segment **segment,
                            bool *sealed);
void sf_stripes_submit(struct sf_segment *segment, struct sf_io *io);
sf_status sf_stripes_shorten(struct sf_segment *segment, uint64_t size);
sf_status sf_stripes_seal(struct sf_segment *segment);
void sf_stripes_close(struct sf_segment *segment);
void sf_stripes_leave(struct sf_segment *segment);

/* ---- stripe_files.c: likewise ---- */

sf_status sf_stripes_list(struct sf_volume *volume, sf_segment_visitor visit, void *context);
sf_status sf_stripes_remove(struct sf_volume *volume, const char *name, bool sealed);
sf_status sf_stripes_remove_many(struct sf_volume *volume, const struct sf_name_text *names,
                                 size_t count);
sf_status sf_stripes_look_up(struct sf_volume *volume, struct sf_lookup *lookups, size_t count,
                             bool read);
sf_status sf_stripes_audit(struct sf_volume *volume, const char *name, struct sf_audit *audit);

/* ---- free_space.c and stamp.c: likewise ---- */

uint64_t sf_mirror_room_bytes(struct sf_volume *volume);
sf_status sf_mirror_stamp(struct sf_volume *volume, const char *name, bool renew, int64_t *time_ms);
