/* A volume in object storage: s3://BUCKET/PREFIX. */
#pragma once

#include "volume/volume.h"

#define SF_S3_SCHEME "s3://"

bool sf_is_s3(const char *location);

/* Every prefix is there, as an empty run at least. It writes nothing, and never makes a bucket. */
sf_status sf_s3_open(const char *location, struct sf_volume **volume);

sf_status sf_s3_find_runs(const char *location, struct sf_run_search *search);
