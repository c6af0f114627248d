/* Paths that are no paths: addresses, and text that a shell should have expanded or stripped. */
#pragma once

#include "volume/volume.h"

/* Whether it starts as scheme://. */
bool sf_is_address(const char *location);

/* Refuses such a location, unless a folder of that very name already holds a run. */
sf_status sf_check_typed_location(const char *location, enum sf_volume_mode mode);

/* The same for a file that is to be written. */
sf_status sf_check_typed_file(const char *path);

/* The same for what lies between two slashes of an address. The message does not name that. */
sf_status sf_check_typed_name(const char *name);

/* Puts "cannot VERB PATH" before this thread's message, with any control character made visible. */
void sf_name_in_failure(const char *verb, const char *path);
