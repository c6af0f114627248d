/* A volume on a server: sf://HOST[:PORT]/RUN. */
#pragma once

#include "volume/volume.h"

#define SF_REMOTE_SCHEME "sf://"

/* SF_TRANSPORT_AUTO leaves the choice to STILLFRAME_TRANSPORT, and then to what both ends have. */
enum sf_transport { SF_TRANSPORT_AUTO, SF_TRANSPORT_RDMA, SF_TRANSPORT_TCP };

bool sf_is_remote(const char *location);

/* Tries once. Operations on the volume keep trying through an outage, for STILLFRAME_TIMEOUT. */
sf_status sf_remote_open(const char *location, enum sf_volume_mode mode,
                         enum sf_transport transport, struct sf_volume **volume);

/* Whether it is sf://HOST, or sf://A,B, with no run's name. */
bool sf_is_whole_server(const char *location);

/* The runs of the key's tenant. What follows the host, if anything, is the folder that they are in.
 */
sf_status sf_remote_find_runs(const char *location, struct sf_run_search *search);
