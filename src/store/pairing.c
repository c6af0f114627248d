/* Pairs the chunks of two manifests. */
#include "store/pairing.h"

static int key_order(const void *a, const void *b)
{
    const struct sf_buffer_key *x = a;
    const struct sf_buffer_key *y = b;
    return x->name != y->name ? SF_COMPARE(x->name, y->name)
                              : SF_COMPARE(x->first_tensor, y->first_tensor);
}

sf_status sf_buffer_keys_of(const struct sf_manifest *manifest, struct sf_buffer_keys *keys)
{
    *keys = (struct sf_buffer_keys){.all = sf_allocate(manifest->buffer_count, sizeof *keys->all),
                                    .count = manifest->buffer_count,
                                    .chunk_count = manifest->chunk_count};
    SF_CHECK_MEMORY(keys->all);
    for (size_t i = manifest->tensor_count; i-- > 0;) {
        const char *name = manifest->tensors[i].tensor.name;
        size_t buffer = manifest->tensors[i].buffer;
        keys->all[buffer] = (struct sf_buffer_key){
            .name = sf_digest_of(name, strlen(name)).low,
            .first_tensor = i,
            .first_chunk = manifest->first_chunk[buffer],
            .chunk_count = sf_divide_up(manifest->buffer_bytes[buffer], SF_CHUNK_BYTES)};
    }
    sf_sort(keys->all, keys->count, sizeof *keys->all, key_order);
    return SF_OK;
}

sf_status sf_pair_chunks(const struct sf_buffer_keys *ours, const struct sf_buffer_keys *theirs,
                         uint32_t **partners)
{
    SF_CHECK_MEMORY(*partners = sf_allocate(ours->chunk_count, sizeof **partners));
    for (size_t i = 0; i < ours->chunk_count; i++)
        (*partners)[i] = SF_NO_PARTNER;
    for (size_t i = 0, j = 0; i < ours->count && j < theirs->count;) {
        const struct sf_buffer_key *our = &ours->all[i], *their = &theirs->all[j];
        size_t count = our->name == their->name ? sf_min(our->chunk_count, their->chunk_count) : 0;
        for (size_t k = 0; k < count; k++)
            (*partners)[our->first_chunk + k] = (uint32_t)(their->first_chunk + k);
        i += our->name <= their->name;
        j += our->name >= their->name;
    }
    return SF_OK;
}
