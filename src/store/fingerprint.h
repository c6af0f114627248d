/* Numbers that tell whether two ranks stored the same tensor, from their manifests alone. */
#ifndef SF_STORE_FINGERPRINT_H
#define SF_STORE_FINGERPRINT_H

#include "store/manifest.h"

/* Sets one for each tensor. */
sf_status sf_fingerprint_tensors(const struct sf_manifest *manifest,
                                 struct sf_fingerprint *fingerprints);

#endif
