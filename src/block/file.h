/* An open file or device, and the I/O on it that every engine shares. */
#pragma once

#include "base/descriptor.h"
#include "block/io.h"

#include <stdatomic.h>
#include <sys/types.h>

/* The `target` of an engine's I/O. */
struct sf_file {
    struct sf_descriptor descriptor;
    const char *name, *location; /* for messages */
    atomic_bool *direct;         /* the location's: cleared when its file system refuses O_DIRECT */
};

/* The number of the drive that a device or a partition is on. */
uint64_t sf_hardware_of(dev_t device);

/* Turns on O_DIRECT, unless the location has given that up. */
void sf_file_try_direct(struct sf_file *file);

/* Before the first attempt at `io`. */
void sf_file_begin(struct sf_file *file, struct sf_io *io);

/* Takes the result of one attempt at `io` (bytes, or -errno) and blocks until `io` is done. */
void sf_file_finish(struct sf_io *io, ssize_t result);

/* Does all of `io` on this thread. */
void sf_file_transfer(struct sf_io *io);

static inline struct sf_file *sf_file_of(const struct sf_io *io)
{
    return io->target;
}
