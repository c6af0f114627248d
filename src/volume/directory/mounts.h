/* Telling a place that is empty from one whose drive is missing. */
#pragma once

#include "base/error.h"

/* For a path that is empty or missing. Fails with SF_IO if that is not to be believed. */
sf_status sf_check_mounted(const char *path);

/* The same, with other files for /etc/fstab and /proc/self/mounts. */
sf_status sf_check_mounted_by(const char *path, const char *planned, const char *mounted);
