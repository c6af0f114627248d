/*
 * The copies that a machine holds for the one before it, in a memory volume. A copy's data file is
 * sparse. It shares its unchanged pages with the previous copy, and for what is replicated it has
 * loans: places in this machine's own images of the same snapshot.
 */
#pragma once

#include "shm/view.h"
#include "volume/index.h"

struct sf_loan {
    uint64_t offset, size, padded_size; /* in the copy */
    uint64_t lender_offset, lender_rank;
};

/* By rising offset. The caller frees `all`. */
struct sf_loans {
    struct sf_loan *all;
    size_t count;
};

/* Writes the offer for a snapshot. `previous` is the serial of a copy that will stay, or 0. */
sf_status sf_copies_offer(struct sf_volume *copies, struct sf_view *view, struct sf_id id,
                          uint64_t previous);

/* Before a data file is sealed, finds what the sender has left out of it. */
sf_status sf_copy_complete(struct sf_segment *data);

sf_status sf_loans_read(struct sf_volume *copies, struct sf_name data, struct sf_loans *loans);

/* Lays the loans over the bytes that were read from the data file of snapshot `id`. */
sf_status sf_loans_fill(const struct sf_loans *loans, const struct sf_view *view, struct sf_id id,
                        const struct sf_io *io);

/* Removes the copies that no entry has pinned. */
sf_status sf_copies_prune(struct sf_volume *copies, const struct sf_shm *shm);

/* Reads the index of a data file. The caller frees index->chunks. */
sf_status sf_read_index_of(struct sf_volume *volume, const struct sf_name *data,
                           struct sf_index *index);
