/* A column's index. Its chunks are the writes as they came, digested while they are in memory. */
#pragma once

#include "volume/index.h"

struct sf_column {
    struct sf_segment *segment;
    uint64_t data_bytes;
    bool sealed, sealed_here;
    struct sf_chunk *written;
    size_t written_count, written_capacity;
};

/* With room for the index. */
uint64_t sf_column_stored_bytes(uint64_t data_bytes, uint64_t stripe_bytes);

/* For a write, before it is submitted. `lock` guards the column. */
void sf_column_note(struct sf_column *column, pthread_mutex_t *lock, const struct sf_io *io);

/* Leaves room for the index after `data_bytes`. */
sf_status sf_column_shorten(struct sf_column *column, uint64_t data_bytes, uint64_t stripe_bytes);

/* Reads back whatever it has no digest of, as after a restart. */
sf_status sf_column_seal(struct sf_column *column);
