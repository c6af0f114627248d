/* Reading a snapshot that a running job may prune. */
#pragma once

#include "stillframe.h"

/*
 * Keeps all ranks' files open, which a directory then lets it read after they are removed. It
 * stops short of the limit on open files.
 */
sf_status sf_pin_parts(sf_reader *reader);

/* Whether the reader's snapshot has left the store. */
bool sf_was_pruned(sf_reader *reader);
