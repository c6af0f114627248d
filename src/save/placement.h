/*
 * Where a snapshot's chunks lie in the store: as the plan has them; or some in older segments, and
 * the rest packed anew. What has settled goes apart from what keeps changing, so
 * that its segment stays alive.
 */
#pragma once

#include "save/incremental/chunk_history.h"
#include "store/attempt.h"

/* A part's number in its name is one more, since 0 is for a segment that follows the plan. */
enum sf_part_kind { SF_PART_CHANGING, SF_PART_SETTLED, SF_PARTS };

struct sf_placement {
    struct sf_plan *plan;
    const struct sf_chunk_history *history;
    const struct sf_reuse_plan *reuse;
    struct sf_attempt *attempt; /* NULL if no older snapshot may give way */
    struct sf_volume *volume;

    /* Its segments and chunks are its own, and the rest is the plan's. */
    struct sf_manifest manifest;
    uint64_t part_bytes[SF_PARTS]; /* 0 for one that is not there */
    uint64_t written_bytes;
    struct sf_ancestor ancestor; /* what it will be to the next snapshot */
    struct sf_id base;           /* as in a receipt */
};

static inline struct sf_name sf_placement_part_name(const struct sf_placement *placement,
                                                    enum sf_part_kind part)
{
    struct sf_name name = placement->plan->manifest.segments[0];
    name.part = part + 1;
    return name;
}

/* The caller sets the fields up to `volume` and names the plan's segments first. Close it after a
 * failure too. */
sf_status sf_placement_open(struct sf_placement *placement);
void sf_placement_close(struct sf_placement *placement);

/* Creates a data segment. If there is no space, older snapshots give way, and it tries again. */
sf_status sf_placement_create(struct sf_placement *placement, const struct sf_name *name,
                              uint64_t size, struct sf_segment **segment);

/*
 * For a plan that has staged all, once it is sifted: looks at the older segments, or reads them
 * back if the claim says so, and marks as changed what lies in one that is unfit or would be mostly
 * dead.
 */
sf_status sf_placement_verify_reused(struct sf_placement *placement);

/* Whether the settled chunks that it must write are enough for a segment of their own. */
bool sf_plan_wants_settled_part(const struct sf_plan *plan);

/* Once the plan's own segment is written. */
void sf_placement_follow_plan(struct sf_placement *placement);

/* Once the parts are written: points the other chunks into older segments, and names them all. */
sf_status sf_placement_finish(struct sf_placement *placement);
