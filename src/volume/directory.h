/* A volume in a directory: segment NAME is the file NAME.sf, or NAME.sf.part until it is sealed. */
#ifndef SF_VOLUME_DIRECTORY_H
#define SF_VOLUME_DIRECTORY_H

#include "volume/volume.h"

sf_status sf_directory_open(const char *path, enum sf_volume_mode mode, struct sf_volume **volume);

#endif
