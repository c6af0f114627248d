/* What the supervisor must know of Python to get the standby's code into it. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* Whether the command is an interpreter or a Python script, so that nothing runs before Python. */
bool sf_is_python(const char *command);

/* Leaves `folder` empty if there is none that PYTHONPATH could name. */
bool sf_find_standby_folder(char folder[PATH_MAX]);
