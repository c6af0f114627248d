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
