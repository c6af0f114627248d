/* Runs numbered tasks at once, so that their waits do not add up. */
#pragma once

#include "base/error.h"

enum { SF_MAX_OVERLAP = 64 };

typedef sf_status (*sf_numbered_task)(void *context, size_t number);

/*
 * Runs the tasks from 0 up to `count`, on at most `width` threads. The caller's is one of them, and
 * does all if no other can be had. No task starts after one has failed, and that failure is given.
 */
sf_status sf_overlap(size_t count, size_t width, sf_numbered_task task, void *context);

/* The width for tasks that may each take less time than the start of a thread. */
static inline size_t sf_width_for_brief(size_t count)
{
    enum { TASKS_FOR_A_THREAD = 8, WIDEST = 16 };
    return count / TASKS_FOR_A_THREAD < WIDEST ? count / TASKS_FOR_A_THREAD : WIDEST;
}
