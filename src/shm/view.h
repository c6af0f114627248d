/* Images as a volume, so that the store's code writes, checks, reads and copies them. */
#pragma once

#include "shm/image.h"

/* It has only what reading or filling images needs: no remove(), and nothing for a server. */
struct sf_view {
    struct sf_volume volume;
    size_t entry; /* whose files it shows; of other entries it shows only the data */
    struct sf_image *images;
    size_t image_count;
};

/* A view that fills one image. It needs no closing. */
struct sf_view sf_view_to_fill(struct sf_image *image);

/* A view of all whole images in the shared memory, as they are now. Close it as a volume. */
sf_status sf_view_open(const struct sf_shm *shm, size_t entry, struct sf_view **view);

/* The image of this snapshot and rank, or NULL. */
struct sf_image *sf_view_find(const struct sf_view *view, struct sf_id id, uint32_t rank);
