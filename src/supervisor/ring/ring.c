/* Starts the server of a supervisor's memory, and runs the rounds of copies. */
#include "supervisor/ring/ring.h"

#include "base/memory.h"
#include "shm/peer_memory.h"
#include "supervisor/ring/copies.h"
#include "supervisor/ring/pins.h"
#include "volume/memory/memory.h"

#define POOL_BYTES (32 * SF_SLOT_BYTES)
/* A failed copy is mostly the first sign of a lost machine, which is reported as that. */
#define UNREPORTED_SECONDS 10.0
#define LONGEST_RETRY_SECONDS 30.0
/* The link lags once this many rounds in a row have each outlasted this many images. */
enum { LAGGING_ROUNDS = 3, LAGGING_IMAGES = 3 };
enum { MISSES_BEFORE_LEAD = 2, MOST_LEAD_BITS = 10, SHARE_FOR_POOL = 16 };

static sf_status serve(struct sf_ring *self, struct sf_shm *shm,
                       const struct sf_invitation *invitation, const struct sf_key *key)
{
    struct sf_short_text host = sf_address_text(&invitation->server);
    struct sf_server_options options = SF_SERVER_OPTIONS_DEFAULT;
    if (!self->served)
        SF_TRY(sf_served_open(shm, &self->served));
    options.listen = host.text;
    options.memory = &self->served->volume;
    options.key = key;
    options.pool_bytes =
        sf_max(sf_min(POOL_BYTES, sf_memory_available() / SHARE_FOR_POOL), 2 * SF_SLOT_BYTES);
    SF_TRY(sf_server_start(&options, &self->server));
    shm->header->meeting.ring.own = sf_server_facts(self->server)->address;
    return SF_OK;
}

static void stop_serving(struct sf_ring *self)
{
    if (self->server)
        sf_server_stop(self->server);
    self->server = NULL;
}

void sf_ring_join(struct sf_ring *self, struct sf_shm *shm, const struct sf_invitation *invitation,
                  bool serves)
{
    struct sf_key key;
    self->sender.cancelled = true;
    self->round = (struct sf_round_of_copies){0};
    self->told_protected = false;
    self->trouble.status = SF_OK;
    shm->header->meeting.ring = (struct sf_ring_place){0};
    sf_pins_doubt(shm);
    stop_serving(self);
    sf_status status = sf_key_of_secret("ring", invitation->secret, &key);
    if (status == SF_OK)
        status = sf_peer_memory_set_key(shm, &key);
    if (status == SF_OK && serves)
        status = serve(self, shm, invitation, &key);
    sf_error_keep(&self->trouble, sf_in_context(status, "this machine cannot serve its memory"));
    explicit_bzero(&key, sizeof key);
}

/* ---- A round ---- */

static uint64_t serial_of(const struct sf_round_of_copies *round)
{
    return sf_serial(round->nonce, (uint32_t)round->wanted);
}

/* The hub hears only the others. */
static struct sf_facts facts_of_all(const struct sf_machines *machines)
{
    return sf_facts_merge(machines->heard, &machines->own);
}

static void note_failure(struct sf_ring *self, const struct sf_shm *shm,
                         struct sf_machines *machines)
{
    struct sf_round_of_copies *round = &self->round;
    double now = sf_now_seconds();
    bool full = self->sender.error.status == SF_NO_SPACE;
    round->failing_since = round->failing_since > 0 ? round->failing_since : now;
    round->retry_at = now + sf_earlier(0.1 + (now - round->failing_since), LONGEST_RETRY_SECONDS);
    if (full)
        sf_machines_tell(machines, SF_UNPROTECTED, machines->rank);
    if (!full && now - round->failing_since < UNREPORTED_SECONDS)
        return;
    sf_status status = sf_error_raise(&self->sender.error);
    sf_error_prefix("the copy to the machine of rank %" PRIu32 " failed",
                    shm->header->meeting.ring.next_rank);
    sf_error_append(full ? ". Raise staging_bytes, or the job's memory"
                         : ". Open the firewall between the machines");
    sf_error_keep(&self->trouble, status);
}

/* A job that has restarted meanwhile may have overwritten the images that were being read. */
static void collect_copy(struct sf_ring *self, struct sf_shm *shm, struct sf_machines *machines)
{
    if (!sf_sender_collect(&self->sender) || self->sender.cancelled ||
        !sf_pins_hold(shm, serial_of(&self->round)).ready)
        return;
    self->round.copied = self->sender.error.status == SF_OK;
    if (self->round.copied)
        sf_machines_tell(machines, SF_COPIED, self->round.wanted);
    else
        note_failure(self, shm, machines);
}

static bool conclude(struct sf_ring *self, struct sf_shm *shm, struct sf_machines *machines)
{
    struct sf_round_of_copies *round = &self->round;
    if (!round->copied || round->concluded)
        return false;
    if (machines->rank == 0 && facts_of_all(machines).of[SF_COPIED] == round->wanted)
        sf_machines_tell(machines, SF_COPY_PROTECTED, round->wanted);
    if (facts_of_all(machines).of[SF_COPY_PROTECTED] != round->wanted)
        return false;
    bool lags = sf_pins_newest(shm, round->nonce) > (uint32_t)round->wanted + LAGGING_IMAGES;
    self->lagging_rounds = lags ? self->lagging_rounds + 1 : 0;
    self->concluded_at = sf_now_seconds();
    self->trouble.status = SF_OK;
    sf_pins_promote(shm, self->sender.id);
    sf_pins_note_copying(shm, false);
    return round->concluded = true;
}

/* A number of steps that the user has set outranks the budget, for as long as the link keeps up. */
static bool has_rested(const struct sf_ring *self, const struct sf_shm *shm,
                       const struct sf_rank_entry *entry)
{
    bool budgeted = shm->header->memory_every == SF_AUTO || self->lagging_rounds >= LAGGING_ROUNDS;
    return !budgeted || sf_now_seconds() - self->concluded_at >= entry->protection.rest_seconds;
}

/* The job's runs take turns. */
static void begin_round(struct sf_ring *self, const struct sf_shm *shm,
                        struct sf_machines *machines)
{
    if (!self->round.concluded && sf_pins_open_entry(shm, self->round.nonce))
        return;
    for (size_t i = 1; i <= SF_RANK_ENTRIES; i++) {
        size_t number = (self->turn + i) % SF_RANK_ENTRIES;
        const struct sf_rank_entry *entry = &shm->header->entries[number];
        uint32_t nonce = entry->protection.nonce;
        if (entry->protection.role != SF_IN_RING || entry != sf_pins_open_entry(shm, nonce))
            continue;
        uint32_t newest = sf_pins_newest(shm, nonce);
        uint64_t protected = entry->protection.pinned[SF_PROTECTED];
        if (newest <= (protected >> 32 == nonce ? (uint32_t) protected : 0) ||
            !has_rested(self, shm, entry))
            continue;
        uint64_t round = (machines->own.of[SF_COPY_ATTEMPT] >> 32) + 1;
        sf_machines_tell(machines, SF_COPY_ATTEMPT, sf_fact_pair(round, nonce));
        sf_machines_tell(machines, SF_COPY_WANTED, sf_fact_pair(round, newest));
        self->turn = number;
        return;
    }
}

static void follow_wanted(struct sf_ring *self, const struct sf_machines *machines)
{
    struct sf_facts facts = facts_of_all(machines);
    uint64_t wanted = facts.of[SF_COPY_WANTED], attempt = facts.of[SF_COPY_ATTEMPT];
    if (wanted == self->round.wanted || wanted >> 32 != attempt >> 32)
        return;
    unsigned misses = wanted >> 32 == self->round.wanted >> 32 ? self->round.misses + 1 : 0;
    self->round = (struct sf_round_of_copies){wanted, (uint32_t)attempt, .misses = misses};
    self->sender.cancelled = true;
}

/* Where steps are quicker than the machines' messages, they aim at an image that is yet to come. */
static void want_later(struct sf_ring *self, struct sf_machines *machines, uint32_t newest)
{
    unsigned misses = self->round.misses;
    uint32_t lead =
        misses < MISSES_BEFORE_LEAD ? 0 : 1U << sf_min(misses - MISSES_BEFORE_LEAD, MOST_LEAD_BITS);
    sf_machines_tell(machines, SF_COPY_WANTED,
                     sf_fact_pair(self->round.wanted >> 32, newest + lead));
    follow_wanted(self, machines);
}

/* Returns whether the copy may start. */
static bool pin_wanted(struct sf_ring *self, struct sf_shm *shm, struct sf_machines *machines)
{
    follow_wanted(self, machines);
    if (self->round.wanted == 0 || self->round.copied)
        return false;
    struct sf_readiness found = sf_pins_hold(shm, serial_of(&self->round));
    if (!found.missed)
        return found.ready;
    want_later(self, machines, found.newest);
    return sf_pins_hold(shm, serial_of(&self->round)).ready;
}

/*
 * A copy may start after ranks have ended, and they still count then. Otherwise the machine before
 * would find no room, and the next try would go unprotected.
 */
static uint64_t room_for_copies(const struct sf_shm *shm, uint32_t nonce)
{
    uint64_t bytes = 0;
    bool between_tries = !sf_pins_open_entry(shm, nonce);
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        const struct sf_rank_entry *entry = &shm->header->entries[i];
        bool counts = between_tries || entry->protection.nonce == nonce || entry->pid != 0;
        bytes += counts && entry->slot_bytes > 0 ? entry->protection.room_bytes : 0;
    }
    return bytes;
}

static void start_copy(struct sf_ring *self, struct sf_shm *shm, struct sf_machines *machines)
{
    struct sf_sender *sender = &self->sender;
    if (sender->running || sf_now_seconds() < self->round.retry_at)
        return;
    sf_memory_volume_resize(self->served->copies, room_for_copies(shm, self->round.nonce));
    sender->served = self->served;
    sender->next = shm->header->meeting.ring.next;
    sender->serial = serial_of(&self->round);
    sender->previous = sf_pins_protected(shm, self->round.nonce);
    sf_pins_note_copying(shm, true);
    sf_status status = sf_sender_start(sender);
    if (status == SF_OK)
        return;
    sf_error_keep(&sender->error, status);
    note_failure(self, shm, machines);
}

/* ---- Memory ---- */

static void check_budgets(struct sf_ring *self, const struct sf_shm *shm,
                          struct sf_machines *machines)
{
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++) {
        const struct sf_rank_entry *entry = &shm->header->entries[i];
        uint64_t lacking = entry->protection.lacking_bytes;
        if (entry->protection.role != SF_TOO_SMALL_FOR_RING)
            continue;
        sf_machines_tell(machines, SF_UNPROTECTED, machines->rank);
        sf_error_keep(
            &self->trouble,
            lacking > 0
                ? sf_fail(SF_NO_MEMORY,
                          "rank %" PRIu32
                          " needs %s more for the copies. Raise staging_bytes, or the job's memory",
                          entry->rank, sf_format_bytes(lacking).text)
                : sf_fail(SF_NO_MEMORY, "rank %" PRIu32 " keeps no snapshots in memory",
                          entry->rank));
    }
}

static void prune_copies(struct sf_ring *self, struct sf_shm *shm)
{
    uint64_t pins = 0;
    for (size_t i = 0; i < SF_RANK_ENTRIES; i++)
        for (enum sf_pin pin = 0; pin < SF_PINS; pin++)
            pins = pins * 31 + shm->header->entries[i].protection.pinned[pin];
    if (pins != self->pins_seen && sf_copies_prune(self->served->copies, shm) == SF_OK)
        self->pins_seen = pins;
    shm->header->copy_bytes = sf_memory_volume_held_bytes(self->served->copies);
}

/* ---- For the supervisor ---- */

static bool tell_protected(struct sf_ring *self, const struct sf_shm *shm,
                           struct sf_run_event *event)
{
    const struct sf_rank_entry *entry = sf_pins_open_entry(shm, self->round.nonce);
    if (self->told_protected || !entry)
        return false;
    int64_t step = self->sender.id.step, latest = entry->step;
    *event = (struct sf_run_event){SF_RUN_PROTECTED,
                                   .step = step,
                                   .lost_steps = latest > step ? latest - step : 0,
                                   .machine = shm->header->meeting.ring.next_rank,
                                   .transport = self->sender.transport,
                                   .sent_bytes = self->sender.sent_bytes};
    self->told_unprotected = false;
    return self->told_protected = true;
}

static bool tell_unprotected(struct sf_ring *self, int64_t machine, struct sf_run_event *event)
{
    bool own = self->trouble.status != SF_OK;
    if (self->told_unprotected || (!own && machine < 0))
        return false;
    *event = (struct sf_run_event){SF_RUN_UNPROTECTED, .machine = (uint32_t)machine,
                                   .why_unprotected = own ? self->trouble.message : NULL};
    self->told_protected = false;
    return self->told_unprotected = true;
}

bool sf_ring_look(struct sf_ring *self, struct sf_shm *shm, struct sf_machines *machines,
                  struct sf_run_event *event)
{
    if (!self->server)
        return tell_unprotected(self, -1, event);
    check_budgets(self, shm, machines);
    uint64_t unprotected = facts_of_all(machines).of[SF_UNPROTECTED];
    int64_t too_small = unprotected >> 32 >= machines->try ? (int64_t)(uint32_t)unprotected : -1;
    bool turning = too_small < 0 && machines->peers && machines->lost_at == 0;
    collect_copy(self, shm, machines);
    bool told = conclude(self, shm, machines) && turning && tell_protected(self, shm, event);
    if (machines->lost_at > 0)
        sf_pins_doubt(shm);
    if (turning && machines->rank == 0)
        begin_round(self, shm, machines);
    bool ready = turning && pin_wanted(self, shm, machines);
    sf_pins_tend(shm, too_small < 0);
    /* The older copies make way before the machine before is offered the room. */
    prune_copies(self, shm);
    if (ready)
        start_copy(self, shm, machines);
    if (!turning)
        self->sender.cancelled = true;
    return told || (machines->lost_at == 0 && tell_unprotected(self, too_small, event));
}

bool sf_ring_previous_has(const struct sf_shm *shm, const struct sf_name *name)
{
    struct sf_volume *previous = NULL;
    const union sf_address *address = &shm->header->meeting.ring.previous;
    bool has = address->any.sa_family &&
               sf_peer_memory_open(shm, address, SF_TO_ASK, &previous) == SF_OK &&
               sf_volume_look_for(previous, sf_name_format(name).text) == SF_OK;
    sf_volume_close(previous);
    return has;
}

void sf_ring_close(struct sf_ring *self)
{
    self->sender.cancelled = true;
    stop_serving(self);
    sf_sender_close(&self->sender);
    sf_volume_close((struct sf_volume *)self->served);
}
