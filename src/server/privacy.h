/* Keeps what a server stores, and its keys, from the machine's other users. */
#pragma once

#include "server/tenants.h"

/* Leaves it to its owner alone. Sets `changed` if others had any access. */
sf_status sf_make_private(int fd, const char *name, bool *changed);

/*
 * Does that to a raw drive's image, or to the store in a directory. The directory itself keeps its
 * mode if it holds anything else, as /tmp or a home does. It warns of what it cannot change.
 */
void sf_make_drive_private(const char *location, const struct sf_tenants *tenants);
