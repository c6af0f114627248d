/* The STILLFRAME_ variables, and the others that lead to a store. */
#pragma once

#include "base/error.h"

#include <limits.h>

/* What does not fit is cut, to what is still too long for a path. */
struct sf_value {
    char text[PATH_MAX + 1];
};

/* Without the blanks around it, or the CR that a file from Windows leaves. NULL gives "". */
struct sf_value sf_trimmed(const char *text);

/* The same for a text of any length: it moves `text` past the blanks, and returns the length. */
size_t sf_trim(const char **text);

/* Trimmed, and "" if it is not set. */
struct sf_value sf_variable(const char *name);

/* ---- The variables that lead to a store: its keys, its address and the way there ---- */

enum { SF_STORE_VARIABLES_BYTES = 32 << 10 };

/* This process's own, each ending in a zero byte, and then one more. */
sf_status sf_store_variables_pack(char packed[SF_STORE_VARIABLES_BYTES]);

/*
 * Until it is called with NULL, these stand in for the process's own, in sf_variable() and in a
 * copy. So a supervisor reaches a store as its job did, even if the job's script set them.
 */
void sf_store_variables_borrow(const char packed[SF_STORE_VARIABLES_BYTES]);

/* An environment for another process, in which those variables are trimmed, and none is empty. */
sf_status sf_environment_copy(char ***environment);
void sf_environment_free(char **environment);

/* The value in such a copy, or "". The second takes the first of two that is set. */
const char *sf_variable_in(char *const *environment, const char *name);
const char *sf_either_in(char *const *environment, const char *first, const char *second);

/* ---- Values ---- */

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
