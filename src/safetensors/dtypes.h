/* The dtypes of safetensors, and their names in a snapshot. */
#pragma once

#include "stillframe.h"

struct sf_dtype {
    const char *code; /* in a safetensors header */
    const char *name; /* in a snapshot */
    uint32_t item_bytes;
    /* Values in an item. safetensors counts values along the last dimension, and PyTorch items. */
    uint32_t packed;
};

/* Each returns NULL if there is no such dtype. */
const struct sf_dtype *sf_dtype_by_code(const char *code);
const struct sf_dtype *sf_dtype_of(const struct sf_tensor *tensor);
