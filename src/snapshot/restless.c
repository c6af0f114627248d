#include "snapshot/restless.h"

#include <string.h>

static uint64_t hash(const char *name)
{
    return sf_digest_of(name, strlen(name)).low;
}

static int hash_order(const void *a, const void *b)
{
    return SF_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

bool sf_restless_has(const struct sf_restless *restless, const char *name)
{
    if (restless->count == 0)
        return false;
    uint64_t wanted = hash(name);
    return sf_find(&wanted, restless->name_hashes, restless->count, sizeof wanted, hash_order);
}

sf_status sf_restless_learn(struct sf_restless *restless, const struct sf_manifest *manifest)
{
    /* New hashes gather past `count`, where lookups do not see them until they are sorted. */
    size_t total = restless->count;
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const struct sf_tensor *tensor = &manifest->tensors[i].tensor;
        if (!(tensor->flags & SF_STORED_RESTLESS) || sf_restless_has(restless, tensor->name))
            continue;
        SF_TRY(sf_grow(&restless->name_hashes, total, &restless->capacity, sizeof(uint64_t)));
        restless->name_hashes[total++] = hash(tensor->name);
    }
    restless->count = total;
    sf_sort(restless->name_hashes, total, sizeof(uint64_t), hash_order);
    return SF_OK;
}

void sf_restless_free(struct sf_restless *restless)
{
    free(restless->name_hashes);
}
