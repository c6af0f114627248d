/* Stores the tensors of safetensors files as a snapshot, in the form that Python saves a model. */
#pragma once

#include "safetensors/input.h"
#include "store/fetch.h"

struct sf_import {
    const char *path; /* as the user gave it; it is recorded */
    const char *location;
    const char *key; /* where in the state the tensors go, such as "model"; "" for the top */
    int64_t step;
    uint64_t copies;
    struct sf_progress progress;
};

/* Fills `tied` with each name that the metadata restored, and the tensor that it is tied to. */
sf_status sf_import_run(const struct sf_import *import, const struct sf_input *input, json_t *tied);
