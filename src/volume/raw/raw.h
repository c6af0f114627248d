/* A volume on a drive with no file system: DEVICE[/FOLDER], or spdk://ADDRESS[/FOLDER]. */
#pragma once

#include "base/util.h"
#include "volume/raw/layout.h"

#define SF_RAW_EXTENT_BYTES SF_MIB

/* Whether it names SPDK, or leads through a block device or a formatted file. */
bool sf_is_raw(const char *location);

/* `mode` is about the folder: no drive is ever formatted here. */
sf_status sf_raw_open(const char *location, enum sf_volume_mode mode, struct sf_volume **volume);

sf_status sf_raw_find_runs(const char *location, struct sf_run_search *search);

/* Refuses a disk that holds anything. With `trial` it does all but write. */
sf_status sf_raw_format(const char *location, uint64_t least_extent_bytes, bool trial,
                        struct sf_raw_header *header);
