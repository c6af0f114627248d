/* Finds the snapshots that are whole across the memory of all the job's supervisors. */
#pragma once

#include "ranks/team.h"
#include "restore/peer_volume.h"
#include "shm/rank.h"

/*
 * Every rank must call it. `first_here` is set on one rank of each supervisor, which speaks for it.
 * It leaves out what every rank has in its own arena. Close the volume after a failure too, unless
 * it is NULL.
 */
sf_status sf_search_peers(struct sf_ranks *ranks, const struct sf_shm_rank *own, bool first_here,
                          struct sf_peer_volume **found);
