/* The snapshots that a step or a tag which names none may have been meant for. */
#pragma once

#include "store/catalog.h"

/* Adds to this thread's failure. Only the commits that are loaded give tags. */
void sf_suggest_snapshot(const struct sf_catalog *catalog, const struct sf_selector *selector);
