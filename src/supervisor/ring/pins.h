/* Which of a machine's images are on offer, and which are pinned. An attempt is known by its nonce.
 */
#pragma once

#include "shm/shm.h"

struct sf_readiness {
    uint32_t newest; /* the highest sequence that any rank here offers, or 0 */
    bool ready;      /* all offer the one that was asked about, and no milestone comes before it */
    bool missed;     /* one has gone past it */
};

/* Pins the snapshot as the one in transit, in place of any other of its run. */
struct sf_readiness sf_pins_hold(struct sf_shm *shm, uint64_t serial);

/* The highest sequence on offer, or 0. */
uint32_t sf_pins_newest(const struct sf_shm *shm, uint32_t nonce);

/* An entry of that attempt whose checkpointer is open, or NULL. */
const struct sf_rank_entry *sf_pins_open_entry(const struct sf_shm *shm, uint32_t nonce);

/* The serial that protects that attempt's run, or 0. */
uint64_t sf_pins_protected(const struct sf_shm *shm, uint32_t nonce);

/* The snapshot in transit is on two machines now, and the older ones of its run may go. */
void sf_pins_promote(struct sf_shm *shm, struct sf_id id);

/* Counts the start or the end of a copy, for the ranks that time their steps. */
void sf_pins_note_copying(struct sf_shm *shm, bool copying);

/* After a machine may have gone, the pinned snapshots stay, and no longer count as protected. */
void sf_pins_doubt(struct sf_shm *shm);

/* Follows what the ranks have resumed from, and unpins what they have left behind for good. */
void sf_pins_tend(struct sf_shm *shm, bool ring_works);
