/* Getting one order's data into the store: as the plan lays it out, or else packed anew. */
#pragma once

#include "capture/capture.h"
#include "save/placement.h"
#include "save/request.h"

/*
 * `capture` is NULL if the blocks are in an image; else this takes them all, and finishes it, even
 * if `status`, the outcome so far, is a failure. After SF_OK the data is sealed, and the stowage,
 * which must be open, describes it.
 */
sf_status sf_write_data(struct sf_save_request *request, struct sf_placement *placement,
                        struct sf_capture *capture, struct sf_tensor_set *unstable,
                        sf_status status);
