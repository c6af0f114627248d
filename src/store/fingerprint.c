/* Makes a tensor's fingerprint from its chunks' digests. */
#include "store/fingerprint.h"

static uint64_t mix(uint64_t sum, uint64_t first, uint64_t second)
{
    uint64_t words[] = {sum, first, second};
    return sf_digest_of(words, sizeof words).low;
}

/* `sums` has, for each chunk, the sum of a number for each of the chunks before it. */
static uint64_t content_of(const struct sf_manifest *manifest, const uint64_t *sums,
                           const struct sf_stored_tensor *stored)
{
    if (stored->span_bytes == 0)
        return 0;
    const struct sf_tensor *tensor = &stored->tensor;
    const uint64_t *buffer = sums + manifest->first_chunk[stored->buffer];
    uint64_t first = stored->offset_bytes / SF_CHUNK_BYTES;
    uint64_t last = (stored->offset_bytes + stored->span_bytes - 1) / SF_CHUNK_BYTES;
    uint64_t sum = mix(buffer[last + 1] - buffer[first], stored->offset_bytes, tensor->item_bytes);
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        if (tensor->shape[i] > 1)
            sum = mix(sum, (uint64_t)tensor->shape[i], (uint64_t)tensor->strides[i]);
    return sum;
}

static uint64_t shard_of(const struct sf_stored_tensor *stored)
{
    const struct sf_tensor *tensor = &stored->tensor;
    if (!tensor->global_shape || stored->span_bytes == 0)
        return 0;
    uint64_t sum = sf_digest_of(tensor->name, strlen(tensor->name)).low;
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        sum = mix(sum, (uint64_t)tensor->global_offset[i], (uint64_t)tensor->shape[i]);
    return sum | 1;
}

/* Running sums keep the work linear, however many views a manifest has of one large buffer. */
sf_status sf_fingerprint_tensors(const struct sf_manifest *manifest,
                                 struct sf_fingerprint *fingerprints)
{
    uint64_t *sums = sf_allocate(manifest->chunk_count + 1, sizeof *sums);
    SF_CHECK_MEMORY(sums);
    for (size_t buffer = 0, i = 0; buffer < manifest->buffer_count; buffer++)
        for (uint64_t at = 0; at < manifest->buffer_bytes[buffer]; at += SF_CHUNK_BYTES, i++) {
            struct sf_digest digest = manifest->chunks[i].digest;
            sums[i + 1] = sums[i] + mix(at, digest.low, digest.high);
        }
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const struct sf_stored_tensor *stored = &manifest->tensors[i];
        fingerprints[i] =
            (struct sf_fingerprint){content_of(manifest, sums, stored), shard_of(stored)};
    }
    free(sums);
    return SF_OK;
}
