/* Opens the memory that a supervisor serves, for a rank or another supervisor of the same job. */
#pragma once

#include "shm/shm.h"

/* For the supervisor. The key is left where no process maps it, and so in no rank's core dump. */
sf_status sf_peer_memory_set_key(const struct sf_shm *shm, const struct sf_key *key);

enum sf_peer_use { SF_TO_ASK, SF_TO_RESTORE, SF_TO_COPY };

sf_status sf_peer_memory_open(const struct sf_shm *shm, const union sf_address *server,
                              enum sf_peer_use use, struct sf_volume **volume);

/* That of the copies. It fails if STILLFRAME_PEER_TRAFFIC_CLASS is not valid. */
sf_status sf_peer_traffic_class(uint64_t *traffic_class);
