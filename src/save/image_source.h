/* An image in memory as a block source. The store is written from it, which leaves the capture free
 * for the next snapshot. */
#pragma once

#include "base/system.h"
#include "capture/block_source.h"

struct sf_image_source {
    struct sf_block_source source;
    struct sf_monitor monitor; /* its owner initialises and destroys this */
    struct sf_snapshot *snapshot;
    bool captured;
    size_t next_block, blocks_out;
    struct sf_error error;
};

/* Starts on a snapshot, after the last is finished. It gives no block until the next call. */
struct sf_block_source *sf_image_source_start(struct sf_image_source *image,
                                              struct sf_snapshot *snapshot);

/* Gives it the capture's outcome. After SF_OK, every block is in its slot. */
void sf_image_source_captured(struct sf_image_source *image, sf_status status);
