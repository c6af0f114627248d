/* The geometry of a tensor, whether it comes from a caller or from a disk. */
#pragma once

#include "base/util.h"

enum { SF_MAX_TENSORS = 1 << 24, SF_MAX_NAME_BYTES = 4096, SF_MAX_DTYPE_BYTES = 4096 };
#define SF_MAX_SPAN_BYTES ((uint64_t)1 << 48)

/* Writes the tensor's strides, which are row-major if it has none. */
void sf_tensor_strides(const struct sf_tensor *tensor, int64_t *strides);

/* Sets `span` to the bytes from its first item to the end of its last. Returns a fault, or NULL. */
const char *sf_tensor_span(const struct sf_tensor *tensor, uint64_t *span);

/* Checks a caller's state against the limits. */
sf_status sf_check_state(const struct sf_state *state);

/* Such as "float32[768, 3072]". */
struct sf_tensor_text {
    char text[256];
};
struct sf_tensor_text sf_tensor_format(const struct sf_tensor *tensor);
