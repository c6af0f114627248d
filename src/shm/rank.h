/* A checkpointer's entry in the supervisor's shared memory. The job writes to its entry only
 * through these functions. */
#pragma once

#include "shm/shm.h"

struct sf_shm_rank {
    struct sf_shm shm;                 /* its header is NULL if the job has no supervisor */
    const struct sf_rank_entry *entry; /* never NULL: with no supervisor it is `unshared` */
    size_t number;
    bool restarted;        /* an earlier start of the job had this entry */
    uint64_t memory_every; /* as in the header; 0 with no supervisor */
    bool starved;          /* after repeated OOM kills, staging memory must be small */
    double ready_at;       /* when it was opened, or last restored */
    struct sf_rank_entry unshared;
    struct sf_ledger own_ledger; /* for a job with no supervisor */
};

/* Takes an entry, unless `location` is NULL. After a failure, the job goes on as if it had no
 * supervisor. */
sf_status sf_shm_rank_open(struct sf_shm_rank *rank, const char *location, uint32_t number,
                           const struct sf_options *options);
void sf_shm_rank_close(struct sf_shm_rank *rank);

/* Counts the time up to a step in the job's ledger. Snapshots took `held_seconds` of it. */
void sf_shm_count_step(struct sf_shm_rank *rank, int64_t step, double held_seconds);
struct sf_goodput sf_shm_goodput(const struct sf_shm_rank *rank);

/* Each sets the fields of struct sf_rank_entry that it names. */
void sf_shm_note_step(struct sf_shm_rank *rank, int64_t step);
void sf_shm_note_resume(struct sf_shm_rank *rank, struct sf_id origin,
                        enum sf_source_of_restore source);
void sf_shm_note_waiting(struct sf_shm_rank *rank, bool waiting);
void sf_shm_note_writing(struct sf_shm_rank *rank, bool writing);
void sf_shm_note_stopped_by(struct sf_shm_rank *rank, int signal_number, bool saved);
void sf_shm_note_failure(struct sf_shm_rank *rank);
void sf_shm_note_superseded(struct sf_shm_rank *rank);
void sf_shm_note_claim(struct sf_shm_rank *rank, uint32_t attempt);
void sf_shm_note_attempt(struct sf_shm_rank *rank, struct sf_id id);
void sf_shm_note_fresh_attempt(struct sf_shm_rank *rank, uint32_t attempt);
void sf_shm_note_arena(struct sf_shm_rank *rank, uint64_t slot_bytes, uint64_t arena_bytes);

/* Its half of this is the rank's to write. */
struct sf_ring_entry *sf_shm_protection(struct sf_shm_rank *rank);

/* Lets the supervisor copy a whole image. */
void sf_shm_offer_image(struct sf_shm_rank *rank, size_t image, struct sf_id id);

/* Takes that offer back, before the image is overwritten. False if it has just been pinned. */
bool sf_shm_withdraw_image(struct sf_shm_rank *rank, size_t image);
