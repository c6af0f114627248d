/* The STILLFRAME_ variables. */
#pragma once

#include "base/error.h"

#include <limits.h>

/* What does not fit is cut, to what is still too long for a path. */
struct sf_value {
    char text[PATH_MAX + 1];
};

/* Without the blanks around it, or the CR that a file from Windows leaves. NULL gives "". */
struct sf_value sf_trimmed(const char *text);

/* Trimmed, and "" if it is not set. */
struct sf_value sf_variable(const char *name);

/* Writes out a leading ~ or ~USER, which no shell has seen in a unit, a .env file or a program. */
sf_status sf_expand_home(const char *path, char expanded[PATH_MAX]);

/* Seconds, or a time with units, rounded up to seconds. */
bool sf_parse_seconds(const char *text, uint64_t least, uint64_t most, uint64_t *seconds);

/* Both leave the result as it is if the variable is unset or empty. */
sf_status sf_number_from_environment(const char *name, uint64_t least, uint64_t most,
                                     uint64_t *value);
sf_status sf_seconds_from_environment(const char *name, uint64_t least, uint64_t most,
                                      uint64_t *seconds);

/* Once in a process. Names that are near none of ours pass: Kubernetes sets many, for a service. */
void sf_warn_of_mistyped_variables(void);
