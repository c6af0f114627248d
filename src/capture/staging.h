/*
 * Staging memory: equal slots, made in the background until they hold the state or meet the limit.
 * In the arena of the supervisor's shared memory they are numbered, and images hold on to them. The
 * caller of every function holds `monitor`.
 */
#pragma once

#include "base/memory.h"
#include "base/system.h"
#include "device/region.h"

struct sf_slot {
    struct sf_region buffer;
    struct sf_slot *next;

    /*
     * What the slot was last checked to hold, so that a chunk that is still there need not cross
     * PCIe again. Whoever has taken the slot owns these.
     */
    size_t block;    /* its number, plus one; 0 for none */
    uint64_t *marks; /* for each of its chunks, sf_chunk_mark() or 0 */
    size_t mark_count;

    /* These are used only in an arena. */
    uint64_t place;     /* in its file */
    const void *holder; /* or NULL */
    bool made;          /* or being made; a slot that an earlier process filled is not */
};

/* Where in a file the slots lie, one after another. */
struct sf_arena {
    int fd;
    uint64_t start;
    size_t images; /* that the slots should be enough for; 0 outside an arena */
};

struct sf_staging {
    struct sf_monitor *monitor;
    uint64_t limit_bytes; /* or SF_AUTO */
    struct sf_neighbours neighbours;
    size_t slot_bytes;
    struct sf_device *pin_for;
    struct sf_slot *free;
    size_t count, being_made, wanted;

    struct sf_arena arena;
    struct sf_slot **numbered;
    size_t numbered_count, numbered_capacity;
    size_t needed;            /* by the images that there are, and the one under way */
    struct sf_error shortage; /* the failure that kept it from making more than those */
};

/*
 * Sets how many slots to make. All must be free or held. Outside an arena, it drops those that no
 * longer fit.
 */
sf_status sf_staging_aim(struct sf_staging *staging, size_t slot_bytes, size_t wanted,
                         struct sf_device *pin_for);

/* Drops all slots, held or not, and makes the next ones in `arena`. */
void sf_staging_move(struct sf_staging *staging, struct sf_arena arena, size_t slot_bytes);

/* Holds a slot that an earlier process filled. Call it only between a move and the first aim. */
sf_status sf_staging_inherit(struct sf_staging *staging, size_t number, const void *holder);

/* Frees the slots that `holder` has. */
void sf_staging_release(struct sf_staging *staging, const void *holder);

/*
 * Fails with SF_NO_MEMORY, and the figures, if so little host memory is left that the program may
 * soon need what the slots hold. It releases the lock meanwhile.
 */
sf_status sf_staging_check_pressure(struct sf_staging *staging);

static inline bool sf_staging_wants_more(const struct sf_staging *staging)
{
    return staging->count + staging->being_made < staging->wanted;
}

/* Whether a snapshot that began now would have to wait for slots to be made. */
static inline bool sf_staging_is_growing(const struct sf_staging *staging)
{
    return staging->count <
           (staging->arena.images > 0 ? sf_min(staging->needed, staging->wanted) : staging->wanted);
}

/* Makes one slot, or lowers the aim, with the lock released. Fails only if too few can be had. */
sf_status sf_staging_grow(struct sf_staging *staging);

/* Takes the slot that last held this block, if it can. The caller checks that one is free. */
struct sf_slot *sf_staging_take(struct sf_staging *staging, size_t block);
void sf_staging_give(struct sf_staging *staging, struct sf_slot *slot);
