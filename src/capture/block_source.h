/* The seam between a snapshot's staged bytes and whoever writes them. A capture is one source, and
 * an image in memory another. */
#pragma once

#include "capture/snapshot.h"

struct sf_block_source {
    const struct sf_block_source_ops *ops;
};

/* Several threads may call next() and release() at once. */
struct sf_block_source_ops {
    /* The writer calls this before next(). After SF_OK, each chunk's `unchanged` is final. */
    sf_status (*await_diff)(struct sf_block_source *source);
    /* Waits for a block that is staged and checked. NULL at the end, and after a failure. */
    struct sf_block *(*next)(struct sf_block_source *source);
    /* Gives a block back, with the outcome of writing it. A failure stops the source. */
    void (*release)(struct sf_block_source *source, struct sf_block *block, sf_status status);
    /*
     * Waits until every block is back, and returns the first failure, which may be `status`. The
     * writer must call it once for each snapshot, even if it has taken no block.
     */
    sf_status (*finish)(struct sf_block_source *source, sf_status status);
};
