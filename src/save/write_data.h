/* Writes one snapshot's data to the store, either as the plan lays it out or through the packer. */
#pragma once

#include "save/placement.h"

/*
 * Always finishes the request's block source, even if `status`, the outcome so far, is a failure.
 * After SF_OK the data is sealed, and the placement's manifest describes it.
 */
sf_status sf_write_data(struct sf_placement *placement, sf_status status);
