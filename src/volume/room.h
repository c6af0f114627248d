/* How much more a file system will take from this user. */
#ifndef SF_VOLUME_ROOM_H
#define SF_VOLUME_ROOM_H

#include <stdint.h>

/* For any open file or directory on it. UINT64_MAX if the file system does not say. */
uint64_t sf_room_at(int fd);

#endif
