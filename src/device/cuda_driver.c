/* Finds the driver's functions with dlopen(). */
#include "device/cuda_driver.h"

#include "base/util.h"

#include <dlfcn.h>

#define LIBRARY "libcuda.so.1"

static const struct symbol {
    const char *name;
    size_t offset;
} symbols[] = {
#define SF_LOCATE(name, version, ...) {#name version, offsetof(struct sf_cuda_driver, name)},
    SF_CUDA_FUNCTIONS(SF_LOCATE)
#undef SF_LOCATE
};

sf_status sf_cuda_driver_load(struct sf_cuda_driver *driver)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return sf_fail(SF_DEVICE,
                       "cannot load the NVIDIA driver (%s). Install it, or keep the tensors in "
                       "host memory",
                       dlerror());
    for (size_t i = 0; i < SF_COUNT(symbols); i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function)
            return sf_fail(SF_DEVICE,
                           "the NVIDIA driver lacks %s. Install one for CUDA 12 or later",
                           symbols[i].name);
        memcpy((char *)driver + symbols[i].offset, &function, sizeof function);
    }
    void *optional = dlsym(library, "cuCtxRecordEvent");
    memcpy(&driver->cuCtxRecordEvent, &optional, sizeof optional);
    return SF_OK;
}

bool sf_cuda_driver_is_present(void)
{
    void *library = dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    if (library)
        dlclose(library);
    return library;
}
