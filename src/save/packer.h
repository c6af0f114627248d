/* Threads that gather a snapshot's changed chunks from its blocks, compress them, and write them.
 */
#pragma once

#include "capture/capture.h"
#include "save/placement.h"

/* Batches are written at multiples of this. Many disks rewrite a unit of which they get a part. */
enum { SF_WRITE_GRAIN = 64 * SF_IO_ALIGN };

struct sf_packer;

/* Creates the parts, with room for the worst case. The plan must be sifted. */
sf_status sf_packer_open(struct sf_placement *placement, bool compress, struct sf_packer **packer);

/*
 * Takes every block from `capture`, which also gets any failure; or with NULL, from the slots that
 * an image holds.
 */
sf_status sf_packer_run(struct sf_packer *packer, struct sf_capture *capture);

/* Cuts the parts to size, and seals them. */
sf_status sf_packer_seal(struct sf_packer *packer);

/* Takes NULL. */
void sf_packer_close(struct sf_packer *packer);
