/* This process's cgroups, of either version, and the numbers in the kernel's text files. */
#pragma once

#include "base/util.h"

enum sf_cgroup_version { SF_CGROUP_V2, SF_CGROUP_V1, SF_CGROUP_VERSIONS };

typedef void (*sf_cgroup_visitor)(const char *path, enum sf_cgroup_version version, void *context);

/* Visits those with that controller, from the innermost outward. /proc and /sys lie below `root`.
 */
void sf_visit_cgroups(const char *root, const char *controller, sf_cgroup_visitor visit,
                      void *context);

/* NULL if it cannot be read. */
FILE *sf_open_in(const char *directory, const char *name);

/* The number after `key` on the first line that starts with it. */
uint64_t sf_read_number(const char *directory, const char *name, const char *key,
                        uint64_t otherwise);
