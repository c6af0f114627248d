/* The GPU kernels. clang compiles them to PTX with no CUDA toolkit; the driver finishes the job. */

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))

#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* xxHash's own scalar code runs on the GPU for short inputs and the final mix. */
#define XXH_INLINE_ALL
#define XXH_VECTOR 0
#define XXH_NO_PREFETCH
#define XXH_NO_STDLIB
#undef __SSE2__
#undef __ARM_NEON
#define memset __builtin_memset
#define memcmp __builtin_memcmp

/* Inlined, each read would become eight, and the driver's compile time grows with the code. */
static __device__ __attribute__((noinline)) uint64_t read_bytes(const void *from, unsigned size)
{
    uint64_t word = 0;
#pragma unroll 1
    while (size-- > 0)
        word = word << 8 | static_cast<const uint8_t *>(from)[size];
    return word;
}

#pragma clang force_cuda_host_device begin
static inline __attribute__((always_inline)) void *copy_bytes(void *to, const void *from,
                                                              size_t size)
{
    if (size > sizeof(uint64_t))
        return __builtin_memcpy(to, from, size);
    const uint64_t word = read_bytes(from, size);
    return __builtin_memcpy(to, &word, size);
}
#define memcpy copy_bytes
#include <xxhash.h>
#undef memcpy
#pragma clang force_cuda_host_device end

#include "device/kernel_task.h"

enum {
    WARP = 32,
    STRIPE_BYTES = 64,
    BLOCK_BYTES = 1024,
    BLOCKS_IN_FLIGHT = 4,
    SHORT_INPUT_BYTES = 240,
    SECRET_BYTES = 192,
    SCRAMBLE_KEY = SECRET_BYTES - STRIPE_BYTES,
    LAST_STRIPE_KEY = SCRAMBLE_KEY - 7,
    LOW_MERGE_KEY = 11,
    HIGH_MERGE_KEY = SCRAMBLE_KEY - 11,
};

struct alignas(16) pair {
    uint64_t even, odd;
};

template <typename Word> static __device__ inline pair load(const uint8_t *at)
{
    Word words[sizeof(pair) / sizeof(Word)];
    for (unsigned i = 0; i < sizeof(pair) / sizeof(Word); i++)
        words[i] = reinterpret_cast<const Word *>(at)[i];
    pair value;
    __builtin_memcpy(&value, words, sizeof value);
    return value;
}

static __device__ inline uint64_t from_lane(uint64_t value, unsigned lane)
{
    uint32_t low = __nvvm_shfl_sync_idx_i32(~0U, (uint32_t)value, lane, WARP - 1);
    uint32_t high = __nvvm_shfl_sync_idx_i32(~0U, (uint32_t)(value >> 32), lane, WARP - 1);
    return (uint64_t)high << 32 | low;
}

static __device__ inline void absorb(pair &sum, pair data, pair key)
{
    uint64_t even = data.even ^ key.even;
    uint64_t odd = data.odd ^ key.odd;
    sum.even += data.odd + (even & UINT32_MAX) * (even >> 32);
    sum.odd += data.even + (odd & UINT32_MAX) * (odd >> 32);
}

/* Adds up the eight lanes that hold the same two accumulators. */
static __device__ inline void gather(pair &state, pair sum, unsigned lane)
{
    for (unsigned distance = 4; distance < WARP; distance *= 2) {
        sum.even += from_lane(sum.even, lane ^ distance);
        sum.odd += from_lane(sum.odd, lane ^ distance);
    }
    state.even += sum.even;
    state.odd += sum.odd;
}

static __device__ inline uint64_t scramble(uint64_t value, uint64_t key)
{
    return (value ^ value >> 47 ^ key) * XXH_PRIME32_1;
}

/*
 * XXH3 takes 1 KiB blocks of sixteen 64-byte stripes. Within a block it only adds, so a warp can
 * share one: lane L holds accumulators 2(L%4) and 2(L%4)+1, for stripes L/4 and L/4+8.
 */
template <typename Word>
static __device__ inline pair accumulate(const uint8_t *input, uint32_t size, unsigned lane,
                                         uint64_t mask, uint64_t &carries)
{
    const uint64_t initial[8] = XXH3_INIT_ACC;
    const unsigned column = lane % 4, stripe = lane / 4;
    const uint8_t *secret = XXH3_kSecret + column * sizeof(pair);
    const pair first_key = load<uint64_t>(secret + stripe * 8);
    const pair second_key = load<uint64_t>(secret + (stripe + 8) * 8);
    const pair scramble_key = load<uint64_t>(secret + SCRAMBLE_KEY);
    pair state = {initial[2 * column], initial[2 * column + 1]};

    auto take_block = [&](pair first, pair second) {
        carries |= SF_CARRIES(first.even, mask) | SF_CARRIES(first.odd, mask) |
                   SF_CARRIES(second.even, mask) | SF_CARRIES(second.odd, mask);
        pair sum = {0, 0};
        absorb(sum, first, first_key);
        absorb(sum, second, second_key);
        gather(state, sum, lane);
        state = {scramble(state.even, scramble_key.even), scramble(state.odd, scramble_key.odd)};
    };

    const uint8_t *at = input + lane * sizeof(pair);
    uint32_t blocks = (size - 1) / BLOCK_BYTES;
    /* Only the aligned loop is unrolled: the driver's compile time grows with the code. */
#pragma unroll 1
    for (; sizeof(Word) == sizeof(pair) && blocks >= BLOCKS_IN_FLIGHT; blocks -= BLOCKS_IN_FLIGHT) {
        pair halves[2 * BLOCKS_IN_FLIGHT];
#pragma unroll
        for (unsigned i = 0; i < 2 * BLOCKS_IN_FLIGHT; i++, at += BLOCK_BYTES / 2)
            halves[i] = load<Word>(at);
#pragma unroll
        for (unsigned i = 0; i < 2 * BLOCKS_IN_FLIGHT; i += 2)
            take_block(halves[i], halves[i + 1]);
    }
#pragma unroll 1
    for (; blocks > 0; blocks--, at += BLOCK_BYTES)
        take_block(load<Word>(at), load<Word>(at + BLOCK_BYTES / 2));

    const unsigned stripes = (size - 1) % BLOCK_BYTES / STRIPE_BYTES;
    pair sum = {0, 0};
    if (stripe < stripes)
        absorb(sum, load<Word>(at), first_key);
    if (stripe + 8 < stripes)
        absorb(sum, load<Word>(at + BLOCK_BYTES / 2), second_key);
    if (stripe == 0)
        absorb(sum, load<uint8_t>(input + size - STRIPE_BYTES + column * sizeof(pair)),
               load<uint8_t>(secret + LAST_STRIPE_KEY));
    gather(state, sum, lane);
    return state;
}

static __device__ __attribute__((noinline)) XXH128_hash_t digest_short(const uint8_t *input,
                                                                       uint32_t size)
{
    __builtin_assume(size <= SHORT_INPUT_BYTES);
    return XXH3_128bits(input, size);
}

/* The slow way: for what follows the last whole block, or a chunk that is known to hold some. */
static __device__ inline uint32_t count_non_finite(const uint8_t *input, uint32_t from,
                                                   uint32_t size, uint64_t mask, unsigned lane)
{
    uint64_t count = 0;
#pragma unroll 1
    for (uint32_t at = from + lane * sizeof mask; at < size; at += WARP * sizeof mask) {
        uint64_t word = 0;
#pragma unroll 1
        for (unsigned i = 0; i < sizeof word && at + i < size; i++)
            word |= (uint64_t)input[at + i] << 8 * i;
        count += __builtin_popcountll(SF_CARRIES(word, mask) & SF_SIGN_BITS(mask));
    }
#pragma unroll 1
    for (unsigned distance = 1; distance < WARP; distance *= 2)
        count += from_lane(count, lane ^ distance);
    return (uint32_t)count;
}

/* One warp for each task. */
extern "C" __global__ void sf_digest_tasks(sf_kernel_task *tasks, uint32_t count)
{
    const unsigned lane = __nvvm_read_ptx_sreg_tid_x() % WARP;
    const uint32_t index = __nvvm_read_ptx_sreg_ctaid_x() * (SF_DIGEST_THREADS / WARP) +
                           __nvvm_read_ptx_sreg_tid_x() / WARP;
    if (index >= count)
        return;
    const uint8_t *input = tasks[index].source;
    const uint32_t size = tasks[index].size;

    const uint64_t mask = tasks[index].mask;
    uint64_t carries = 0;

    XXH128_hash_t hash;
    if (size <= SHORT_INPUT_BYTES) {
        hash = digest_short(input, size);
    } else {
        const uintptr_t address = reinterpret_cast<uintptr_t>(input);
        const pair state = address % 16 == 0 ? accumulate<pair>(input, size, lane, mask, carries)
                           : address % 4 == 0
                               ? accumulate<uint32_t>(input, size, lane, mask, carries)
                               : accumulate<uint8_t>(input, size, lane, mask, carries);
        uint64_t all[8];
        for (unsigned column = 0; column < 4; column++) {
            all[2 * column] = from_lane(state.even, column);
            all[2 * column + 1] = from_lane(state.odd, column);
        }
        hash.low64 = XXH3_mergeAccs(all, XXH3_kSecret + LOW_MERGE_KEY, size * XXH_PRIME64_1);
        hash.high64 = XXH3_mergeAccs(all, XXH3_kSecret + HIGH_MERGE_KEY, ~(size * XXH_PRIME64_2));
    }
    const bool any = __nvvm_vote_any_sync(~0U, (carries & SF_SIGN_BITS(mask)) != 0);
    const uint32_t from = any || size == 0 ? 0 : (size - 1) / BLOCK_BYTES * BLOCK_BYTES;
    const uint32_t non_finite = mask ? count_non_finite(input, from, size, mask, lane) : 0;
    if (lane == 0) {
        tasks[index].digest = {hash.low64, hash.high64};
        tasks[index].non_finite = non_finite;
    }
}

template <typename Word>
static __device__ inline void copy(uint8_t *__restrict to, const uint8_t *__restrict from,
                                   uint32_t size)
{
    const unsigned thread = __nvvm_read_ptx_sreg_tid_x();
    const uint32_t words = size / sizeof(Word);
#pragma unroll 2
    for (uint32_t i = thread; i < words; i += SF_COPY_THREADS)
        reinterpret_cast<Word *>(to)[i] = reinterpret_cast<const Word *>(from)[i];
    if (thread < size % sizeof(Word))
        to[words * sizeof(Word) + thread] = from[words * sizeof(Word) + thread];
}

/* One thread block for each task. */
extern "C" __global__ void sf_copy_tasks(sf_kernel_task *tasks, uint32_t)
{
    const sf_kernel_task *task = &tasks[__nvvm_read_ptx_sreg_ctaid_x()];
    if (!task->copy_to)
        return;
    const uintptr_t addresses =
        reinterpret_cast<uintptr_t>(task->source) | reinterpret_cast<uintptr_t>(task->copy_to);
    if (addresses % 16 == 0)
        copy<pair>(task->copy_to, task->source, task->size);
    else if (addresses % 4 == 0)
        copy<uint32_t>(task->copy_to, task->source, task->size);
    else
        copy<uint8_t>(task->copy_to, task->source, task->size);
}
