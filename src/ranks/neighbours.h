/*
 * Which ranks share this rank's machine and memory. The ranks are asked, since each launcher has
 * its own variables.
 */
#pragma once

#include "base/memory.h"
#include "ranks/team.h"

/* Where a rank runs. Ranks with the same `shm` share a supervisor and each other's images. */
struct sf_rank_place {
    uint64_t machine, cgroup, shm;
};

struct sf_neighbourhood {
    struct sf_neighbours neighbours;
    uint32_t node_ranks; /* the largest group of consecutive ranks that always has one supervisor */
    uint64_t roster; /* stands for each rank's supervisor; 0 unless rank 0's has others to meet */
    uint32_t ranks_here; /* that have this one's supervisor */
    bool first_here;     /* no lower rank has this one's supervisor */
};

struct sf_neighbourhood sf_neighbourhood_of(const struct sf_rank_place *all, uint32_t ranks,
                                            uint32_t own);

/* Every rank must call it. It also sets the team's node_ranks, unless the caller has given one. */
sf_status sf_find_neighbours(struct sf_ranks *ranks, uint64_t shm, struct sf_neighbourhood *found);
