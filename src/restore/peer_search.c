/*
 * The ranks go through the machines' images from the newest. No rank asks another machine what it
 * has, since that would take a connection between every two.
 */
#include "restore/peer_search.h"

#include "base/log.h"
#include "shm/peer_memory.h"
#include "shm/view.h"

/* A part is read from the machine that made it, where that is still there. */
enum { HOLDS_COPY = 1, HOLDS_IMAGE };

struct search {
    struct sf_ranks *ranks;
    const struct sf_shm_rank *own;
    union sf_address server;  /* has no family unless this rank speaks for a supervisor's */
    struct sf_view *view;     /* or NULL */
    struct sf_catalog copies; /* its volume is that server, once it has been asked */
    struct sf_peer_volume *found;
};

static const struct sf_image *newest_before(const struct search *self, uint64_t age)
{
    const struct sf_image *newest = NULL;
    for (size_t i = 0; self->view && self->server.any.sa_family && i < self->view->image_count;
         i++) {
        const struct sf_image *image = &self->view->images[i];
        if (sf_entries_share_run(&self->own->shm.header->entries[image->entry], self->own->entry) &&
            sf_id_age(image->id) < age && (!newest || sf_id_age(image->id) > sf_id_age(newest->id)))
            newest = image;
    }
    return newest;
}

/* Leaves the snapshot with no ranks if there is none before that age. */
static sf_status name_next(struct search *self, uint64_t before, struct sf_peer_snapshot *next)
{
    const struct sf_image *image = newest_before(self, before);
    uint64_t age[SF_ROUND_VALUES] = {image ? sf_id_age(image->id) : 0},
             facts[SF_ROUND_VALUES] = {0};
    SF_TRY(sf_ranks_max(self->ranks, SF_RESTORING, age));
    if (image && sf_id_age(image->id) == age[0]) {
        facts[0] = image->id.nonce;
        facts[1] = (uint64_t)image->id.step;
        facts[2] = image->ranks;
    }
    if (age[0] > 0)
        SF_TRY(sf_ranks_max(self->ranks, SF_RESTORING, facts));
    *next = (struct sf_peer_snapshot){
        .id = {(uint32_t)(age[0] >> 32), (uint32_t)age[0], (uint32_t)facts[0], (int64_t)facts[1]},
        .ranks = (uint32_t)facts[2]};
    return SF_OK;
}

static bool has_own_part(const struct search *self, const struct sf_peer_snapshot *snapshot)
{
    const struct sf_image *image =
        self->view ? sf_view_find(self->view, snapshot->id, self->ranks->team.rank) : NULL;
    return image && image->entry == self->own->number && image->ranks == self->ranks->team.ranks;
}

static sf_status ask_for_copies(struct search *self)
{
    if (!self->server.any.sa_family || self->copies.volume)
        return SF_OK;
    SF_TRY(sf_peer_memory_open(&self->own->shm, &self->server, SF_TO_ASK, &self->copies.volume));
    return sf_catalog_refresh(&self->copies);
}

static sf_status find_holders(struct search *self, struct sf_peer_snapshot *snapshot, bool *whole)
{
    uint64_t *holders = snapshot->holders = sf_allocate(snapshot->ranks, sizeof *holders);
    SF_TRY(sf_ranks_vote(self->ranks, SF_RESTORING,
                         holders ? ask_for_copies(self) : sf_fail_memory()));
    SF_CHECK_MEMORY(holders);
    for (uint32_t rank = 0; self->copies.volume && rank < snapshot->ranks; rank++) {
        /* The receipt is the last file of a part to be copied. */
        struct sf_name receipt = {.kind = SF_KIND_RECEIPT, .rank = rank, .id = snapshot->id};
        uint64_t how = sf_view_find(self->view, snapshot->id, rank)    ? HOLDS_IMAGE
                       : sf_catalog_has(&self->copies, &receipt, true) ? HOLDS_COPY
                                                                       : 0;
        holders[rank] = how ? how << 32 | self->ranks->team.rank : 0;
    }
    SF_TRY(sf_ranks_max_many(self->ranks, holders, snapshot->ranks));
    *whole = true;
    for (uint32_t rank = 0; rank < snapshot->ranks; rank++)
        *whole &= holders[rank] != 0;
    return SF_OK;
}

static void read_commit(const struct search *self, struct sf_id id, struct sf_encoder *text)
{
    struct sf_commit *commit = NULL;
    if (sf_commit_read(self->copies.volume, id, &commit) != SF_OK)
        sf_warn("passing over step %" PRId64 " in the machines' memory: %s", id.step,
                sf_error_message());
    char *json = commit ? sf_commit_format(commit) : NULL;
    if (json)
        sf_put_bytes(text, json, strlen(json) + 1);
    text->size = text->failed ? 0 : text->size;
    free(json);
    sf_commit_free(commit);
}

/* Leaves the snapshot with no commit unless it is whole. */
static sf_status examine(struct search *self, struct sf_peer_snapshot *snapshot)
{
    uint64_t needed[SF_ROUND_VALUES] = {!has_own_part(self, snapshot)};
    bool whole = false;
    SF_TRY(sf_ranks_max(self->ranks, SF_RESTORING, needed));
    if (needed[0])
        SF_TRY(find_holders(self, snapshot, &whole));
    if (!whole)
        return SF_OK;
    struct sf_encoder text = {0};
    if ((uint32_t)snapshot->holders[0] == self->ranks->team.rank)
        read_commit(self, snapshot->id, &text);
    sf_status status = sf_ranks_broadcast(self->ranks, SF_RESTORING, &text);
    if (status == SF_OK && text.size > 0)
        snapshot->commit = (char *)text.data;
    else
        free(text.data);
    return status;
}

static sf_status search(struct search *self)
{
    struct sf_peer_volume *found = self->found;
    for (uint64_t before = UINT64_MAX; found->snapshot_count < SF_MAX_PEER_SNAPSHOTS;) {
        struct sf_peer_snapshot *next = &found->snapshots[found->snapshot_count];
        SF_TRY(name_next(self, before, next));
        if (next->ranks == 0)
            break;
        before = sf_id_age(next->id);
        sf_status status = examine(self, next);
        if (next->commit)
            found->snapshot_count++;
        else
            free(next->holders);
        SF_TRY(status);
    }
    return found->snapshot_count == 0
               ? SF_OK
               : sf_ranks_gather(self->ranks, SF_RESTORING, &self->server, sizeof self->server,
                                 (void **)&found->servers);
}

sf_status sf_search_peers(struct sf_ranks *ranks, const struct sf_shm_rank *own, bool first_here,
                          struct sf_peer_volume **found)
{
    struct search self = {.ranks = ranks, .own = own};
    const struct sf_shm_header *header = own->shm.header;
    bool served = header && header->meeting.ring.own.any.sa_family;
    if (served && first_here)
        self.server = header->meeting.ring.own;
    sf_status status = sf_peer_volume_open(&own->shm, ranks->team.ranks, found);
    self.found = *found;
    if (status == SF_OK && served)
        status = sf_view_open(&own->shm, own->number, &self.view);
    status = sf_ranks_vote(ranks, SF_RESTORING, status);
    if (status == SF_OK && self.found)
        status = search(&self);
    sf_catalog_close(&self.copies);
    sf_volume_close((struct sf_volume *)self.view);
    return status;
}
