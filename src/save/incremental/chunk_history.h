/*
 * What a rank's next snapshot may share with earlier ones.
 *
 * A snapshot points into the one before the last, so that the two newest share nothing and one
 * rotten chunk cannot take both. Only if it will replace the last does it point into that. If it
 * will replace both, and a third may stay, it points into none.
 */
#pragma once

#include "capture/snapshot.h"
#include "store/catalog.h"
#include "store/pairing.h"
#include "store/receipt.h"

enum sf_age { SF_NEWEST, SF_OLDER, SF_AGES };
enum { SF_NO_SEGMENT = UINT8_MAX, SF_MAX_REUSED_SEGMENTS = SF_MAX_RANK_SEGMENTS - 2 };

/* Sharing is worth its trouble for over one part in this many of a state. */
enum { SF_WORTH_REUSING = 16 };

static inline bool sf_is_mostly_dead(uint64_t live_bytes, uint64_t segment_bytes)
{
    return 2 * live_bytes < segment_bytes;
}

/* 0 for none. */
uint64_t sf_tag_digest(const char *tag);

/* Of one snapshot, the rank's own segments. */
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
    bool settled;              /* the snapshot before had it alike */
};

/* Zeroed, it has nothing to share. */
struct sf_chunk_history {
    struct sf_ancestor ancestors[SF_AGES];
    bool any_to_reuse;
    bool has_earlier; /* a snapshot before those may remain, and share with either */
    struct sf_buffer_keys keys;
    struct sf_known_chunk *known_chunks;
};

/* What one snapshot takes from that. Free `known_chunks`. */
struct sf_reuse_plan {
    enum sf_age age;
    bool drops_older;     /* it replaces the newest, and retention will remove the older one too */
    bool leaves_earlier;  /* the older one stays in the store, and is no ancestor any more */
    bool needs_read_back; /* the segments are read back before they are trusted */
    uint32_t *known_chunks; /* by chunk, or NULL if none is offered */
};

struct sf_reuse_terms {
    int64_t step;
    uint64_t tag;              /* its digest */
    uint64_t keep, keep_every; /* SF_AUTO keeps the two newest, like any number above 1 */
    size_t most_segments;      /* to point into */
};

/* Marks the plan's sources. */
sf_status sf_history_plan_reuse(const struct sf_chunk_history *history,
                                struct sf_snapshot *snapshot, const struct sf_reuse_terms *terms,
                                struct sf_reuse_plan *reuse);

/*
 * Makes the heritage that follows from a rank's stored manifest, made under that claim, and
 * adds to `bytes_by_cause`. `next` must have its newest ancestor; free it after a failure too.
 */
sf_status sf_history_advance(const struct sf_chunk_history *history,
                             const struct sf_manifest *manifest, const struct sf_reuse_plan *reuse,
                             struct sf_chunk_history *next, uint64_t *bytes_by_cause);

/* Starts from the store's last two snapshots in the history of `commit`. It cannot fail: with less
 * to share, more is written. */
void sf_history_load(struct sf_chunk_history *history, const struct sf_catalog *catalog,
                     const struct sf_commit *commit, uint32_t rank);

void sf_history_free(struct sf_chunk_history *history);
