/*
 * What a rank and its supervisor tell each other about copies on the next machine. A snapshot is
 * protected once each of its parts is on two machines.
 */
#pragma once

#include "store/name.h"

/*
 * A rank has an image to fill, the newest whole one, and one for the store's writer to read. In a
 * ring it pins two, and so has a fourth.
 */
enum { SF_IMAGES = 4, SF_IMAGES_ALONE = 3 };

enum sf_pin { SF_PROTECTED, SF_IN_TRANSIT, SF_PINS };
enum sf_ring_role { SF_NO_RING, SF_IN_RING, SF_TOO_SMALL_FOR_RING };

/* A serial names a snapshot in one word, on all machines. 0 stands for none. */
static inline uint64_t sf_serial(uint32_t nonce, uint32_t sequence)
{
    return (uint64_t)nonce << 32 | sequence;
}

static inline uint64_t sf_serial_of(struct sf_id id)
{
    return sf_serial(id.nonce, id.sequence);
}

struct sf_ring_entry {
    /* The rank writes these. */
    _Atomic uint32_t role, ranks_here;
    _Atomic uint32_t nonce;              /* of its attempt; 0 until it has one */
    _Atomic uint32_t milestone;          /* the sequence of one that is yet to be stored, or 0 */
    _Atomic uint64_t origin;             /* the serial that it resumed from */
    _Atomic uint64_t offered[SF_IMAGES]; /* the serials of the whole images that may be copied */
    _Atomic uint64_t room_bytes;         /* of its budget, for the copies that this machine holds */
    _Atomic uint64_t lacking_bytes;      /* by which its budget is too small, or 0 */
    _Atomic double rest_seconds;         /* between two copies, to keep them within the overhead */

    /* The supervisor writes these. */
    _Atomic uint64_t pinned[SF_PINS]; /* serials whose images and copies stay */
    _Atomic int64_t step;             /* the protected one; -1 if a machine of it may have gone */
    _Atomic uint32_t copies;          /* counts starts and ends, so it is odd during a copy */
};

static inline bool sf_is_pinned(const struct sf_ring_entry *protection, uint64_t serial)
{
    return serial != 0 && (protection->pinned[SF_PROTECTED] == serial ||
                           protection->pinned[SF_IN_TRANSIT] == serial);
}

static inline void sf_unpin(struct sf_ring_entry *protection)
{
    protection->step = -1;
    protection->pinned[SF_PROTECTED] = protection->pinned[SF_IN_TRANSIT] = 0;
}
