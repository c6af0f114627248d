/* The tensors that were called stable and then changed before a fence. They are copied at the call.
 */
#ifndef SF_SNAPSHOT_RESTLESS_H
#define SF_SNAPSHOT_RESTLESS_H

#include "store/manifest.h"

struct sf_restless {
    uint64_t *name_hashes; /* sorted */
    size_t count, capacity;
};

/* Adds each tensor that the manifest flags SF_STORED_RESTLESS. */
sf_status sf_restless_learn(struct sf_restless *restless, const struct sf_manifest *manifest);
bool sf_restless_has(const struct sf_restless *restless, const char *name);
void sf_restless_free(struct sf_restless *restless);

#endif
