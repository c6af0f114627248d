/*
 * An offer tells the machine before which chunks it need not send: those that this machine has in
 * its own images of the same snapshot, and those of its previous copy. It is a record in the served
 * memory, and also shows that this machine is ready for the copy.
 *
 *   text: the previous copy's commit name; u64 count, then each by rising key:
 *       digest key, u32 rank, u64 offset
 */
#pragma once

#include "store/name.h"
#include "volume/index.h"

/* The parts of a data file's name that the served memory gives to its own records. */
enum { SF_LOANS_PART = 1, SF_OFFER_PART };

#define SF_IN_PREVIOUS_COPY UINT32_MAX

struct sf_offered_chunk {
    struct sf_digest key;
    uint64_t offset;
    uint32_t rank; /* whose image has it at that offset; or SF_IN_PREVIOUS_COPY */
};

/* Zeroed, it is empty. The caller frees `chunks`, after a failure too. */
struct sf_offer {
    struct sf_id previous;
    struct sf_offered_chunk *chunks;
    size_t count, capacity;
};

/* Each adds one chunk of a rank's index. A copy's chunk serves only in the very same place. */
sf_status sf_offer_from_image(struct sf_offer *offer, uint32_t rank, const struct sf_chunk *chunk);
sf_status sf_offer_from_copy(struct sf_offer *offer, uint32_t rank, const struct sf_index *index,
                             size_t number);

sf_status sf_offer_write(struct sf_volume *volume, struct sf_id id, struct sf_offer *offer);
sf_status sf_offer_read(struct sf_volume *volume, struct sf_id id, struct sf_offer *offer);

/* What can stand in for that chunk of the rank's data, or NULL. */
const struct sf_offered_chunk *sf_offer_find(const struct sf_offer *offer, uint32_t rank,
                                             const struct sf_index *index, size_t number);

/* With the padding after it. */
static inline uint64_t sf_padded_bytes(const struct sf_index *index, size_t number)
{
    return index->chunks[number].stored_bytes + sf_index_padding(index, number);
}
