/* Which buffer of one manifest is which of another: they go by their first tensors' names. */
#pragma once

#include "store/manifest.h"

#define SF_NO_PARTNER UINT32_MAX

struct sf_buffer_key {
    uint64_t name; /* its digest */
    size_t first_tensor, first_chunk, chunk_count;
};

/* Start zeroed, and free `all`, after a failure too. */
struct sf_buffer_keys {
    struct sf_buffer_key *all;
    size_t count, chunk_count;
};

sf_status sf_buffer_keys_of(const struct sf_manifest *manifest, struct sf_buffer_keys *keys);

/*
 * For each of our chunks, the number of the one at its place among theirs, or SF_NO_PARTNER. No two
 * get the same. The caller frees `partners`.
 */
sf_status sf_pair_chunks(const struct sf_buffer_keys *ours, const struct sf_buffer_keys *theirs,
                         uint32_t **partners);
