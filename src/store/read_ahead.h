/* Reads the start of some segments into memory, while a restore works out where the bytes go. */
#pragma once

#include "volume/volume.h"

#define SF_READ_AHEAD_WINDOW_BYTES (16 * SF_MIB)

struct sf_read_ahead;

/*
 * Reads the segments in turn, until it has `most_bytes` or is overtaken. They must stay open until
 * it is closed. It only saves time, so it reports no failure: the taker then reads for itself.
 */
struct sf_read_ahead *sf_read_ahead_start(struct sf_segment *const *segments, size_t count,
                                          uint64_t most_bytes);

/*
 * Fills as much of the start of a read as it can, and returns how many bytes that is. They are not
 * checked. Several threads may take at once. This and the next take NULL.
 */
size_t sf_read_ahead_take(struct sf_read_ahead *ahead, const struct sf_segment *segment,
                          const struct sf_io *io);

void sf_read_ahead_close(struct sf_read_ahead *ahead);
