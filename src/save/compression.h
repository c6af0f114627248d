/* Whether to compress a snapshot. SF_COMPRESS_AUTO times both ways, and keeps to the faster. */
#pragma once

#include "base/error.h"

/* Start with {.mode = ...}. */
struct sf_compression {
    enum sf_compress mode;
    double seconds_per_byte[2]; /* the latest without and with compression; 0 until tried */
    bool latest;
    uint32_t streak; /* how many snapshots in a row were made as `latest` was */
};

bool sf_compression_is_due(const struct sf_compression *compression);

/* Notes that `bytes`, counted before compression, took that long to store. */
void sf_compression_note(struct sf_compression *compression, bool compressed, uint64_t bytes,
                         double seconds);
