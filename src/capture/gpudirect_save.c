/* GPUDirect for a save: the NIC reads the spare, so the GPU does the checks that the host would. */
#include "capture/gpu_capture.h"

#include <string.h>

/* The first jobs stay zero, and are what padding is copied from. */
enum { ZERO_JOBS = SF_IO_ALIGN / sizeof(struct sf_job) + 1 };

struct run {
    struct sf_lane *lane;
    struct sf_block *first, *end;
    struct sf_job *jobs;
};

static sf_status run_kernel(const struct run *run, enum sf_kernel kernel, const struct sf_job *end)
{
    return sf_device_run(run->lane->device, kernel, run->jobs, (size_t)(end - run->jobs));
}

static sf_status zero_padding(const struct run *run)
{
    const struct sf_plan *plan = run->lane->plan;
    struct sf_job *job = run->jobs;
    for (const struct sf_block *block = run->first; block < run->end; block++) {
        size_t end = block->first_chunk + block->chunk_count;
        for (size_t i = block->first_chunk; i < end; i++) {
            size_t from = sf_offset_in(plan, block, i) + plan->manifest.chunks[i].stored_bytes;
            size_t to = i + 1 < end ? sf_offset_in(plan, block, i + 1) : block->size;
            if (to > from)
                *job++ = (struct sf_job){.source = (const uint8_t *)run->lane->checks.jobs,
                                         .copy_to = block->spare + from,
                                         .size = (uint32_t)(to - from)};
        }
    }
    return run_kernel(run, SF_KERNEL_COPY, job);
}

/* Each chunk, to compare with the call's digest; then each MiB, for the server to check. */
static sf_status digest_blocks(const struct run *run)
{
    const struct sf_plan *plan = run->lane->plan;
    struct sf_job *job = run->jobs;
    for (const struct sf_block *block = run->first; block < run->end; block++) {
        for (size_t i = block->first_chunk; i < block->first_chunk + block->chunk_count; i++)
            *job++ = (struct sf_job){.source = block->spare + sf_offset_in(plan, block, i),
                                     .size = plan->manifest.chunks[i].stored_bytes};
        for (size_t at = 0; at < block->size; at += SF_MIB)
            *job++ = (struct sf_job){.source = block->spare + at,
                                     .size = (uint32_t)sf_min(SF_MIB, block->size - at)};
    }
    return run_kernel(run, SF_KERNEL_DIGEST, job);
}

static bool collect(const struct run *run, struct sf_digest *digests)
{
    struct sf_plan *plan = run->lane->plan;
    const struct sf_job *job = run->jobs;
    bool torn = false;
    for (struct sf_block *block = run->first; block < run->end; block++) {
        for (size_t i = block->first_chunk; i < block->first_chunk + block->chunk_count; i++)
            if (!sf_digest_equal((job++)->digest, plan->manifest.chunks[i].digest))
                torn = plan->sources[i].torn = true;
        block->direct_digests = digests;
        for (size_t at = 0; at < block->size; at += SF_MIB)
            *digests++ = (job++)->digest;
    }
    return torn;
}

sf_status sf_lane_make_direct(struct sf_lane *lane, size_t first, size_t end, bool *torn)
{
    struct run run = {lane, &lane->blocks[first], &lane->blocks[end], NULL};
    struct sf_spare_area *area = run.first->spare_area;
    size_t chunks = 0, spans = 0;
    for (const struct sf_block *block = run.first; block < run.end; block++) {
        chunks += block->chunk_count;
        spans += sf_divide_up(block->size, SF_MIB);
    }
    free(area->digests);
    if (!(area->digests = sf_allocate(spans, sizeof *area->digests)))
        return sf_fail_memory();
    SF_TRY(sf_job_list_reserve(&lane->checks, lane->device, ZERO_JOBS + chunks + spans));
    memset(lane->checks.jobs, 0, ZERO_JOBS * sizeof *lane->checks.jobs);
    run.jobs = lane->checks.jobs + ZERO_JOBS;

    SF_TRY(lane->device->ops->await_mark(lane->device, area->filled));
    SF_TRY(zero_padding(&run));
    SF_TRY(digest_blocks(&run));
    *torn = collect(&run, area->digests);
    return SF_OK;
}
