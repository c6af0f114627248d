/* A file that is written in any order, and appears under its name whole or not at all. */
#pragma once

#include "base/error.h"

#include <limits.h>

struct sf_output {
    char path[PATH_MAX];
    uint64_t size;
    int folder, fd;
    char draft[48]; /* its name in the folder until it is whole; "" while it has none */

    /* Short writes that follow each other closely are gathered here. */
    uint8_t *patch;
    uint64_t patch_offset;
    size_t known_bytes, changed_bytes; /* both from the start of the patch */
};

/* Close it after a failure too. */
sf_status sf_output_open(struct sf_output *output, const char *typed, uint64_t size);
sf_status sf_output_write(struct sf_output *output, uint64_t offset, const void *data, size_t size);

/* Makes it durable. Nothing may be written to it afterwards. */
sf_status sf_output_finish(struct sf_output *output);

/* Once it is finished: puts it in the place of any file of that name. */
sf_status sf_output_publish(struct sf_output *output);
void sf_output_close(struct sf_output *output);
