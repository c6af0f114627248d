/* A kernel task: the unit of work that the host and the GPU kernels share. */
#pragma once

#include "base/digest.h"
#include "base/finite.h"

enum { SF_DIGEST_THREADS = 128, SF_COPY_THREADS = 512 };

struct sf_kernel_task {
    const uint8_t *source;
    uint8_t *copy_to; /* a copy passes over a task that has none */
    uint64_t mask;    /* as in base/finite.h; 0 to count nothing */
    uint32_t size, non_finite;
    struct sf_digest digest;
};
