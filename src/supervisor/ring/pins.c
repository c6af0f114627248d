/* Reads the ranks' offers, and moves the pins in their entries. */
#include "supervisor/ring/pins.h"

/* By a rank's second image, every rank has had its first. */
enum { SEQUENCE_THAT_MOVES_ON = 2 };

static bool is_of(const struct sf_rank_entry *entry, uint32_t nonce)
{
    return nonce != 0 && entry->protection.nonce == nonce;
}

static struct sf_rank_entry *first_of(const struct sf_shm *shm, uint32_t nonce)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        if (is_of(&shm->header->entries[i], nonce))
            return &shm->header->entries[i];
    return NULL;
}

static uint32_t newest_of(const struct sf_ring_entry *protection)
{
    uint32_t newest = 0;
    for (size_t i = 0; i < SF_IMAGES; i++) {
        uint64_t serial = protection->offered[i];
        if (serial >> 32 == protection->nonce)
            newest = (uint32_t)sf_max(newest, (uint32_t)serial);
    }
    return newest;
}

static bool offers(const struct sf_ring_entry *protection, uint64_t serial)
{
    bool found = false;
    for (size_t i = 0; i < SF_IMAGES; i++)
        found |= protection->offered[i] == serial;
    return found;
}

uint32_t sf_pins_newest(const struct sf_shm *shm, uint32_t nonce)
{
    uint32_t newest = 0;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        if (is_of(&shm->header->entries[i], nonce))
            newest = (uint32_t)sf_max(newest, newest_of(&shm->header->entries[i].protection));
    return newest;
}

struct sf_readiness sf_pins_hold(struct sf_shm *shm, uint64_t serial)
{
    uint32_t nonce = (uint32_t)(serial >> 32), sequence = (uint32_t)serial, offering = 0;
    struct sf_readiness found = {0};
    const struct sf_rank_entry *first = first_of(shm, nonce);
    for (size_t i = 0; first && i < SF_RANK_ENTRIES; i++) {
        struct sf_rank_entry *entry = &shm->header->entries[i];
        struct sf_ring_entry *protection = &entry->protection;
        if (!sf_entries_share_run(entry, first))
            continue;
        protection->pinned[SF_IN_TRANSIT] = is_of(entry, nonce) ? serial : 0;
        if (!is_of(entry, nonce))
            continue;
        /* The newest is read first, or an image that came in between would look like a miss. */
        uint32_t newest = newest_of(protection);
        bool offered = offers(protection, serial);
        uint32_t milestone = protection->milestone;
        offering += offered && (milestone == 0 || milestone > sequence);
        found.missed |= !offered && newest > sequence;
        found.newest = (uint32_t)sf_max(found.newest, newest);
    }
    found.ready = first && offering == first->protection.ranks_here;
    return found;
}

const struct sf_rank_entry *sf_pins_open_entry(const struct sf_shm *shm, uint32_t nonce)
{
    const struct sf_rank_entry *entry = first_of(shm, nonce);
    return entry && entry->pid != 0 ? entry : NULL;
}

uint64_t sf_pins_protected(const struct sf_shm *shm, uint32_t nonce)
{
    const struct sf_rank_entry *entry = first_of(shm, nonce);
    return entry ? entry->protection.pinned[SF_PROTECTED] : 0;
}

/* Former ranks have kept only their pinned images. */
static void release_former_ranks(struct sf_shm *shm, const struct sf_rank_entry *entry,
                                 uint32_t attempt)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        const struct sf_rank_entry *other = &shm->header->entries[i];
        if (other->slot_bytes > 0 && other->attempt < attempt && sf_entries_share_run(other, entry))
            sf_shm_free_if_absent(shm, i);
    }
}

/* Returns whether that serial was the entry's one in transit. */
static bool protect(struct sf_ring_entry *protection, uint64_t serial)
{
    if (protection->pinned[SF_IN_TRANSIT] != serial)
        return false;
    protection->pinned[SF_PROTECTED] = serial;
    protection->pinned[SF_IN_TRANSIT] = 0;
    return true;
}

void sf_pins_promote(struct sf_shm *shm, struct sf_id id)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        struct sf_rank_entry *entry = &shm->header->entries[i];
        struct sf_ring_entry *protection = &entry->protection;
        if (!protect(protection, sf_serial_of(id)))
            continue;
        protection->step = is_of(entry, id.nonce) || entry->step >= id.step ? id.step : -1;
        release_former_ranks(shm, entry, id.attempt);
    }
}

void sf_pins_note_copying(struct sf_shm *shm, bool copying)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        struct sf_ring_entry *protection = &shm->header->entries[i].protection;
        if (shm->header->entries[i].used && protection->copies % 2 != copying)
            protection->copies++;
    }
}

void sf_pins_doubt(struct sf_shm *shm)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        shm->header->entries[i].protection.step = -1;
}

/* The copy was whole, although this machine never heard so. */
static void follow_origin(struct sf_shm *shm, uint64_t origin)
{
    for (size_t i = 0; origin != 0 && i < SF_RANK_ENTRIES; i++)
        protect(&shm->header->entries[i].protection, origin);
}

static bool has_moved_on(const struct sf_shm *shm, const struct sf_rank_entry *entry)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        const struct sf_rank_entry *other = &shm->header->entries[i];
        if (other->pid != 0 && sf_entries_share_run(other, entry) &&
            newest_of(&other->protection) < SEQUENCE_THAT_MOVES_ON)
            return false;
    }
    return true;
}

void sf_pins_tend(struct sf_shm *shm, bool ring_works)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        struct sf_rank_entry *entry = &shm->header->entries[i];
        if (entry->pid == 0)
            continue;
        if (entry->resumed_from == SF_FROM_PEER)
            follow_origin(shm, entry->protection.origin);
        if ((ring_works && entry->protection.role == SF_IN_RING) || !has_moved_on(shm, entry))
            continue;
        sf_unpin(&entry->protection);
        release_former_ranks(shm, entry, entry->attempt);
    }
}
