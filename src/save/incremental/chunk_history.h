/*
 * The chunk history: where a rank's last two snapshots have each chunk, so that the next can reuse
 * the unchanged ones. Unchanged data always has two copies, or one damaged chunk could take both of
 * the newest snapshots. So a snapshot reuses the one before the last. It reuses the last only if it
 * will replace it. If it will replace both while an earlier one stays, it writes all anew.
 */
#pragma once

#include "capture/snapshot.h"
#include "store/catalog.h"
#include "store/pairing.h"
#include "store/receipt.h"

enum sf_age { SF_NEWEST, SF_OLDER, SF_AGES };
enum { SF_NO_SEGMENT = UINT8_MAX, SF_MAX_REUSED_SEGMENTS = SF_MAX_RANK_SEGMENTS - 2 };

/* Reuse pays only if more than one part in this many of a state has stopped changing. */
enum { SF_WORTH_REUSING = 16 };

static inline bool sf_is_mostly_dead(uint64_t live_bytes, uint64_t segment_bytes)
{
    return 2 * live_bytes < segment_bytes;
}

/* It is 0 for no tag. */
uint64_t sf_tag_digest(const char *tag);

/* One of the last two snapshots, and this rank's segments of it. */
struct sf_ancestor {
    struct sf_id id;
    uint64_t tag; /* its digest */
    struct sf_name segments[SF_MAX_RANK_SEGMENTS];
    uint64_t segment_bytes[SF_MAX_RANK_SEGMENTS];
    size_t segment_count;
    double verified_at; /* when this job last wrote or read all of them; 0 if it never has */
};

/* A chunk of the newest snapshot, and where each ancestor has those bytes. */
struct sf_known_chunk {
    struct sf_chunk chunks[SF_AGES];
    uint8_t segments[SF_AGES]; /* or SF_NO_SEGMENT */
    bool settled;              /* it was the same in the snapshot before */
};

/* A zeroed history has nothing to reuse. */
struct sf_chunk_history {
    struct sf_ancestor ancestors[SF_AGES];
    bool any_to_reuse;
    bool has_earlier; /* an earlier snapshot may remain, and use the data of either */
    struct sf_buffer_keys keys;
    struct sf_known_chunk *known_chunks;
};

/* What one snapshot may reuse. The caller frees `known_chunks`. */
struct sf_reuse_plan {
    enum sf_age age;
    bool drops_older;     /* it replaces the newest, and retention will remove the older one too */
    bool leaves_earlier;  /* the older one stays in the store, and is no ancestor any more */
    bool needs_read_back; /* the segments are read back before they are trusted */
    uint32_t *known_chunks; /* each chunk's number in the history; NULL with no candidates */
};

struct sf_reuse_terms {
    int64_t step;
    uint64_t tag;              /* its digest */
    uint64_t keep, keep_every; /* SF_AUTO keeps the two newest, like any number above 1 */
    size_t most_segments;      /* that it may reuse */
    bool metered;              /* so reading back costs money */
};

/* Fills in `reuse`, and marks the snapshot's candidates. */
sf_status sf_history_plan_reuse(const struct sf_chunk_history *history,
                                struct sf_snapshot *snapshot, const struct sf_reuse_terms *terms,
                                struct sf_reuse_plan *reuse);

/*
 * Makes the history that follows once a rank has stored `manifest` under that reuse plan, and adds
 * to `bytes_by_cause`. The caller sets the newest ancestor of `next` first, and frees `next` after
 * a failure too.
 */
sf_status sf_history_advance(const struct sf_chunk_history *history,
                             const struct sf_manifest *manifest, const struct sf_reuse_plan *reuse,
                             struct sf_chunk_history *next, uint64_t *bytes_by_cause);

/*
 * Loads the store's last two snapshots that lead up to `commit`. It cannot fail: with less to
 * reuse, more is written.
 */
void sf_history_load(struct sf_chunk_history *history, const struct sf_catalog *catalog,
                     const struct sf_commit *commit, uint32_t rank);

void sf_history_free(struct sf_chunk_history *history);
