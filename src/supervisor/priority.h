/* Has a process yield the CPU, and be the OOM killer's first choice, and takes both back. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Returns whether it changed the scheduling policy. What the process starts inherits both. */
bool sf_priority_lower(pid_t pid);

/* Gives it and its descendants this process's standing. `policy` is what lowering returned. */
void sf_priority_restore(pid_t pid, bool policy);
