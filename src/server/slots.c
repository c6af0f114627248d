/* Lends the pool's slots to transfers. */
#include "server/slots.h"

#include "base/system.h"
#include "net/wire.h"

#define LOOK_UP_SECONDS 0.5

struct sf_slot_waiter {
    const struct sf_credential *credential;
    bool small;
    struct sf_slot_waiter *next;
    struct sf_server_slot *slot;
    /* Each waiter has its own monitor, so that a free slot wakes one thread and not thousands. */
    struct sf_monitor monitor;
};

sf_status sf_slots_open(struct sf_slots *slots, size_t count, size_t share)
{
    *slots = (struct sf_slots){.lock = PTHREAD_MUTEX_INITIALIZER,
                               .all = sf_allocate(count, sizeof *slots->all),
                               .count = count,
                               .share = share};
    return slots->all ? SF_OK : sf_fail_memory();
}

void sf_slots_close(struct sf_slots *slots)
{
    for (size_t i = 0; slots->all && i < slots->count; i++) {
        sf_region_close(&slots->all[i].region);
        sf_region_close(&slots->all[i].ciphertext);
    }
    free(slots->all);
}

/*
 * Prefers a slot that the credential has used, which is registered already; then a new one; then
 * another's.
 */
static struct sf_server_slot *free_slot_for(const struct sf_slots *slots,
                                            const struct sf_credential *credential)
{
    struct sf_server_slot *best = NULL;
    for (struct sf_server_slot *slot = slots->all; slot < slots->all + slots->count; slot++) {
        if (slot->taken)
            continue;
        if (slot->credential == credential)
            return slot;
        if (!best || (best->credential && !slot->credential))
            best = slot;
    }
    return best;
}

static struct sf_slot_waiter **most_deserving(struct sf_slots *slots)
{
    struct sf_slot_waiter **best = NULL;
    size_t least = 2 * slots->share;
    for (struct sf_slot_waiter **link = &slots->first; *link; link = &(*link)->next) {
        size_t rank = 2 * (*link)->credential->tenant->slots + !(*link)->small;
        if (rank < least) {
            best = link;
            least = rank;
        }
    }
    return best;
}

static void hand_out(struct sf_slots *slots)
{
    for (struct sf_slot_waiter **link;
         slots->taken < slots->count && (link = most_deserving(slots));) {
        struct sf_slot_waiter *waiter = *link;
        struct sf_server_slot *slot = free_slot_for(slots, waiter->credential);
        *link = waiter->next;
        slot->taken = true;
        slots->taken++;
        slots->waiting--;
        waiter->credential->tenant->waiting--;
        waiter->credential->tenant->slots++;
        sf_lock(&waiter->monitor);
        waiter->slot = slot;
        sf_notify_and_unlock(&waiter->monitor);
    }
}

static struct sf_slot_waiter **link_to(struct sf_slots *slots, const struct sf_slot_waiter *waiter)
{
    struct sf_slot_waiter **link = &slots->first;
    while (*link != waiter)
        link = &(*link)->next;
    return link;
}

static struct sf_server_slot *wait_in_line(struct sf_slots *slots, struct sf_slot_waiter *waiter,
                                           const atomic_bool *abandoned)
{
    pthread_mutex_lock(&slots->lock);
    *link_to(slots, NULL) = waiter;
    slots->waiting++;
    waiter->credential->tenant->waiting++;
    hand_out(slots);
    pthread_mutex_unlock(&slots->lock);

    sf_lock(&waiter->monitor);
    while (!waiter->slot && !atomic_load(abandoned))
        sf_await_until(&waiter->monitor, sf_now_seconds() + LOOK_UP_SECONDS);
    sf_unlock(&waiter->monitor);

    pthread_mutex_lock(&slots->lock);
    if (!waiter->slot) {
        *link_to(slots, waiter) = waiter->next;
        slots->waiting--;
        waiter->credential->tenant->waiting--;
    }
    pthread_mutex_unlock(&slots->lock);
    return waiter->slot;
}

sf_status sf_slots_take(struct sf_slots *slots, const struct sf_credential *credential, bool small,
                        const atomic_bool *abandoned, struct sf_server_slot **taken)
{
    struct sf_slot_waiter waiter = {.credential = credential, .small = small};
    sf_monitor_init(&waiter.monitor);
    struct sf_server_slot *slot = wait_in_line(slots, &waiter, abandoned);
    sf_monitor_destroy(&waiter.monitor);
    if (!slot)
        return sf_fail(SF_UNREACHABLE, "the connection was closed");

    if (slot->region.data && slot->credential != credential) {
        sf_region_detach(&slot->region);
        sf_region_detach(&slot->ciphertext);
        memset(slot->region.data, 0, slot->region.size);
    }
    slot->credential = credential;
    sf_status status =
        slot->region.data ? SF_OK : sf_region_open_host(&slot->region, SF_SLOT_BYTES, NULL);
    if (status == SF_OK)
        *taken = slot;
    else
        sf_slots_give(slots, slot);
    return status;
}

void sf_slots_give(struct sf_slots *slots, struct sf_server_slot *slot)
{
    pthread_mutex_lock(&slots->lock);
    slot->taken = false;
    slot->credential->tenant->slots--;
    slots->taken--;
    hand_out(slots);
    pthread_mutex_unlock(&slots->lock);
}

bool sf_slots_are_crowded(struct sf_slots *slots, const struct sf_tenant *tenant)
{
    pthread_mutex_lock(&slots->lock);
    bool crowded = tenant->waiting > 0;
    pthread_mutex_unlock(&slots->lock);
    return crowded;
}
