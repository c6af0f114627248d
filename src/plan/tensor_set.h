/* A set of tensors, by the hashes of their names or by other hashes. Zeroed, it is empty. */
#pragma once

#include "store/manifest.h"

struct sf_tensor_set {
    uint64_t *hashes;
    size_t count, added, capacity;
};

bool sf_tensor_set_has(const struct sf_tensor_set *names, const char *name);
bool sf_tensor_set_has_hash(const struct sf_tensor_set *names, uint64_t hash);

/* Lookups see what was added only after sf_tensor_set_sort(). */
sf_status sf_tensor_set_add(struct sf_tensor_set *names, const char *name);
sf_status sf_tensor_set_add_hash(struct sf_tensor_set *names, uint64_t hash);
void sf_tensor_set_sort(struct sf_tensor_set *names);

/* Adds the tensors that are marked SF_STORED_UNSTABLE. */
sf_status sf_tensor_set_add_unstable(struct sf_tensor_set *names,
                                     const struct sf_manifest *manifest);

void sf_tensor_set_free(struct sf_tensor_set *names);
