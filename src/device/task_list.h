/* Jobs that a device's kernels can reach. Freeing them would wait for it, so they are pooled. */
#pragma once

#include "device/device.h"

struct sf_task_list {
    struct sf_kernel_task *tasks;
    size_t capacity;
};

/* The jobs that it held are lost if it grows. */
sf_status sf_task_list_reserve(struct sf_task_list *list, struct sf_device *device, size_t count);

/* No kernel may still be using the jobs. */
void sf_task_list_free(struct sf_task_list *list, struct sf_device *device);
