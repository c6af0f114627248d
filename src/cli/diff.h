/* What the files of `stillframe diff` share. */
#pragma once

#include "cli/cli.h"

/* What one rank has at a path: a tensor, a shard of one, or a plain value. */
struct holding {
    uint32_t rank;
    const struct sf_stored_tensor *stored; /* NULL for a value */
    uint64_t content;                      /* the tensor's fingerprint */
    bool fills_buffer;                     /* so the fingerprint is of its own bytes alone */
    json_t *value;
};

struct entry {
    char *path;
    struct holding *holdings; /* by rank; there is at least one */
    size_t count, capacity;
};

/* One of the two snapshots. */
struct side {
    const char *location;
    sf_reader *reader;
    struct entry *entries; /* in the order of the state */
    size_t count, capacity;
    json_t *numbers; /* of the entries, by path */
    uint8_t *window; /* NULL until something is read */
    uint64_t read_bytes;
};

/* ---- diff_entries.c ---- */

/* Lists what all ranks hold under `key`, which may be "". It reads no data. */
sf_status list_entries(struct side *side, const char *key);
void close_side(struct side *side);

/* NULL if no rank has it. */
struct entry *find_path(const struct side *side, const char *path);

/* ---- diff_compare.c ---- */

struct difference {
    const char *what;           /* NULL if there is none */
    struct holding holdings[2]; /* the first two that differ; zeroed where a side has none */
};

bool same_value(const json_t *a, const json_t *b);
sf_status compare_entries(struct side sides[2], const struct entry *a, const struct entry *b,
                          struct difference *difference);

/* ---- diff_tensors.c ---- */

/* Whether two holdings of one dtype have the same bits where their boxes meet. */
sf_status compare_overlap(struct side sides[2], const struct holding *pair[2], bool *same);

/* How many items of the whole tensor both hold. */
uint64_t overlap_items(const struct sf_tensor *a, const struct sf_tensor *b);

static inline const int64_t *whole_shape(const struct sf_tensor *tensor)
{
    return tensor->global_shape ? tensor->global_shape : tensor->shape;
}
