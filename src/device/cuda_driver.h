/* The part of the CUDA driver API that stillframe uses, loaded at run time. */
#pragma once

#include "base/error.h"

enum {
    CUDA_INVALID_VALUE = 1,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_NOT_READY = 600,
    CUDA_CAPTURE_UNSUPPORTED = 900,
    CUDA_CAPTURE_IMPLICIT = 906,
    CUDA_STREAM_NON_BLOCKING = 1,
    CUDA_CAPTURE_MODE_RELAXED = 2,
    CUDA_EVENT_BLOCKING_SYNC = 1,
    CUDA_EVENT_DISABLE_TIMING = 2,
    CUDA_HOST_PORTABLE = 1,
    CUDA_HOST_DEVICE_MAPPED = 2,
    CUDA_ATTRIBUTE_FLUSH_OPTIONS = 117,
    CUDA_ATTRIBUTE_WRITES_ORDERING = 118,
    CUDA_ATTRIBUTE_DMA_BUF = 124,
    CUDA_FLUSH_FROM_HOST = 1,
    CUDA_FLUSH_CURRENT_CONTEXT = 0,
    CUDA_ORDERED_FOR_OWNER = 100,
    CUDA_HANDLE_DMA_BUF = 1,
};

/* These are required. Handles and device addresses are all pointer-sized, and are declared as
 * pointers. */
#define SF_CUDA_FUNCTIONS(X)                                                                       \
    X(cuInit, "", unsigned)                                                                        \
    X(cuGetErrorString, "", int, const char **)                                                    \
    X(cuDeviceGet, "", int *, int)                                                                 \
    X(cuDeviceGetAttribute, "", int *, int, int)                                                   \
    X(cuDeviceGetName, "", char *, int, int)                                                       \
    X(cuDeviceGetPCIBusId, "", char *, int, int)                                                   \
    X(cuDriverGetVersion, "", int *)                                                               \
    X(cuFlushGPUDirectRDMAWrites, "", int, int)                                                    \
    X(cuMemGetHandleForAddressRange, "", void *, uint8_t *, size_t, int, unsigned long long)       \
    X(cuDevicePrimaryCtxRetain, "", void **, int)                                                  \
    X(cuDeviceGetCount, "", int *)                                                                 \
    X(cuDevicePrimaryCtxGetState, "", int, unsigned *, int *)                                      \
    X(cuCtxPushCurrent, "_v2", void *)                                                             \
    X(cuCtxPopCurrent, "_v2", void **)                                                             \
    X(cuCtxSynchronize, "", void)                                                                  \
    X(cuThreadExchangeStreamCaptureMode, "", int *)                                                \
    X(cuModuleLoadData, "", void **, const void *)                                                 \
    X(cuModuleGetFunction, "", void **, void *, const char *)                                      \
    X(cuLaunchKernel, "", void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      unsigned, void *, void **, void **)                                                          \
    X(cuMemGetInfo, "_v2", size_t *, size_t *)                                                     \
    X(cuMemAlloc, "_v2", uint8_t **, size_t)                                                       \
    X(cuMemFree, "_v2", uint8_t *)                                                                 \
    X(cuMemHostAlloc, "", void **, size_t, unsigned)                                               \
    X(cuMemHostRegister, "_v2", void *, size_t, unsigned)                                          \
    X(cuMemHostUnregister, "", void *)                                                             \
    X(cuMemcpyDtoHAsync, "_v2", void *, const void *, size_t, void *)                              \
    X(cuMemcpyHtoDAsync, "_v2", void *, const void *, size_t, void *)                              \
    X(cuStreamCreate, "", void **, unsigned)                                                       \
    X(cuStreamQuery, "", void *)                                                                   \
    X(cuStreamIsCapturing, "", void *, int *)                                                      \
    X(cuStreamSynchronize, "", void *)                                                             \
    X(cuEventCreate, "", void **, unsigned)                                                        \
    X(cuEventRecord, "", void *, void *)                                                           \
    X(cuEventQuery, "", void *)                                                                    \
    X(cuEventSynchronize, "", void *)                                                              \
    X(cuEventDestroy, "_v2", void *)

struct sf_cuda_driver {
#define SF_DECLARE(name, version, ...) int (*(name))(__VA_ARGS__);
    SF_CUDA_FUNCTIONS(SF_DECLARE)
#undef SF_DECLARE
    int (*cuCtxRecordEvent)(void *context, void *event); /* NULL before CUDA 12.5 */
};

sf_status sf_cuda_driver_load(struct sf_cuda_driver *driver);

/* Whether anything in this process has loaded the driver's library. */
bool sf_cuda_driver_is_present(void);

/* kernels.cu as PTX text, made by the build. */
extern const char sf_kernels_ptx[];
