/* Copies shards of any strides to their places in row-major tensors, through a bounded window. */
#pragma once

#include "safetensors/output.h"
#include "safetensors/wholes.h"
#include "store/fetch.h"

struct sf_placed_shard {
    const struct sf_whole *whole;
    const struct sf_shard *shard;
    uint64_t offset; /* of the whole tensor, in the output */
};

/* Sorts the shards. The window holds at least an item. */
sf_status sf_tiles_copy(sf_reader *reader, struct sf_placed_shard *shards, size_t count,
                        uint64_t window_bytes, struct sf_output *output,
                        struct sf_progress progress);
