/* A run's name on a server. However many parts it has, it is one directory, with no dot first. */
#pragma once

#include "base/error.h"

enum { SF_MAX_RUN_BYTES = 255 };

/* `directory` may be NULL. */
sf_status sf_check_run(const char *run, char directory[SF_MAX_RUN_BYTES + 1]);
bool sf_run_of_directory(const char *directory, char run[SF_MAX_RUN_BYTES + 1]);
