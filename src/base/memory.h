/* Host memory for bulk data, and how much of it may be taken. */
#pragma once

#include "base/util.h"

#define SF_HUGE_PAGE_BYTES (2 * SF_MIB)

/*
 * Maps a multiple of SF_HUGE_PAGE_BYTES: populated, in huge pages where the kernel has them, and
 * absent from forked children.
 */
sf_status sf_memory_map(size_t size, uint8_t **memory);
/* The same from a range of a memfd, whose bytes are then undefined. */
sf_status sf_memory_map_file(size_t size, int fd, uint64_t offset, uint8_t **memory);
void sf_memory_unmap(uint8_t *memory, size_t size);

/* What this process could still take, within the machine's memory and its cgroups' limits. */
uint64_t sf_memory_available(void);

/* How many processes, this one included, draw on the machine's memory and on its cgroup's. */
struct sf_neighbours {
    uint32_t on_machine, in_cgroup;
};

#define SF_ALONE ((struct sf_neighbours){1, 1})

/* An equal share of what is available. */
uint64_t sf_memory_share(struct sf_neighbours neighbours);

/* Equal for the processes under one kernel; and for those under one outermost cgroup limit. */
uint64_t sf_machine_id(void);
uint64_t sf_cgroup_id(void);

/* Counts the OOM kills in this process's cgroup, or else on this machine. */
uint64_t sf_oom_kills(void);

/* As above, with /proc and /sys read below `root`. */
uint64_t sf_memory_available_under(const char *root);
uint64_t sf_memory_share_under(const char *root, struct sf_neighbours neighbours);
uint64_t sf_oom_kills_under(const char *root);
