/* A commit: the JSON record that makes a snapshot exist. It is written after all that it names. */
#pragma once

#include "base/digest.h"
#include "store/name.h"

enum { SF_MAX_TAG_BYTES = 255, SF_MAX_NOTE_BYTES = 4 << 20, SF_MAX_COMMIT_BYTES = 32 << 20 };

/* The snapshots that a job left behind: after the one it resumed from, and before its attempt. */
struct sf_gap {
    uint32_t after_attempt, after_sequence, before_attempt;
};

struct sf_manifest_link {
    struct sf_name name;
    struct sf_digest digest;
};

/* Why a snapshot stored each of its tensors' bytes, or did not. They are counted unpacked. */
enum sf_cause {
    SF_CHANGED,
    SF_SECOND_COPY, /* so that the snapshots do not all hang on one */
    SF_REWRITTEN,   /* its copy lay in a mostly dead segment, or was gone or damaged */
    SF_UNCHANGED,   /* not stored again */
    SF_CAUSES
};

/* A commit that was read owns its pointers. One that is being written only borrows them. */
struct sf_commit {
    struct sf_id id;
    uint64_t run; /* the same in all of a location's commits */
    int64_t time_ms;
    int64_t began_ms;       /* when the first job of its history did */
    bool has_policy;        /* the retention of the job that took it is known */
    bool heeds_tag_records; /* that job's pruning honours `stillframe tag` */
    /* Not stored: it is made of images, so only their own digests check its manifests. */
    bool lacks_digests;
    uint64_t keep, keep_every;
    uint64_t tensor_count, bytes, stored_bytes;
    uint64_t bytes_by_cause[SF_CAUSES];
    char *reason;                            /* that it was taken for, or NULL */
    char *tag, *meta, *extra, *resumed_from; /* or NULL */
    char *diverged;                          /* what has turned non-finite, or NULL */
    struct sf_gap *gaps;
    size_t gap_count;
    struct sf_manifest_link *manifests; /* by rank */
    size_t manifest_count;
    struct sf_name *segments; /* all data that the manifests point into */
    size_t segment_count;

    /* Not stored: the snapshots that were keeping the older of those segments from being pruned. */
    const struct sf_id *bases;
    size_t base_count;
};

/* Their keys in a commit, and in listings. */
extern const char *const sf_cause_keys[SF_CAUSES];

/* Its JSON; malloc'd, or NULL. */
char *sf_commit_format(const struct sf_commit *commit);
sf_status sf_commit_parse(const char *text, struct sf_id id, struct sf_commit **commit);

sf_status sf_commit_write(struct sf_volume *volume, const struct sf_commit *commit);
sf_status sf_commit_read(struct sf_volume *volume, struct sf_id id, struct sf_commit **commit);
void sf_commit_free(struct sf_commit *commit);

/* Its own name, then its manifests', then its data's: the order of removal. */
struct sf_name sf_commit_file(const struct sf_commit *commit, size_t number);

static inline size_t sf_commit_file_count(const struct sf_commit *commit)
{
    return 1 + commit->manifest_count + commit->segment_count;
}

/* Whether `id` lies in one of the commit's gaps, off the history that led to it. */
bool sf_commit_abandons(const struct sf_commit *commit, struct sf_id id);
bool sf_gap_holds(struct sf_gap gap, struct sf_id id);

/* These refuse, before any work is done, what could not be written. NULL passes. */
sf_status sf_check_tag(const char *tag);
sf_status sf_check_note(const char *what, const char *json);
