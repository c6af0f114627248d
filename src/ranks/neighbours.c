/* Gathers where every rank runs. */
#include "ranks/neighbours.h"

static uint32_t common_divisor(uint32_t a, uint32_t b)
{
    while (b > 0) {
        uint32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

struct sf_neighbourhood sf_neighbourhood_of(const struct sf_rank_place *all, uint32_t ranks,
                                            uint32_t own)
{
    struct sf_neighbourhood found = {.node_ranks = ranks, .first_here = true};
    bool several = false;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        bool here = all[rank].machine == all[own].machine;
        found.neighbours.on_machine += here;
        found.neighbours.in_cgroup += here && all[rank].cgroup == all[own].cgroup;
        if (rank > 0 && all[rank].shm != all[rank - 1].shm)
            found.node_ranks = common_divisor(found.node_ranks, rank);
        found.first_here &= rank >= own || all[rank].shm != all[own].shm;
        found.ranks_here += all[rank].shm == all[own].shm;
        found.roster = found.roster * 31 + all[rank].shm;
        several |= all[0].shm && all[rank].shm && all[rank].shm != all[0].shm;
    }
    found.roster = several ? found.roster | 1 : 0;
    return found;
}

sf_status sf_find_neighbours(struct sf_ranks *ranks, uint64_t shm, struct sf_neighbourhood *found)
{
    struct sf_team *team = &ranks->team;
    *found = (struct sf_neighbourhood){
        .neighbours = SF_ALONE, .node_ranks = 1, .ranks_here = 1, .first_here = true};
    if (!sf_ranks_are_several(ranks))
        return SF_OK;
    struct sf_rank_place own = {sf_machine_id(), sf_cgroup_id(), shm}, *all;
    sf_status status = sf_ranks_gather(ranks, SF_OPENING, &own, sizeof own, (void **)&all);
    if (status == SF_OK) {
        *found = sf_neighbourhood_of(all, team->ranks, team->rank);
        if (team->node_ranks == 1)
            team->node_ranks = found->node_ranks;
    }
    free(all);
    return status;
}
