/*
 * A volume in host memory, which lasts as long as it is open. Its segments are sparse: a page takes
 * room when it is first written, and reads as zeros until then. So it is a write, and not create(),
 * that finds the volume full.
 */
#pragma once

#include "volume/memory/pages.h"
#include "volume/volume.h"

sf_status sf_memory_volume_open(uint64_t capacity_bytes, struct sf_volume **volume);

/* What it holds already stays. */
void sf_memory_volume_resize(struct sf_volume *volume, uint64_t capacity_bytes);

/* With the pages that it keeps for reuse. */
uint64_t sf_memory_volume_held_bytes(struct sf_volume *volume);

/* Whether each page that the range touches has been written to, or is shared. */
bool sf_memory_segment_has(struct sf_segment *segment, uint64_t offset, uint64_t size);

/*
 * Has an unsealed segment share those pages of the range that it lacks with a sealed one. Both must
 * hold the range. Nothing may be written to a shared page.
 */
void sf_memory_segment_share(struct sf_segment *to, struct sf_segment *from, uint64_t offset,
                             uint64_t size);
