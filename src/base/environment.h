/* The STILLFRAME_ variables. */
#ifndef SF_BASE_ENVIRONMENT_H
#define SF_BASE_ENVIRONMENT_H

#include "base/error.h"

/* Seconds, or a time with units, rounded up to seconds. */
bool sf_parse_seconds(const char *text, uint64_t least, uint64_t most, uint64_t *seconds);

/* Both leave the result as it is if the variable is unset or empty. */
sf_status sf_number_from_environment(const char *name, uint64_t least, uint64_t most,
                                     uint64_t *value);
sf_status sf_seconds_from_environment(const char *name, uint64_t least, uint64_t most,
                                      uint64_t *seconds);

/* Once in a process. Names that are near none of ours pass: Kubernetes sets many, for a service. */
void sf_warn_of_mistyped_variables(void);

#endif
