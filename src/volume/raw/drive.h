/*
 * The parts of a raw volume. All volumes on one drive share its table, which is kept in memory.
 *
 *   locate.c      from a location to a disk and a folder
 *   format.c      makes a blank disk a drive
 *   mount.c       reads the table, once for a process
 *   entries.c     the table in memory, and the space that it gives out
 *   table.c       changes the table on the disk, in an order that a power cut cannot hurt
 *   operations.c  the volume's functions
 */
#pragma once

#include "block/disk.h"
#include "volume/raw/layout.h"
#include "volume/raw/ranges.h"

#include <limits.h>
#include <sys/types.h>

struct sf_raw_key {
    const char *name;
    bool sealed;
};

struct sf_raw_folder {
    struct sf_raw_key key;
    void *entries; /* a tsearch() tree */
    char path[];
};

/* A segment. One that is unsealed is in memory alone. */
struct sf_raw_entry {
    struct sf_raw_key key;
    struct sf_raw_folder *folder;
    struct sf_raw_record record;
    size_t users;
    bool listed;
    bool doubtful; /* its record may or may not be on the disk */
    /* No other bytes are read or sealed: they may be what is left of another tenant's. */
    struct sf_ranges written;
    uint64_t failed_flushes; /* the drive's, when it was made */
    int64_t renewed_ms;      /* or 0; in memory alone, since nothing purges a raw drive */
    char name[];
};

struct sf_raw_drive {
    struct sf_disk *disk;
    struct sf_raw_header header;

    struct sf_error read_only; /* why, if it is; set under both `writing` and `lock` */
    pthread_mutex_t entering;  /* held while a folder is made; taken first */
    pthread_mutex_t writing;   /* held while the table on the disk changes; taken before `lock` */
    uint64_t sequence;

    pthread_mutex_t lock; /* for the entries too */
    void *folders;        /* a tsearch() tree */
    struct sf_ranges free_extents, free_slots;
    uint64_t failed_flushes;

    /* Under the lock of the list of mounted drives. */
    char *spelling;
    size_t users;
    pid_t process;
    struct sf_raw_drive *next;
};

/* ---- locate.c ---- */

struct sf_raw_place {
    char disk[PATH_MAX + sizeof SF_SPDK_SCHEME];
    char folder[PATH_MAX];
};

bool sf_raw_locate(const char *location, struct sf_raw_place *place);
sf_status sf_raw_open_disk(const struct sf_raw_place *place, struct sf_disk **disk);
sf_status sf_raw_transfer(struct sf_disk *disk, struct sf_io io);

/* ---- mount.c ---- */

sf_status sf_raw_mount(const struct sf_raw_place *place, struct sf_raw_drive **drive);
void sf_raw_share(struct sf_raw_drive *drive);
void sf_raw_unmount(struct sf_raw_drive *drive);

/* ---- entries.c; these need the lock ---- */

/* A folder stays in memory until the drive is unmounted. Both give NULL if there is none. */
struct sf_raw_folder *sf_raw_find_folder(const struct sf_raw_drive *drive, const char *path);
struct sf_raw_entry *sf_raw_find(const struct sf_raw_folder *folder, const char *name, bool sealed);

/* The caller holds `lock` or `writing`. */
sf_status sf_raw_check_writable(const struct sf_raw_drive *drive);

/* Fills in the slot and the runs, for which `record` has room, without taking them. */
sf_status sf_raw_find_room(const struct sf_raw_drive *drive, struct sf_raw_record *record);

/* Lists a copy of the record, and takes its slot and runs. SF_EXISTS if any is another's. */
sf_status sf_raw_add(struct sf_raw_drive *drive, const struct sf_raw_record *record, bool sealed,
                     struct sf_raw_entry **entry);
/* For an unsealed entry that nobody else uses: frees the extents past `size`. */
void sf_raw_shorten(struct sf_raw_drive *drive, struct sf_raw_entry *entry, uint64_t size);
sf_status sf_raw_list_as_sealed(struct sf_raw_entry *entry);
/* The second takes the first's place. */
void sf_raw_list_instead(struct sf_raw_entry *old, struct sf_raw_entry *entry);
void sf_raw_unlist(struct sf_raw_entry *entry);
uint64_t sf_raw_free_bytes(const struct sf_raw_drive *drive);

/* In order. `visit` may not change the tree. */
void sf_raw_each(const void *tree, void (*visit)(void *context, const void *item), void *context);
void sf_raw_forget_all(struct sf_raw_drive *drive);

/* Without the lock: ends a use. After an unlisted entry's last, its space is trimmed and free. */
void sf_raw_release(struct sf_raw_drive *drive, struct sf_raw_entry *entry);

/* ---- table.c; these take both locks, and need a use of the entry ---- */

/* `replaced` is the sealed entry of that name, which then goes; or NULL. */
sf_status sf_raw_seal(struct sf_raw_drive *drive, struct sf_raw_entry *entry,
                      struct sf_raw_entry *replaced);

/* Makes sure of an entry that is listed as sealed. */
sf_status sf_raw_confirm(struct sf_raw_drive *drive, struct sf_raw_entry *entry);

struct sf_raw_entries {
    struct sf_raw_drive *drive;
    struct sf_raw_entry **all; /* any may be NULL */
    size_t count;
};

/* Takes sealed entries off the disk, with one flush. */
sf_status sf_raw_erase(struct sf_raw_entries *entries);

/* Unlists it, unless it has been sealed. */
void sf_raw_discard(struct sf_raw_drive *drive, struct sf_raw_entry *entry);

/* Without the locks: writes a record to one table, or with NULL erases the slot there. */
sf_status sf_raw_write_slot(struct sf_raw_drive *drive, size_t table, uint64_t slot,
                            const struct sf_raw_record *record);
