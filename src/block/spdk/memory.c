/* Registers memory with SPDK, and checks that the IOMMU took it. */
#include "block/spdk/memory.h"

#include <linux/vfio.h>
#include <rte_vfio.h>
#include <spdk/env.h>

int sf_spdk_register(uint8_t *data, size_t size)
{
    int result = spdk_mem_register(data, size);
    if (result != 0)
        return -result;
    /* It reports success even if it could not translate the addresses. */
    for (uint64_t at = 0, length; at < size; at += length) {
        length = size - at;
        if (spdk_vtophys(data + at, &length) == SPDK_VTOPHYS_ERROR) {
            sf_spdk_withdraw(data, size);
            return EFAULT;
        }
    }
    return 0;
}

/*
 * When the IOMMU refuses a mapping, SPDK carries on, and spdk_vtophys() answers as if all were
 * well. A controller would then move the wrong bytes. So the kernel is asked to map the first page
 * again: it maps all of a range or none, and says EEXIST only if it did.
 */
int sf_spdk_check_mapping(const uint8_t *data)
{
    int container = rte_vfio_get_container_fd();
    struct vfio_iommu_type1_dma_map map = {.argsz = sizeof map,
                                           .flags = VFIO_DMA_MAP_FLAG_READ,
                                           .vaddr = (uintptr_t)data,
                                           .iova = (uintptr_t)data,
                                           .size = (unsigned)getpagesize()};
    struct vfio_iommu_type1_dma_unmap unmap = {
        .argsz = sizeof unmap, .iova = map.iova, .size = map.size};
    /* One thread's trial page must not pass for the mapping in another's eyes. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    int error = ioctl(container, VFIO_IOMMU_MAP_DMA, &map) == 0 ? 0 : errno;
    if (error == 0) {
        ioctl(container, VFIO_IOMMU_UNMAP_DMA, &unmap);
        error = ENOMEM; /* there is room to lock a page, but was none for all */
    }
    pthread_mutex_unlock(&lock);
    return error == EEXIST ? 0 : error;
}

void sf_spdk_withdraw(uint8_t *data, size_t size)
{
    spdk_mem_unregister(data, size);
}
