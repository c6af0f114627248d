/* The packer's threads gather a snapshot's changed chunks, compress them, and write them. */
#pragma once

#include "save/placement.h"

/* Writes are aligned to this, since many disks rewrite a whole unit for a part of it. */
enum { SF_WRITE_GRAIN = 64 * SF_IO_ALIGN };

enum { SF_MAX_PACKERS = 12 };

/* Writes and seals the placement's parts. The source's diff must be done, and this finishes the
 * source. */
sf_status sf_pack(struct sf_placement *placement);
