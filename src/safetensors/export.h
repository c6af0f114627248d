/* Writes a snapshot's whole tensors as one safetensors file. */
#pragma once

#include "safetensors/output.h"
#include "safetensors/wholes.h"
#include "store/fetch.h"

#define SF_EXPORT_WINDOW_BYTES (32 * SF_MIB)

/* The size of the tensors that go into the file, which has each of a tie once. */
uint64_t sf_export_bytes(const struct sf_wholes *wholes);

/* `window_bytes` is how much of the tensors it holds in memory at a time. */
sf_status sf_export_write(sf_reader *reader, const struct sf_wholes *wholes, const char *path,
                          uint64_t window_bytes, struct sf_progress progress);

/* The same, but the caller publishes the output. It also closes that, after a failure too. */
sf_status sf_export_draft(sf_reader *reader, const struct sf_wholes *wholes, const char *path,
                          uint64_t window_bytes, struct sf_progress progress,
                          struct sf_output *output);
