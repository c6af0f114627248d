/* A set of tensors, by the hashes of their names. Zeroed, it is empty. */
#pragma once

#include "store/manifest.h"

struct sf_names {
    uint64_t *hashes;
    size_t count, added, capacity;
};

bool sf_names_has(const struct sf_names *names, const char *name);

/* Lookups see what was added only after sf_names_sort(). */
sf_status sf_names_add(struct sf_names *names, const char *name);
void sf_names_sort(struct sf_names *names);

/* Adds the tensors that are marked SF_STORED_RESTLESS. */
sf_status sf_names_add_restless(struct sf_names *names, const struct sf_manifest *manifest);

void sf_names_free(struct sf_names *names);
