/* Opens each file at the supervisor that holds its part. */
#include "restore/peer_volume.h"

#include "shm/peer_memory.h"
#include "shm/usable.h"

static sf_status open_at_holder(struct sf_peer_volume *self, const char *text,
                                struct sf_segment **segment)
{
    struct sf_name name;
    const struct sf_peer_snapshot *at = self->snapshots, *end = at + self->snapshot_count;
    bool known = sf_name_parse(text, &name);
    while (at < end && !(known && sf_id_order(at->id, name.id) == 0 && name.rank < at->ranks))
        at++;
    if (at == end)
        return sf_fail(SF_NOT_FOUND, "no machine has %s", text);
    uint32_t holder = (uint32_t)at->holders[name.rank] % self->ranks;
    struct sf_volume **connection = &self->connections[holder];
    if (!*connection)
        SF_TRY(sf_peer_memory_open(self->shm, &self->servers[holder], SF_TO_RESTORE, connection));
    return (*connection)->ops->open(*connection, text, segment);
}

/* A part that cannot be had spoils only its snapshot, and an older one may stand in. */
static sf_status open_file(struct sf_volume *volume, const char *name, struct sf_segment **segment)
{
    sf_status status = open_at_holder((struct sf_peer_volume *)volume, name, segment);
    return status == SF_NOT_FOUND || status == SF_UNREACHABLE || status == SF_DENIED ? SF_DAMAGED
                                                                                     : status;
}

static void destroy(struct sf_volume *volume)
{
    struct sf_peer_volume *self = (struct sf_peer_volume *)volume;
    for (size_t i = 0; i < self->snapshot_count; i++) {
        free(self->snapshots[i].holders);
        free(self->snapshots[i].commit);
    }
    for (uint32_t rank = 0; self->connections && rank < self->ranks; rank++)
        sf_volume_close(self->connections[rank]);
    free(self->connections);
    free(self->servers);
    free(self);
}

sf_status sf_peer_volume_open(const struct sf_shm *shm, uint32_t ranks,
                              struct sf_peer_volume **volume)
{
    static const struct sf_volume_ops ops = {.open = open_file, .destroy = destroy};
    static char location[] = "the machines' memory";
    struct sf_peer_volume *self = *volume = malloc(sizeof *self);
    SF_CHECK_MEMORY(self);
    *self = (struct sf_peer_volume){.volume = {.ops = &ops, .location = location},
                                    .shm = shm,
                                    .ranks = ranks,
                                    .connections = sf_allocate(ranks, sizeof(struct sf_volume *))};
    return self->connections ? SF_OK : sf_fail_memory();
}

/* An image's commit names only its own part. */
static sf_status make_commit(const struct sf_peer_snapshot *snapshot, struct sf_listed *listed)
{
    *listed = (struct sf_listed){.id = snapshot->id};
    SF_TRY(sf_commit_parse(snapshot->commit, snapshot->id, &listed->commit));
    struct sf_commit *commit = listed->commit;
    free(commit->manifests);
    SF_CHECK_MEMORY(commit->manifests = sf_allocate(snapshot->ranks, sizeof *commit->manifests));
    commit->manifest_count = snapshot->ranks;
    commit->lacks_digests = true;
    for (uint32_t rank = 0; rank < snapshot->ranks; rank++)
        commit->manifests[rank].name =
            (struct sf_name){.kind = SF_KIND_MANIFEST, .rank = rank, .id = snapshot->id};
    return SF_OK;
}

sf_status sf_peer_volume_list_usable(void *volume, const struct sf_catalog *store,
                                     struct sf_catalog *usable)
{
    struct sf_peer_volume *self = volume;
    const struct sf_commit *newest;
    *usable = (struct sf_catalog){.volume = sf_volume_share(&self->volume),
                                  .snapshots =
                                      sf_allocate(self->snapshot_count, sizeof *usable->snapshots),
                                  .secondhand = true};
    SF_CHECK_MEMORY(usable->snapshots);
    SF_TRY(sf_catalog_newest_healthy(store, &newest));
    for (size_t i = self->snapshot_count; i-- > 0;) {
        struct sf_listed *listed = &usable->snapshots[usable->snapshot_count++];
        SF_TRY(make_commit(&self->snapshots[i], listed));
        if (sf_image_continues(listed->commit, store, newest))
            continue;
        sf_commit_free(listed->commit);
        usable->snapshot_count--;
    }
    return SF_OK;
}
