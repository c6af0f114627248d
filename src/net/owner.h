/*
 * Finds out which user holds the other end of a connection. Between two ends with no key, nothing
 * else tells.
 */
#pragma once

#include "net/channel.h"

/*
 * SF_DENIED unless the kernel shows that this process's user holds the other end, which a message
 * calls `peer_name`. SF_UNREACHABLE if it has hung up. It must have spoken, and now be waiting for
 * us.
 */
sf_status sf_check_same_user(struct sf_channel *channel, const char *peer_name);
