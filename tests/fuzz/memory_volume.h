/* The one volume that the targets have. It aborts on a call that no volume's contract allows. */
#pragma once

#include "fuzz/fuzz.h"
#include "volume/volume.h"

#define MAX_FILE_BYTES (3 * SF_MIB)
enum { MAX_FILES = 96 };

extern struct sf_volume memory_volume;

/* Calls so far that changed it. */
extern size_t memory_changes;

/* Removes every file. None may be open. */
void memory_clear(void);

/* Seals the bytes under an index and digests that match them. False if there are none. */
bool put_record(const char *name, struct sf_decoder bytes);

/* Appends a record's bytes, and removes it. */
void take_record(const char *name, struct sf_encoder *out);
