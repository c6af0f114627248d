/* Numbers that tell whether two ranks stored the same tensor, from their manifests alone. */
#pragma once

#include "store/manifest.h"

/* Sets one for each tensor. */
sf_status sf_fingerprint_tensors(const struct sf_manifest *manifest,
                                 struct sf_fingerprint *fingerprints);
