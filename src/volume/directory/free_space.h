/* How much more a file system will take from this user. */
#pragma once

#include <stdint.h>

/* For any open file or directory on it. UINT64_MAX if the file system does not say. */
uint64_t sf_room_at(int fd);
