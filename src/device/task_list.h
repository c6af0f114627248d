/*
 * Kernel tasks in host memory that a device can reach. Freeing that would wait for the device, so
 * it is pooled.
 */
#pragma once

#include "device/device.h"

struct sf_task_list {
    struct sf_kernel_task *tasks;
    size_t capacity;
};

/* The tasks that it held are lost if it grows. */
sf_status sf_task_list_reserve(struct sf_task_list *list, struct sf_device *device, size_t count);

/* No kernel may still be using the tasks. */
void sf_task_list_free(struct sf_task_list *list, struct sf_device *device);
