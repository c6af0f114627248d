/* Writes a model as save_pretrained() would: its files, and its weights in shards with an index. */
#pragma once

#include "safetensors/export.h"
#include "safetensors/pretrained.h"

#define SF_DEFAULT_SHARD_BYTES ((uint64_t)50 * 1000 * 1000 * 1000) /* as in transformers 5 */

struct sf_folder_export {
    sf_reader *reader;
    const struct sf_pretrained *model;
    const struct sf_wholes *wholes; /* as sf_arrange() has left them */
    const struct sf_dtype *dtype;   /* what they were converted to, or NULL */
    uint64_t shard_bytes;
    struct sf_progress progress;
};

/* Adds the names of the files to `written`, as its keys. */
sf_status sf_export_folder(const struct sf_folder_export *export, const char *path,
                           json_t *written);
