/* Jobs that a device's kernels can reach, kept between uses because freeing them waits for it. */
#ifndef SF_DEVICE_JOB_LIST_H
#define SF_DEVICE_JOB_LIST_H

#include "device/device.h"

struct sf_job_list {
    struct sf_job *jobs;
    size_t capacity;
};

static inline void sf_job_list_free(struct sf_job_list *list, struct sf_device *device)
{
    if (list->jobs)
        device->ops->release_jobs(device, list->jobs);
    *list = (struct sf_job_list){0};
}

/* The jobs that it held are lost if it grows. */
static inline sf_status sf_job_list_reserve(struct sf_job_list *list, struct sf_device *device,
                                            size_t count)
{
    if (list->jobs && count <= list->capacity)
        return SF_OK;
    sf_job_list_free(list, device);
    SF_TRY(device->ops->allocate_jobs(device, 2 * count, &list->jobs));
    list->capacity = 2 * count;
    return SF_OK;
}

#endif
