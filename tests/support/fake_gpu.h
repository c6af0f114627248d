/* A stand-in for a GPU, for faults and races: host memory, and one stream that runs on a thread. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

extern struct fake_gpu {
    atomic_ulong free_bytes, allocated_bytes;
    atomic_ulong copy_delay_us, largest_batch_bytes, digest_tasks, copied_bytes, flushes;
    atomic_long fail_countdown; /* the operation that takes it to 0 fails */
    atomic_bool looks_busy, copies_held, pinning_held, corrupt_uploads, refuse_pinning, no_dma_buf;
    atomic_bool in_use;             /* the process is seen to use it before a state names it */
    atomic_bool collective_pending; /* on a stream of its own, until the test clears it */
    atomic_ulong deadlocks;         /* calls that would have waited for that collective */
    atomic_long pinned;             /* regions */
} fake_gpu;

void fake_gpu_start(void);
void fake_gpu_stop(void);

/* Queues work on the stream, as a kernel launch would. It runs `delay_us` after its turn comes. */
void fake_gpu_queue(void (*run)(void *context, int64_t value), void *context, int64_t value,
                    unsigned delay_us);
void fake_gpu_synchronize(void);
