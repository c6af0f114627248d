/* One rank's part of a stored snapshot, held open so that pruning cannot take it away. */
#pragma once

#include "store/commit.h"
#include "store/fetch.h"
#include "store/manifest.h"

struct sf_part {
    struct sf_manifest manifest;
    size_t manifest_bytes; /* the record as it was read, at manifest.text */
    struct sf_segment **segments;
    /* The manifest alone is enough to read by, so a damaged index only leaves its entry empty. */
    struct sf_index *indexes;
    struct sf_error index_damage;
};

/* Close the part after a failure too. */
sf_status sf_part_open(struct sf_volume *volume, const struct sf_commit *commit, size_t rank,
                       struct sf_part *part);

/* The same in two halves. The segments may be closed and opened again. */
sf_status sf_part_read_manifest(struct sf_volume *volume, const struct sf_commit *commit,
                                size_t rank, struct sf_part *part);
sf_status sf_part_open_segments(struct sf_volume *volume, struct sf_part *part);
void sf_part_close_segments(struct sf_part *part);

void sf_part_close(struct sf_part *part);

/* The index's entry for one of the manifest's chunks, or NULL. */
const struct sf_chunk *sf_part_indexed(const struct sf_part *part, size_t chunk);

/* Fails unless every index is intact, and has the chunks that the manifest says. */
sf_status sf_part_check_indexes(const struct sf_part *part);

/* The whole of one of the manifest's chunks, with nowhere to go yet. */
struct sf_piece sf_part_piece(const struct sf_part *part, size_t chunk);
