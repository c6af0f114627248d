/* What makes a bdev. Both operations run on SPDK's main thread. */
#pragma once

#include "base/error.h"

enum { SF_BDEV_NAME_BYTES = 64 };

struct sf_backend {
    /* `label` is unique in the process. It gives the name of the bdev. */
    sf_status (*attach)(const char *address, const char *label, char bdev[SF_BDEV_NAME_BYTES]);
    void (*detach)(const char *label);
};

extern const struct sf_backend sf_aio_backend, sf_nvme_backend;
