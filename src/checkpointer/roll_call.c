/*
 * The ranks' roll call, as a checkpointer opens. Rank 0 leaves a secret in the location, for the
 * owner only, and removes it once the others have read it. That shows that they share the location,
 * and gives their supervisors a key that has never crossed the ranks' own open channel.
 */
#include "base/log.h"
#include "checkpointer/checkpointer.h"
#include "volume/record.h"

#define LOOK_SECONDS 0.1
#define PATIENCE_SECONDS 10.0

/* A job that is running there takes the secret for a leftover, and may remove it too soon. */
enum { MOST_TRIES = 3 };

sf_status sf_await_sight(struct sf_checkpointer *self, const char *name, double patience_seconds)
{
    double since = sf_now_seconds();
    double deadline = since + sf_earlier(patience_seconds, self->timeout_seconds / 2);
    for (;;
         sf_sleep(sf_volume_pause_seconds(self->volume, LOOK_SECONDS, sf_now_seconds() - since))) {
        sf_status status = sf_volume_look_for(self->volume, name);
        if (status != SF_NOT_FOUND)
            return status;
        if (sf_now_seconds() > deadline)
            return sf_fail(
                SF_INVALID,
                "%s does not show what rank 0 wrote. Give all ranks one shared location. "
                "With only the machines' own drives, run `stillframe serve` on each, and "
                "name that ring of servers as sf://HOST1,HOST2/RUN. Or pass "
                "distributed=False for a run of each rank's own",
                self->volume->location);
    }
}

static sf_status write_secret(struct sf_volume *volume, const char *name, uint8_t *secret)
{
    SF_TRY(sf_random_secret(secret, SF_SECRET_BYTES));
    return sf_record_write(volume, name, secret, SF_SECRET_BYTES);
}

static sf_status read_secret(struct sf_checkpointer *self, const char *name, uint8_t *secret)
{
    uint8_t *data;
    size_t size;
    SF_TRY(sf_await_sight(self, name, PATIENCE_SECONDS));
    SF_TRY(sf_record_read(self->volume, name, SF_SECRET_BYTES, &data, &size));
    memcpy(secret, data, sf_min(size, SF_SECRET_BYTES));
    free(data);
    return SF_OK;
}

/* SF_PENDING means that the secret went missing. */
static sf_status pass_secret(struct sf_checkpointer *self, uint8_t *secret)
{
    struct sf_volume *volume = self->volume;
    bool leads = self->ranks.team.rank == 0;
    uint64_t random[SF_ROUND_VALUES] = {leads ? sf_random() : 0};
    SF_TRY(sf_ranks_max(&self->ranks, SF_OPENING, random));
    struct sf_name_text name = sf_name_for_trial(random[0]);
    SF_TRY(sf_ranks_vote(&self->ranks, SF_OPENING,
                         leads ? write_secret(volume, name.text, secret) : SF_OK));

    struct sf_error error = {0};
    sf_error_keep(&error, sf_ranks_vote(&self->ranks, SF_OPENING,
                                        leads ? SF_OK : read_secret(self, name.text, secret)));
    uint64_t missing[SF_ROUND_VALUES] = {leads && error.status != SF_OK &&
                                             sf_volume_look_for(volume, name.text) == SF_NOT_FOUND,
                                         error.status == SF_INVALID};
    if (leads)
        (void)volume->ops->remove(volume, name.text, true);
    SF_TRY(sf_ranks_max(&self->ranks, SF_OPENING, missing));
    sf_status status = sf_error_raise(&error);
    return missing[0] ? SF_PENDING : missing[1] ? SF_INVALID : status;
}

static sf_status find_address(const char *given, union sf_address *address)
{
    if (given)
        return sf_address_parse(given, 0, address)
                   ? SF_OK
                   : sf_fail(SF_INVALID, "\"%.100s\" is no IP address", given);
    struct sf_host host = {0};
    union sf_address found[SF_MAX_RESOLVED];
    size_t count;
    gethostname(host.name, sizeof host.name - 1);
    SF_TRY(sf_host_resolve(&host, found, &count));
    *address = found[0];
    return SF_OK;
}

static sf_status invite(struct sf_shm *shm, const char *address, struct sf_invitation *invitation)
{
    SF_TRY(find_address(address, &invitation->server));
    if (invitation->rank == 0)
        invitation->hub = invitation->server;
    return sf_shm_invite(shm, invitation);
}

static sf_status have_supervisors_meet(struct sf_checkpointer *self,
                                       const struct sf_neighbourhood *around, const char *address,
                                       struct sf_invitation *invitation)
{
    struct sf_shm *shm = &self->shm.shm;
    bool leads = invitation->rank == 0;
    uint64_t values[SF_ROUND_VALUES] = {shm->header &&
                                        shm->header->meeting.roster != around->roster};
    SF_TRY(sf_ranks_max(&self->ranks, SF_OPENING, values));
    if (!values[0])
        return SF_OK;
    SF_TRY(
        sf_ranks_vote(&self->ranks, SF_OPENING, leads ? invite(shm, address, invitation) : SF_OK));
    memcpy(values, &invitation->hub, sizeof invitation->hub);
    SF_TRY(sf_ranks_max(&self->ranks, SF_OPENING, values));
    memcpy(&invitation->hub, values, sizeof invitation->hub);
    bool joins = !leads && shm->header && around->first_here;
    return sf_ranks_vote(&self->ranks, SF_OPENING,
                         joins ? invite(shm, address, invitation) : SF_OK);
}

/* The first rank in that direction that speaks for a supervisor. */
static uint32_t neighbour_of(const union sf_address *servers, const struct sf_team *team, bool next)
{
    uint32_t rank = team->rank;
    do
        rank = (rank + (next ? 1 : team->ranks - 1)) % team->ranks;
    while (!servers[rank].any.sa_family);
    return rank;
}

/* The ring goes in the order of the machines' lowest ranks. */
static sf_status form_ring(struct sf_checkpointer *self, const struct sf_neighbourhood *around)
{
    struct sf_shm_header *header = self->shm.shm.header;
    union sf_address own = {0}, *servers = NULL;
    bool served = header && header->meeting.ring.own.any.sa_family;
    uint64_t unserved[SF_ROUND_VALUES] = {served ? 0 : self->ranks.team.rank + 1};
    SF_TRY(sf_ranks_max(&self->ranks, SF_OPENING, unserved));
    if (served && unserved[0] && around->first_here)
        sf_warn("snapshots are not copied to other machines, since the machine of rank %" PRIu64
                " takes no copies. Give all the same `stillframe run` options, and see its log",
                unserved[0] - 1);
    if (!served || unserved[0] || self->schedule.memory_every == 0)
        return SF_OK;
    struct sf_ring_place *ring = &header->meeting.ring;
    sf_status status =
        sf_ranks_gather(&self->ranks, SF_OPENING, around->first_here ? &ring->own : &own,
                        sizeof own, (void **)&servers);
    if (status == SF_OK && around->first_here) {
        ring->next_rank = neighbour_of(servers, &self->ranks.team, true);
        ring->next = servers[ring->next_rank];
        ring->previous = servers[neighbour_of(servers, &self->ranks.team, false)];
    }
    free(servers);
    SF_TRY(status);
    sf_shm_protection(&self->shm)->ranks_here = around->ranks_here;
    sf_shm_protection(&self->shm)->role = SF_IN_RING;
    return SF_OK;
}

sf_status sf_call_roll(struct sf_checkpointer *self, const struct sf_neighbourhood *around,
                       const char *address)
{
    if (!sf_ranks_are_several(&self->ranks))
        return SF_OK;
    struct sf_invitation invitation = {.roster = around->roster, .rank = self->ranks.team.rank};
    sf_status status = SF_PENDING;
    for (int try = 0; status == SF_PENDING && try < MOST_TRIES; try++)
        status = pass_secret(self, invitation.secret);
    if (status == SF_INVALID)
        return status;
    if (status == SF_OK && around->roster)
        status = have_supervisors_meet(self, around, address, &invitation);
    if (status == SF_OK && around->roster)
        status = form_ring(self, around);
    explicit_bzero(invitation.secret, sizeof invitation.secret);
    /* A job that only evaluates may be unable to write. One that trains is told at its first step.
     */
    if (status != SF_OK && around->roster && around->first_here)
        sf_warn("the machines' supervisors have not met, so a failure on one will not end the job "
                "on the others: %s",
                sf_error_message());
    return sf_error_raise(&self->ranks.broken);
}
