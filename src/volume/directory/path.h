/* From a path as the user typed it to an open directory. */
#pragma once

#include "volume/volume.h"

#include <limits.h>

/* Writes out a leading "~". */
sf_status sf_path_expand(const char *path, char expanded[PATH_MAX]);

/*
 * Sets `resolved` to the malloc'd absolute path, which stays right if the program calls chdir().
 * Where there is nothing because a drive is not mounted or not there, it fails with SF_IO.
 */
sf_status sf_path_open(const char *path, enum sf_volume_mode mode, char **resolved, int *fd);

/* Makes the directory's entries survive a power cut. */
sf_status sf_path_sync(int fd, const char *path);
