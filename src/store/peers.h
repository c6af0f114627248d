/* Chunks that another rank stores. Only its manifest can say where, since it alone knew. */
#pragma once

#include "store/manifest.h"

/* Reads the manifests that this one points to. It then names only data, each segment once. */
sf_status sf_resolve_peers(struct sf_volume *volume, struct sf_manifest *manifest);
