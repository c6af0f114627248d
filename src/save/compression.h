/* Whether to compress a snapshot. SF_COMPRESS_AUTO times both ways, and keeps to the faster. */
#pragma once

#include "base/error.h"

/* Start with {.mode = ...}. */
struct sf_compression {
    enum sf_compress mode;
    double seconds_per_byte[2]; /* the latest without, and with; 0 until it is tried */
    bool latest;
    uint32_t streak; /* of snapshots made that way */
};

bool sf_compression_is_due(const struct sf_compression *compression);

/* `bytes` were stored in that time, counted before compression. */
void sf_compression_note(struct sf_compression *compression, bool compressed, uint64_t bytes,
                         double seconds);
