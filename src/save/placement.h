/*
 * Where a snapshot's chunks lie in the store. Either all lie as the plan has them, or the unchanged
 * ones stay in older segments and the rest are packed anew. Chunks that have stopped changing are
 * packed apart from the others, so that later snapshots can reuse their whole segment.
 */
#pragma once

#include "save/request.h"
#include "store/attempt.h"

/* In a segment's name the part's number is one higher, since 0 means that it follows the plan. */
enum sf_part_kind { SF_PART_CHANGING, SF_PART_SETTLED, SF_PARTS };

struct sf_placement {
    /* The caller sets these four before sf_placement_open(). */
    struct sf_save_request *request;
    struct sf_volume *volume;
    const struct sf_chunk_history *history; /* needed only for a repacked snapshot */
    struct sf_attempt *attempt;             /* NULL if no older snapshot may be removed for space */

    /* It owns its segments and chunks, and borrows the rest from the request and its plan. */
    struct sf_manifest manifest;
    uint64_t part_bytes[SF_PARTS]; /* 0 for a part that has no chunks */
    uint64_t written_bytes;
    struct sf_ancestor ancestor; /* what the chunk history will keep of this snapshot */
    struct sf_id base;           /* as in a receipt */
};

/* Close it after a failure too. */
sf_status sf_placement_open(struct sf_placement *placement);
void sf_placement_close(struct sf_placement *placement);

/* Creates the data segment with that part number. With no space, it prunes and tries again. */
sf_status sf_placement_create(struct sf_placement *placement, uint32_t part, uint64_t size,
                              struct sf_segment **segment);

/* For a segment that holds the blocks as they were staged: fills the manifest, and seals it. */
sf_status sf_placement_seal_as_planned(struct sf_placement *placement, struct sf_segment *segment);

/* ---- For a repacked snapshot ---- */

/* Whether the settled chunks that must be written are enough for a segment of their own. */
bool sf_wants_settled_part(const struct sf_snapshot *snapshot);

/*
 * Checks the older segments that it would reuse, and reads them back if the reuse plan says so. A
 * chunk whose segment is unfit or mostly dead is marked as changed, so all must have been staged.
 */
sf_status sf_placement_verify_reused(struct sf_placement *placement);

/* Once the parts are written: points the unchanged chunks into older segments, and fills the
 * manifest. */
sf_status sf_placement_finish(struct sf_placement *placement);
