/* A volume around another whose calls may hang in the kernel for ever, as on a dead NFS mount. */
#pragma once

#include "volume/volume.h"

/* It may succeed and leave `volume` NULL. */
typedef sf_status (*sf_volume_opener)(const char *path, enum sf_volume_mode mode,
                                      struct sf_volume **volume);

/*
 * Runs `open`, and every later call, on other threads. Once none has ended for STILLFRAME_TIMEOUT,
 * they fail with SF_UNREACHABLE until the mount is back. It has none of a server's operations.
 */
sf_status sf_watchdog_open(const char *path, enum sf_volume_mode mode, sf_volume_opener open,
                           struct sf_volume **volume);
