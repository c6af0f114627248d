/*
 * A thread that reads all that the drives hold, at a bounded rate, and replaces bad copies. When a
 * drive goes or comes, it first makes the copies that are missing, which needs far less reading.
 */
#pragma once

#include "server/metrics.h"
#include "server/server.h"

struct sf_scrub;

sf_status sf_scrub_start(struct sf_volume *store, const struct sf_server_options *options,
                         struct sf_metrics *metrics, struct sf_scrub **scrub);

/* `scrub` may be NULL. */
void sf_scrub_stop(struct sf_scrub *scrub);
