/* The whole tensors under a key of a snapshot, each made of the shards that its ranks hold. */
#pragma once

#include "safetensors/dtypes.h"

#include <jansson.h>

struct sf_shard {
    const struct sf_stored_tensor *stored;
    uint32_t rank;
    uint64_t content; /* its fingerprint */
};

struct sf_whole {
    char *name;
    const char *stem;             /* in a folder, that of its file, such as "model" */
    const struct sf_dtype *dtype; /* as it is written */
    bool keeps_dtype;
    const int64_t *shape;
    uint32_t dimensions;
    uint64_t bytes;
    struct sf_shard *shards; /* none empty; they cover it exactly */
    size_t shard_count, shard_capacity;
    bool differs;                   /* it is trained, and two ranks' copies are not the same */
    const struct sf_whole *tied_to; /* the first that is the very same tensor, or NULL */
};

/* It points into the reader's contents. The objects' keys are names, which may not be UTF-8. */
struct sf_wholes {
    const char *key;
    struct sf_whole *items; /* in the order of the state */
    size_t count, capacity;
    json_t *beside;      /* the entries that are not under the key */
    json_t *plain;       /* the values under it that hold no tensor */
    json_t *unsupported; /* the tensors that safetensors cannot hold, each with the reason */
    json_t *outside;     /* the tensors under the key that are no part of the arranged model */
    json_t *imported;    /* the record of an import, or NULL */
    bool unwrapped;      /* whether names lost a prefix of torch.compile or DDP */
    void **blocks;       /* memory that arranged items point into */
    size_t block_count, block_capacity;
};

/* "model" if that holds tensors, or else "". */
sf_status sf_wholes_default_key(sf_reader *reader, const char **key);

/* With no `key`, it takes the default. Free after a failure too. */
sf_status sf_wholes_gather(sf_reader *reader, const char *key, struct sf_wholes *wholes);
void sf_wholes_free(struct sf_wholes *wholes);

/* Has the floating-point tensors written as that dtype. */
void sf_wholes_convert(struct sf_wholes *wholes, const struct sf_dtype *dtype);

sf_status sf_whole_add(struct sf_whole *whole, struct sf_shard shard);

/* Once it has all its shards: measures it, and fails unless they cover it exactly. */
sf_status sf_whole_settle(struct sf_whole *whole);

static inline int64_t sf_shard_start(const struct sf_shard *shard, uint32_t dimension)
{
    const int64_t *offset = shard->stored->tensor.global_offset;
    return offset ? offset[dimension] : 0;
}
