/* A sorted array of the hashes of tensors' names. */
#include "plan/tensor_set.h"

static uint64_t hash_of(const char *name)
{
    return sf_digest_of(name, strlen(name)).low;
}

static int hash_order(const void *a, const void *b)
{
    return SF_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

bool sf_tensor_set_has_hash(const struct sf_tensor_set *names, uint64_t hash)
{
    return sf_find(&hash, names->hashes, names->count, sizeof hash, hash_order);
}

bool sf_tensor_set_has(const struct sf_tensor_set *names, const char *name)
{
    return names && names->count > 0 && sf_tensor_set_has_hash(names, hash_of(name));
}

sf_status sf_tensor_set_add_hash(struct sf_tensor_set *names, uint64_t hash)
{
    if (sf_tensor_set_has_hash(names, hash))
        return SF_OK;
    size_t total = names->count + names->added;
    SF_TRY(sf_grow(&names->hashes, total, &names->capacity, sizeof *names->hashes));
    names->hashes[total] = hash;
    names->added++;
    return SF_OK;
}

sf_status sf_tensor_set_add(struct sf_tensor_set *names, const char *name)
{
    return sf_tensor_set_add_hash(names, hash_of(name));
}

void sf_tensor_set_sort(struct sf_tensor_set *names)
{
    names->count += names->added;
    names->added = 0;
    sf_sort(names->hashes, names->count, sizeof *names->hashes, hash_order);
}

sf_status sf_tensor_set_add_unstable(struct sf_tensor_set *names,
                                     const struct sf_manifest *manifest)
{
    for (size_t i = 0; i < manifest->tensor_count; i++)
        if (manifest->tensors[i].tensor.flags & SF_STORED_UNSTABLE)
            SF_TRY(sf_tensor_set_add(names, manifest->tensors[i].tensor.name));
    sf_tensor_set_sort(names);
    return SF_OK;
}

void sf_tensor_set_free(struct sf_tensor_set *names)
{
    free(names->hashes);
    *names = (struct sf_tensor_set){0};
}
