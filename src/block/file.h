/* An open file of a directory volume, and the I/O on it that every engine shares. */
#ifndef SF_VOLUME_FILE_H
#define SF_VOLUME_FILE_H

#include "base/descriptor.h"
#include "volume/volume.h"

#include <stdatomic.h>
#include <sys/types.h>

struct sf_file {
    struct sf_segment base;
    struct sf_descriptor descriptor;
    bool unsealed;
    atomic_bool *direct; /* the volume's: cleared when the file system refuses O_DIRECT */
};

static inline struct sf_file *sf_file_of(struct sf_segment *segment)
{
    return (struct sf_file *)segment;
}

/* Turns on O_DIRECT, unless the volume has given that up. */
void sf_file_try_direct(struct sf_file *file);

/* Takes the result of one attempt at `io` (bytes, or -errno) and blocks until `io` is done. */
void sf_file_finish(struct sf_io *io, ssize_t result);

/* Does all of `io` on this thread. */
void sf_file_transfer(struct sf_io *io);

#endif
