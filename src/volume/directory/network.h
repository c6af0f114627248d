/* What differs on a file system that other machines share, such as NFS or Lustre. */
#pragma once

#include "base/util.h"

/* What a job takes for its own part of such a store: about one drive. */
#define SF_NETWORK_SHARE_BYTES ((uint64_t)4000 * 1000 * 1000 * 1000)

/* FUSE counts as one, since most such mounts lead to a bucket or a cluster. */
bool sf_is_on_network(int fd);

/* Has the kernel ask the server about the directory again, and forget the names that it lacked. */
void sf_revalidate(int directory);
