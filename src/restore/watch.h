/* Reading that the caller follows, and may cancel: see sf_watch_reads(). */
#pragma once

#include "store/fetch.h"

/* sf_fetch_run(), under this thread's watcher if it has one. */
sf_status sf_fetch_watched(struct sf_fetch *fetch);
