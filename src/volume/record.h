/* A record is a segment that is written and read whole: a manifest, a commit or a marker. */
#pragma once

#include "volume/index.h"

/* The space that a record of `size` bytes takes. An empty record takes none. */
uint64_t sf_record_stored_bytes(size_t size);

sf_status sf_record_write(struct sf_volume *volume, const char *name, const void *data,
                          size_t size);

/* Its writing alone, into a segment of the right size. */
sf_status sf_record_fill(struct sf_segment *segment, const uint8_t *data, size_t size);

/* These check every stored byte. The caller frees `data`. */
sf_status sf_record_read(struct sf_volume *volume, const char *name, size_t max_size,
                         uint8_t **data, size_t *size);
sf_status sf_record_read_from(struct sf_segment *segment, size_t max_size, uint8_t **data,
                              size_t *size);
