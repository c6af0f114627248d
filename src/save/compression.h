/* Whether to compress a snapshot. SF_COMPRESS_AUTO does so only where that gains time for free. */
#pragma once

#include "base/error.h"

/* Start with {.mode = ...}. */
struct sf_compression {
    enum sf_compress mode;
    bool warm;                  /* a snapshot has been stored, with the memory that that takes */
    bool affordable;            /* at the latest one, idle cores could outrun the store with ease */
    bool shrinks;               /* the latest compressed one came out smaller */
    double seconds_per_byte[2]; /* the latest without and with compression; 0 until tried */
    bool latest;
    uint32_t streak; /* how many snapshots in a row were made as `latest` was */
};

/* How the writing of one rank's data went. */
struct sf_data_written {
    bool compressed;
    uint64_t bytes, stored_bytes; /* before and after compression */
    double seconds;
    double idle_cores; /* the rank's share of them, meanwhile */
};

/* `by_gpudirect` says that the snapshot would otherwise be saved or restored that way. */
bool sf_compression_is_due(const struct sf_compression *compression, bool by_gpudirect);

void sf_compression_note(struct sf_compression *compression, struct sf_data_written written);
