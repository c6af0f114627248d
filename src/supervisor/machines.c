/* Holds the meetings, and reads the peers' facts in terms of the present try. */
#include "supervisor/machines.h"

#include "base/system.h"

void sf_machines_meet(struct sf_machines *self, struct sf_shm *shm,
                      struct sf_invitation *invitation)
{
    struct sf_peers *peers = NULL, *former = self->peers;
    sf_status status = sf_peers_meet(invitation, &peers);
    sf_shm_answer(shm, invitation, status);
    *self = (struct sf_machines){.peers = peers, .rank = invitation->rank, .try = 1};
    sf_peers_leave(former, true);
}

void sf_machines_look(struct sf_machines *self, struct sf_shm *shm)
{
    uint64_t losses = self->heard.of[SF_LOSSES];
    self->heard = sf_peers_heard(self->peers);
    if (self->heard.of[SF_LOSSES] == losses)
        return;
    self->lost = true;
    self->lost_at = self->lost_at > 0 ? self->lost_at : sf_now_seconds();
    self->lost_rank = (uint32_t)self->heard.of[SF_LOSSES];
    /* A machine that was only cut off comes back under its old name. */
    shm->header->meeting.roster = 0;
}

void sf_machines_begin_try(struct sf_machines *self)
{
    self->try++;
    self->lost = false;
}

void sf_machines_tell(struct sf_machines *self, enum sf_fact fact, uint64_t value)
{
    value = fact <= SF_DELAY_MS ? sf_fact_pair(self->try, (uint32_t)value) : value;
    if (value <= self->own.of[fact])
        return;
    self->own.of[fact] = value;
    sf_peers_tell(self->peers, &self->own);
}

int64_t sf_machines_heard(const struct sf_machines *self, enum sf_fact fact)
{
    uint64_t value = self->heard.of[fact];
    return value >> 32 >= self->try ? (int64_t)(uint32_t)value : -1;
}
