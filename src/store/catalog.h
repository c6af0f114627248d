/* What a location holds, from its listing and its commits alone. */
#pragma once

#include "store/tag_record.h"

enum { SF_MAX_TAG_RECORDS = 8192 };

struct sf_entry {
    struct sf_name name; /* first, so that entries sort as names do */
    bool sealed;
    bool implied; /* it is a commit whose file is gone, and of which a tag's record has a copy */
};

struct sf_listed {
    struct sf_id id;
    struct sf_commit *commit; /* NULL until it is loaded, or if it cannot be read */
    char *problem;
    sf_status status; /* SF_OK, SF_DAMAGED, SF_UNSUPPORTED, or SF_NOT_FOUND if just pruned */
    bool blemished;   /* it is intact, but shares a file that is damaged elsewhere */
    bool files_seen;  /* all that its commit names, in or since the latest listing */
};

/* Start with {.volume = ...}. Both arrays are oldest first. */
struct sf_catalog {
    struct sf_volume *volume;
    struct sf_entry *entries;
    size_t entry_count;
    struct sf_listed *snapshots;
    size_t snapshot_count;
    uint32_t highest_attempt;
    bool marked_committed;
    bool secondhand; /* it has no entries: rank 0 listed them, and looks for what commits name */

    /* Of `stillframe tag`: the records in the order of their names, and the pinned snapshots. */
    struct sf_tag_record *tag_records;
    size_t tag_record_count;
    struct sf_id *pins;
    size_t pin_count;

    /* Data that has been read whole, in order. Snapshots share it, and once is enough. */
    struct sf_name *intact;
    size_t intact_count, intact_capacity;
};

/* Lists the volume again. Commits that were loaded stay loaded. */
sf_status sf_catalog_refresh(struct sf_catalog *catalog);
/* The same, without reading the tags' records. Nothing may then ask who holds a tag. */
sf_status sf_catalog_refresh_names(struct sf_catalog *catalog);
/* The same, with the listing that another catalog has just taken of the location. */
sf_status sf_catalog_refresh_from(struct sf_catalog *catalog, const struct sf_catalog *listed);
void sf_catalog_free(struct sf_catalog *catalog);

/* These keep the snapshots up to date between listings. The entries stay as they were listed. */
sf_status sf_catalog_append(struct sf_catalog *catalog, struct sf_id newest);
void sf_catalog_forget(struct sf_catalog *catalog, struct sf_id id);

/* These open a volume and list it. Call sf_catalog_close() after a failure too. */
sf_status sf_catalog_open(struct sf_catalog *catalog, const char *location,
                          enum sf_volume_mode mode);
sf_status sf_catalog_open_with(struct sf_catalog *catalog, const char *location,
                               const struct sf_volume_options *options);
void sf_catalog_close(struct sf_catalog *catalog);

/* Reads the commit and looks for what it names. Damage goes into `listed`, and is no failure. */
sf_status sf_catalog_load(const struct sf_catalog *catalog, struct sf_listed *listed);
sf_status sf_catalog_load_all(const struct sf_catalog *catalog);

/* Pruning removes the commit first, so a file that is missing under a commit is damage. */
bool sf_catalog_was_pruned(const struct sf_catalog *catalog, struct sf_id id);

/* Records this thread's failure against `listed` if it is about the snapshot; else returns it. */
sf_status sf_catalog_blame(const struct sf_catalog *catalog, struct sf_listed *listed,
                           sf_status status);

bool sf_catalog_has(const struct sf_catalog *catalog, const struct sf_name *name, bool sealed);

/* Whether the snapshot exists only through the copy of its commit in a tag's record. */
bool sf_catalog_lacks_commit(const struct sf_catalog *catalog, struct sf_id id);

/* NULL if it is not listed. */
struct sf_listed *sf_catalog_find(const struct sf_catalog *catalog, struct sf_id id);

/* Loads commits, newest first, until one is readable. Sets NULL if none is. */
sf_status sf_catalog_newest(const struct sf_catalog *catalog, const struct sf_commit **commit);

/* The same, passing over those that have diverged. */
sf_status sf_catalog_newest_healthy(const struct sf_catalog *catalog,
                                    const struct sf_commit **commit);

/* The newest commit's, whether it is readable or not; of attempt 0 if there is none. */
static inline struct sf_id sf_catalog_last(const struct sf_catalog *catalog)
{
    return catalog->snapshot_count > 0 ? catalog->snapshots[catalog->snapshot_count - 1].id
                                       : (struct sf_id){0};
}

static inline bool sf_catalog_ever_committed(const struct sf_catalog *catalog)
{
    return catalog->snapshot_count > 0 || catalog->marked_committed;
}

/* Fails if the run has had snapshots and has none now; warns of a newest one with no commit. */
sf_status sf_catalog_check_for_losses(const struct sf_catalog *catalog);

/* Whether `listed`, which must be loaded, still holds the tag that it was saved with. */
bool sf_catalog_holds_tag(const struct sf_catalog *catalog, const struct sf_listed *listed);

/* `name` holds the text that the result points to. All later commits must be loaded. */
struct sf_snapshot_info sf_catalog_info(const struct sf_catalog *catalog,
                                        const struct sf_listed *listed, struct sf_name_text *name);

/* Whether a loaded snapshot is one that `step` and `tag` ask for. */
bool sf_is_selected(const struct sf_catalog *catalog, const struct sf_listed *listed,
                    const struct sf_selector *selector);
