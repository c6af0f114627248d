/*
 * GPUDirect for a restore. The NIC writes an extent to spare GPU memory, where a kernel checks it.
 */
#pragma once

#include "device/task_list.h"
#include "store/fetch.h"

struct sf_gpudirect_load {
    struct sf_region region; /* empty if there is no such way */
    struct sf_task_list list;
    bool found_damage; /* in the latest extent */
};

void sf_gpudirect_load_open(struct sf_gpudirect_load *gpudirect, struct sf_volume *volume,
                            struct sf_device *device, size_t size);
void sf_gpudirect_load_close(struct sf_gpudirect_load *gpudirect);

/*
 * Puts each piece where it is wanted, and sets `loaded`. It leaves to the host an extent that is
 * not all for this GPU, or in which anything is amiss: only the host can tell where the damage is.
 */
sf_status sf_gpudirect_load_read(struct sf_gpudirect_load *gpudirect,
                                 const struct sf_extent *extent, bool *loaded);
