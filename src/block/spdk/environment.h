/* SPDK as a guest in someone else's process: started once, and never stopped. */
#pragma once

#include "block/spdk/loop.h"

/*
 * SPDK's pools and its heap are sized once, for this many drives. DPDK maps each 4 KiB page of the
 * heap by itself, and vfio allows 65,535 mappings, so this leaves half of them for regions.
 */
enum { SF_SPDK_MAX_DRIVES = 32, SF_SPDK_HEAP_MIB = 128 };

/* Runs `function` on SPDK's main thread, where drives come and go. Starts SPDK first if need be. */
sf_status sf_spdk_manage(sf_status (*function)(void *context), void *context);
