/* Paths that are no paths: addresses, and text that a shell should have expanded or stripped. */
#pragma once

#include "volume/volume.h"

/* Whether it starts as scheme://. */
bool sf_is_address(const char *location);

/* Refuses such a location, unless a folder of that very name already holds a run. */
sf_status sf_check_typed_location(const char *location, enum sf_volume_mode mode);

/* The same for a file that is to be written. */
sf_status sf_check_typed_file(const char *path);
