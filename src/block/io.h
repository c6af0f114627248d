/* One read or write, as every layer from a volume down to a drive takes it. */
#pragma once

#include "base/digest.h"
#include "base/system.h"
#include "device/region.h"

/* Sizes, offsets and addresses in I/O are multiples of this, as O_DIRECT needs. */
enum { SF_IO_ALIGN = 4096 };

struct sf_io {
    uint8_t *data;
    uint64_t offset;
    size_t size;
    /*
     * Runs once, on any thread, with that thread's error message set if `status` is a failure. It
     * must not submit more.
     */
    void (*done)(struct sf_io *io, sf_status status);
    void *owner;
    /* What `data` lies in, or NULL. It is on a GPU only if reaches() agreed, and then a write
     * brings the digest of each MiB, and a read is left to the caller to check. */
    struct sf_region *region;
    const struct sf_digest *digests;
    bool write;
    /* For a read: where there are several copies, take the time to find an intact one. */
    bool verified;

    /* For whoever does it, from submit() until done(). */
    bool retried_buffered;
    unsigned forks_before, rereads;
    void *target;
    size_t transferred;
    struct sf_io *next;
};

/* Waits for several I/Os. Admit each, with sf_io_group_done() and the group as its owner. */
struct sf_io_group {
    struct sf_monitor monitor;
    size_t pending;
    struct sf_error error;
};

void sf_io_group_open(struct sf_io_group *group);
/* False once one has failed. */
bool sf_io_group_admit(struct sf_io_group *group);
void sf_io_group_done(struct sf_io *io, sf_status status);
sf_status sf_io_group_close(struct sf_io_group *group);

/* Submits `io` to `target` and waits for it. */
sf_status sf_io_run(void (*submit)(void *target, struct sf_io *io), void *target, struct sf_io io);

/* The parts that one I/O is cut into. The whole is done when the last of them is. */
struct sf_io_parts {
    struct sf_io *whole;
    /* May be NULL. It has the last word on the status, before the whole's done(). */
    sf_status (*conclude)(struct sf_io_parts *parts, sf_status status);
    void *context;

    pthread_mutex_t lock;
    size_t count, pending;
    struct sf_error error;
    struct sf_io all[];
};

/* Makes room for `most` parts. After a failure it has completed `whole`, and returns NULL. */
struct sf_io_parts *sf_io_split(struct sf_io *whole, size_t most);

/* The next part, to be submitted: `size` bytes from `skip` into the whole, going to `offset`. */
struct sf_io *sf_io_next_part(struct sf_io_parts *parts, size_t skip, size_t size, uint64_t offset);

/* After the last part is submitted. `parts` is freed once all are done. */
void sf_io_join(struct sf_io_parts *parts);

/* Zeroed and aligned for I/O; free() it. */
uint8_t *sf_allocate_for_io(size_t size);
