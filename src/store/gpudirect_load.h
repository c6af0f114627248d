/* GPUDirect for a restore: the NIC writes an extent to spare GPU memory, where a kernel checks it.
 */
#pragma once

#include "device/task_list.h"
#include "store/fetch.h"

struct sf_landing {
    struct sf_region region; /* empty if there is no such way */
    struct sf_job_list list;
    bool found_damage; /* in the latest extent */
};

void sf_landing_open(struct sf_landing *landing, struct sf_volume *volume, struct sf_device *device,
                     size_t size);
void sf_landing_close(struct sf_landing *landing);

/*
 * Puts each piece where it is wanted, and sets `landed`. It leaves to the host an extent that is
 * not all for this GPU, or in which anything is amiss: only the host can tell where the damage is.
 */
sf_status sf_landing_read(struct sf_landing *landing, const struct sf_extent *extent, bool *landed);
