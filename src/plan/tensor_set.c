#include "plan/tensor_set.h"

#include <string.h>

static uint64_t hash(const char *name)
{
    return sf_digest_of(name, strlen(name)).low;
}

static int hash_order(const void *a, const void *b)
{
    return SF_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

bool sf_names_has(const struct sf_names *names, const char *name)
{
    if (!names || names->count == 0)
        return false;
    uint64_t wanted = hash(name);
    return sf_find(&wanted, names->hashes, names->count, sizeof wanted, hash_order);
}

sf_status sf_names_add(struct sf_names *names, const char *name)
{
    if (sf_names_has(names, name))
        return SF_OK;
    size_t total = names->count + names->added;
    SF_TRY(sf_grow(&names->hashes, total, &names->capacity, sizeof *names->hashes));
    names->hashes[total] = hash(name);
    names->added++;
    return SF_OK;
}

void sf_names_sort(struct sf_names *names)
{
    names->count += names->added;
    names->added = 0;
    sf_sort(names->hashes, names->count, sizeof *names->hashes, hash_order);
}

sf_status sf_names_add_restless(struct sf_names *names, const struct sf_manifest *manifest)
{
    for (size_t i = 0; i < manifest->tensor_count; i++)
        if (manifest->tensors[i].tensor.flags & SF_STORED_RESTLESS)
            SF_TRY(sf_names_add(names, manifest->tensors[i].tensor.name));
    sf_names_sort(names);
    return SF_OK;
}

void sf_names_free(struct sf_names *names)
{
    free(names->hashes);
    *names = (struct sf_names){0};
}
