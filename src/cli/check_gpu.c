/* The doctor's checks of the GPU and its driver. */
#include "base/memory.h"
#include "cli/checks.h"

/* Older ones work, but cannot tell whether a collective is running without waiting for it. */
enum { OLDEST_DRIVER = 12050 };

static sf_status try_dma_buf(struct sf_device *gpu)
{
    struct sf_region region;
    int fd;
    SF_TRY(sf_region_open_device(&region, SF_HUGE_PAGE_BYTES, gpu));
    sf_status status = gpu->ops->export_memory(gpu, region.data, region.size, &fd);
    if (status == SF_OK)
        close(fd);
    sf_region_close(&region);
    return status;
}

struct sf_device *check_gpu(struct findings *findings)
{
    static const char install[] =
        "apt-get install nvidia-open; in a container, run with --gpus all";
    struct sf_device *gpu;
    if (sf_device_get(0, &gpu) != SF_OK) {
        bool present = access("/dev/nvidiactl", F_OK) == 0;
        find(findings, "gpu", present ? VERDICT_WARN : VERDICT_ABSENT,
             "nvidia-smi; check CUDA_VISIBLE_DEVICES", "%s",
             present ? "the GPU cannot be used" : "no NVIDIA GPU; host tensors still work");
        find(findings, "driver", present ? VERDICT_WARN : VERDICT_ABSENT, install, "%s",
             sf_error_message());
        find(findings, "gpudirect", VERDICT_ABSENT, NULL, "dma-buf and nvidia-peermem need a GPU");
        return NULL;
    }
    find(findings, "gpu", VERDICT_OK, NULL, "%s at %s", gpu->name, gpu->pci_address);
    find(findings, "driver", gpu->driver_version >= OLDEST_DRIVER ? VERDICT_OK : VERDICT_WARN,
         install, "CUDA %d.%d", gpu->driver_version / 1000, gpu->driver_version % 1000 / 10);
    if (try_dma_buf(gpu) == SF_OK)
        find(findings, "gpudirect", VERDICT_OK, NULL, "the GPU exports dma-buf");
    else if (access("/sys/module/nvidia_peermem", F_OK) == 0)
        find(findings, "gpudirect", VERDICT_OK, NULL, "nvidia-peermem is loaded");
    else
        find(findings, "gpudirect", VERDICT_WARN,
             "apt-get install nvidia-open, or modprobe nvidia-peermem",
             "no nvidia-peermem, and no dma-buf: %s", sf_error_message());
    return gpu;
}
