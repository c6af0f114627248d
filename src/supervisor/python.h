/* What the supervisor must know of the job's interpreter. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* Whether the command is an interpreter or a Python script, so that nothing runs before Python. */
bool sf_is_python(const char *command);

/* Whether it is Python or a shell, and is to read its program from stdin. */
bool sf_reads_program_from_input(char *const *words);

/* Leaves `folder` empty if there is none that PYTHONPATH could name. */
bool sf_find_standby_folder(char folder[PATH_MAX]);
