/* An open file of a directory volume, and the I/O on it that every engine shares. */
#ifndef SF_VOLUME_FILE_H
#define SF_VOLUME_FILE_H

#include "volume/volume.h"

#include <stdatomic.h>
#include <sys/types.h>

struct sf_file {
    struct sf_segment base;
    int fd;
    bool unsealed;
    atomic_bool *direct; /* the volume's: cleared when the file system refuses O_DIRECT */
    struct sf_file *previous, *next;
};

static inline struct sf_file *sf_file_of(struct sf_segment *segment)
{
    return (struct sf_file *)segment;
}

/* Takes charge of the open `fd`, and turns on O_DIRECT unless the volume has given that up. */
void sf_file_adopt(struct sf_file *file);
void sf_file_close(struct sf_file *file);

/* Takes the result of one attempt at `io` (bytes, or -errno) and blocks until `io` is done. */
void sf_file_finish(struct sf_io *io, ssize_t result);

/* Does all of `io` on this thread. */
void sf_file_transfer(struct sf_io *io);

#endif
