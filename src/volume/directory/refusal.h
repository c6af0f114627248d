/* Why a directory refused a call. EPERM in particular is as often a missing operation. */
#pragma once

#include "base/error.h"

/* Whether the error is one that file systems give for an operation that they lack. */
bool sf_means_lacking(int number);

/*
 * Sets the cause of a call that failed with `number` in the directory `path`; the caller puts in
 * front what it was doing. `ability` is what the call needs, such as "rename files".
 */
sf_status sf_explain_refusal(const char *path, int number, const char *ability);
