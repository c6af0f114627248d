/* What a checkpointer tells its supervisor. */
#include "shm/rank.h"

#include "base/system.h"

#include <signal.h>

static struct sf_rank_entry *entry_of(struct sf_shm_rank *self)
{
    return self->shm.header ? &self->shm.header->entries[self->number] : &self->unshared;
}

sf_status sf_shm_rank_open(struct sf_shm_rank *self, const char *location, uint32_t rank,
                           const struct sf_options *options)
{
    sf_status status = location ? sf_shm_open(&self->shm) : SF_OK;
    if (self->shm.header)
        status = sf_shm_take_entry(&self->shm, location, rank, &self->number, &self->restarted);
    if (status != SF_OK)
        sf_shm_close(&self->shm);
    self->entry = entry_of(self);
    self->unshared.protection.step = -1;
    self->ready_at = sf_now_seconds();
    self->own_ledger.counted_until = self->shm.header ? 0 : sf_process_started_at();
    entry_of(self)->copies = (uint32_t)options->copies;
    entry_of(self)->outage_seconds = options->outage_seconds;
    self->memory_every = self->shm.header ? self->shm.header->memory_every : 0;
    self->starved = self->shm.header && self->shm.header->oom_kills >= SF_OOM_KILLS_TO_STARVE;
    return status;
}

static void leave_ledger(struct sf_shm_rank *self)
{
    uint32_t own = (uint32_t)self->number + 1;
    if (self->shm.header)
        atomic_compare_exchange_strong(&self->shm.header->bookkeeper, &own, 0);
}

void sf_shm_rank_close(struct sf_shm_rank *self)
{
    leave_ledger(self);
    entry_of(self)->pid = 0;
    sf_shm_close(&self->shm);
}

/* NULL if another of the machine's checkpointers writes to it. */
static struct sf_ledger *take_ledger(struct sf_shm_rank *self)
{
    struct sf_shm_header *header = self->shm.header;
    uint32_t own = (uint32_t)self->number + 1, found = 0;
    if (!header)
        return &self->own_ledger;
    bool taken = atomic_compare_exchange_strong(&header->bookkeeper, &found, own);
    return taken || found == own ? &header->ledger : NULL;
}

static bool is_restart(const struct sf_shm_rank *self)
{
    return self->shm.header && self->shm.header->starts > 1;
}

void sf_shm_count_step(struct sf_shm_rank *self, int64_t step, double held_seconds)
{
    bool again = step <= self->entry->best_step;
    if (!again)
        entry_of(self)->best_step = step;
    struct sf_ledger *ledger = take_ledger(self);
    if (!ledger)
        return;
    double now = sf_now_seconds();
    sf_ledger_count(ledger, is_restart(self) ? SF_RESTARTS : SF_STARTUP, self->ready_at);
    sf_ledger_count(ledger, SF_SNAPSHOTS, sf_earlier(now, ledger->counted_until + held_seconds));
    sf_ledger_count(ledger, again ? SF_REDONE : SF_PROGRESS, now);
}

struct sf_goodput sf_shm_goodput(const struct sf_shm_rank *self)
{
    return sf_ledger_read(self->shm.header ? &self->shm.header->ledger : &self->own_ledger);
}

void sf_shm_note_step(struct sf_shm_rank *self, int64_t step)
{
    if (step > self->entry->step) {
        entry_of(self)->step = step;
        entry_of(self)->beats++;
    }
}

void sf_shm_note_resume(struct sf_shm_rank *self, struct sf_id origin,
                        enum sf_source_of_restore source)
{
    struct sf_rank_entry *entry = entry_of(self);
    /* A later restore, as of the best weights, is a part of the work. */
    if (entry->beats == 0)
        self->ready_at = sf_now_seconds();
    /* The try may have no step left to make. */
    struct sf_ledger *ledger = is_restart(self) ? take_ledger(self) : NULL;
    if (ledger) {
        sf_ledger_count(ledger, SF_RESTARTS, self->ready_at);
        leave_ledger(self);
    }
    entry->protection.nonce = 0;
    entry->protection.origin = sf_serial_of(origin);
    if (entry->protection.step > origin.step)
        entry->protection.step = -1;
    entry->resumed_from = (uint8_t)source;
    if (source == SF_FROM_STORE && entry->attempt == 0)
        entry->started_at = sf_now_seconds();
    entry->resumed_step = entry->step = origin.step;
}

void sf_shm_note_waiting(struct sf_shm_rank *self, bool waiting)
{
    entry_of(self)->waiting += waiting ? 1 : -1;
}

void sf_shm_note_writing(struct sf_shm_rank *self, bool writing)
{
    entry_of(self)->writing = writing;
    if (!writing)
        entry_of(self)->protection.milestone = 0;
}

void sf_shm_note_stopped_by(struct sf_shm_rank *self, int signal_number, bool saved)
{
    if (!saved)
        entry_of(self)->stop_failed = true;
    entry_of(self)->stopped_by = signal_number;
}

void sf_shm_note_failure(struct sf_shm_rank *self)
{
    entry_of(self)->failed_pid = getpid();
}

void sf_shm_note_superseded(struct sf_shm_rank *self)
{
    entry_of(self)->superseded = true;
}

void sf_shm_note_claim(struct sf_shm_rank *self, uint32_t attempt)
{
    entry_of(self)->claimed = attempt;
}

void sf_shm_note_attempt(struct sf_shm_rank *self, struct sf_id id)
{
    entry_of(self)->attempt = id.attempt;
    entry_of(self)->protection.nonce = id.nonce;
}

void sf_shm_note_fresh_attempt(struct sf_shm_rank *self, uint32_t attempt)
{
    entry_of(self)->fresh_attempt = attempt;
}

void sf_shm_note_arena(struct sf_shm_rank *self, uint64_t slot_bytes, uint64_t arena_bytes)
{
    entry_of(self)->slot_bytes = slot_bytes;
    entry_of(self)->arena_bytes = sf_max(self->entry->arena_bytes, arena_bytes);
}

struct sf_ring_entry *sf_shm_protection(struct sf_shm_rank *self)
{
    return &entry_of(self)->protection;
}

void sf_shm_offer_image(struct sf_shm_rank *self, size_t image, struct sf_id id)
{
    struct sf_ring_entry *protection = sf_shm_protection(self);
    protection->offered[image] = sf_serial_of(id);
    /* The supervisor sleeps until it has news of a child. */
    if (protection->role == SF_IN_RING)
        kill(self->shm.supervisor, SIGCHLD);
}

/* The supervisor pins first and then looks for the offer, so one of the two sees the other. */
bool sf_shm_withdraw_image(struct sf_shm_rank *self, size_t image)
{
    struct sf_ring_entry *protection = sf_shm_protection(self);
    uint64_t serial = atomic_exchange(&protection->offered[image], 0);
    bool pinned = protection->role == SF_IN_RING && sf_is_pinned(protection, serial);
    if (pinned)
        protection->offered[image] = serial;
    return !pinned;
}
