/* A volume in a directory: segment NAME is the file NAME.sf, or NAME.sf.part until it is sealed. */
#pragma once

#include "volume/volume.h"

sf_status sf_directory_open(const char *path, enum sf_volume_mode mode, struct sf_volume **volume);
sf_status sf_directory_find_runs(const char *path, struct sf_run_search *search);

static inline const char *sf_file_suffix(bool sealed)
{
    return sealed ? ".sf" : ".sf.part";
}

bool sf_segment_of_file(const char *file, bool sealed, char name[SF_SEGMENT_NAME_BYTES]);

/* Visits the segment that the file holds, sealed or not. Any other file is passed over. */
sf_status sf_visit_file(const char *file, sf_segment_visitor visit, void *context);

/* The volume's survey(), of the directory that is open as `drive`. */
sf_status sf_directory_survey(int drive, const char *location, const char *tenant,
                              sf_stored_visitor visit, void *context);
