/*
 * What a rank's next snapshot may share with earlier ones.
 *
 * A snapshot points into the one before the last, so that the two newest share nothing and one
 * rotten chunk cannot take both. Only if it will replace the last does it point into that. If it
 * will replace both, and a third may stay, it points into none.
 */
#pragma once

#include "plan/plan.h"
#include "store/catalog.h"
#include "store/pairing.h"
#include "store/receipt.h"

enum sf_age { SF_NEWEST, SF_OLDER, SF_AGES };
enum { SF_NO_SEGMENT = UINT8_MAX, SF_MAX_INHERITED = SF_MAX_RANK_SEGMENTS - 2 };

/* Sharing is worth its trouble for over one part in this many of a state. */
enum { SF_WORTH_SHARING = 16 };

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
    double proven_at; /* when this job last wrote or read all of them; 0 if it never has */
};

/* A chunk of the newest snapshot, and where each ancestor has those bytes. */
struct sf_heirloom {
    struct sf_chunk chunks[SF_AGES];
    uint8_t segments[SF_AGES]; /* or SF_NO_SEGMENT */
    bool settled;              /* the snapshot before had it alike */
};

/* Zeroed, it has nothing to share. */
struct sf_heritage {
    struct sf_ancestor ancestors[SF_AGES];
    bool any_to_share;
    bool has_elders; /* a snapshot before those may remain, and share with either */
    struct sf_buffer_keys keys;
    struct sf_heirloom *heirlooms;
};

/* What one snapshot takes from that. Free `heirlooms`. */
struct sf_claim {
    enum sf_age age;
    bool drops_older;    /* it replaces the newest, and retention will remove the older one too */
    bool leaves_elder;   /* the older one stays in the store, and is no ancestor any more */
    bool needs_proof;    /* the segments are read back before they are trusted */
    uint32_t *heirlooms; /* by chunk, or NULL if none is offered */
};

struct sf_terms {
    int64_t step;
    uint64_t tag;              /* its digest */
    uint64_t keep, keep_every; /* SF_AUTO keeps the two newest, like any number above 1 */
    size_t most_segments;      /* to point into */
};

/* Marks the plan's sources. */
sf_status sf_heritage_offer(const struct sf_heritage *heritage, struct sf_plan *plan,
                            const struct sf_terms *terms, struct sf_claim *claim);

/*
 * Makes the heritage that follows from a rank's stored manifest, made under that claim, and
 * adds to `bytes_by_cause`. `next` must have its newest ancestor; free it after a failure too.
 */
sf_status sf_heritage_after(const struct sf_heritage *heritage, const struct sf_manifest *manifest,
                            const struct sf_claim *claim, struct sf_heritage *next,
                            uint64_t *bytes_by_cause);

/* Starts from the store's last two snapshots in the history of `commit`. It cannot fail: with less
 * to share, more is written. */
void sf_heritage_inherit(struct sf_heritage *heritage, const struct sf_catalog *catalog,
                         const struct sf_commit *commit, uint32_t rank);

void sf_heritage_free(struct sf_heritage *heritage);
