/*
 * The volume that a supervisor serves. It opens the files of its own images and of the copies that
 * it holds, and lists the second. It takes new files only of a snapshot that is pinned.
 */
#pragma once

#include "shm/shm.h"

struct sf_served {
    struct sf_volume volume;
    const struct sf_shm *shm;
    struct sf_volume *copies;
};

sf_status sf_served_open(const struct sf_shm *shm, struct sf_served **served);
