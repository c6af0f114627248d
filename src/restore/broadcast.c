/* Encodes rank 0's selection, and rebuilds it on the other ranks. */
#include "restore/broadcast.h"

#include "store/tags.h"

/* A rank reads any other commit for itself, should it come to need one. */
enum { NEWEST_COMMITS = 4, SNAPSHOT_BYTES = 28 };

/* A job reuses data of the snapshot that it resumes from, and of the one before. */
static sf_status load_previous(const struct sf_selection *selection,
                               const struct sf_listed **previous)
{
    *previous = NULL;
    for (struct sf_listed *at = selection->listed; at && at > selection->catalog.snapshots;) {
        if (sf_commit_abandons(selection->listed->commit, (--at)->id))
            continue;
        *previous = at;
        return sf_catalog_load(&selection->catalog, at);
    }
    return SF_OK;
}

/* If manifest N is rank N's, a digest is all that the broadcast needs of each. */
static bool has_manifests_in_request(const struct sf_commit *commit)
{
    bool in_request = true;
    for (uint32_t rank = 0; in_request && rank < commit->manifest_count; rank++) {
        struct sf_name name = {.kind = SF_KIND_MANIFEST, .rank = rank, .id = commit->id};
        in_request = sf_name_order(&name, &commit->manifests[rank].name) == 0;
    }
    return in_request;
}

static void put_commit(struct sf_encoder *out, const struct sf_catalog *catalog,
                       const struct sf_listed *listed)
{
    struct sf_commit head = *listed->commit;
    head.manifest_count = 1;
    head.segment_count = 0;
    /* The commit that has taken the tag over may be one that is not sent. */
    if (!sf_catalog_holds_tag(catalog, listed))
        head.tag = NULL;
    char *text = sf_commit_format(&head);
    out->failed |= !text;
    sf_put_text(out, text ? text : "");
    free(text);
    sf_put_u64(out, listed->commit->manifest_count);
    for (size_t i = 0; i < listed->commit->manifest_count; i++)
        sf_put_digest(out, listed->commit->manifests[i].digest);
}

sf_status sf_selection_encode(struct sf_encoder *out, const struct sf_selection *selection)
{
    const struct sf_catalog *catalog = &selection->catalog;
    const struct sf_listed *previous;
    if (catalog->highest_attempt == 0)
        return SF_OK;
    SF_TRY(load_previous(selection, &previous));
    sf_put_u32(out, catalog->highest_attempt);
    sf_put_u64(out, selection->listed ? (size_t)(selection->listed - catalog->snapshots) + 1 : 0);
    sf_put_u64(out, catalog->snapshot_count);
    for (size_t i = catalog->snapshot_count, readable = 0; i-- > 0;) {
        const struct sf_listed *at = &catalog->snapshots[i];
        sf_put_u32(out, at->id.attempt);
        sf_put_u32(out, at->id.sequence);
        sf_put_u32(out, at->id.nonce);
        sf_put_u64(out, (uint64_t)at->id.step);
        sf_put_u32(out, at->status);
        if (at->status != SF_OK)
            sf_put_text(out, at->problem);
        bool told = at->commit &&
                    (readable++ < NEWEST_COMMITS || at == selection->listed || at == previous) &&
                    has_manifests_in_request(at->commit);
        sf_put_u32(out, told);
        if (told)
            put_commit(out, catalog, at);
    }
    sf_tags_encode(out, catalog);
    return out->failed ? sf_fail_memory() : SF_OK;
}

static sf_status get_commit(struct sf_decoder *in, struct sf_listed *listed)
{
    SF_TRY(sf_commit_parse(sf_get_text(in, SF_MAX_COMMIT_BYTES), listed->id, &listed->commit));
    struct sf_commit *commit = listed->commit;
    size_t count = sf_get_count(in, sizeof(struct sf_digest), UINT32_MAX);
    free(commit->manifests);
    SF_CHECK_MEMORY(commit->manifests = sf_allocate(count, sizeof *commit->manifests));
    in->failed |= count == 0;
    commit->manifest_count = count;
    for (uint32_t rank = 0; rank < count; rank++)
        commit->manifests[rank] = (struct sf_manifest_link){
            {.kind = SF_KIND_MANIFEST, .rank = rank, .id = commit->id}, sf_get_digest(in)};
    return SF_OK;
}

static sf_status get_snapshot(struct sf_decoder *in, struct sf_listed *listed)
{
    listed->id.attempt = sf_get_u32(in);
    listed->id.sequence = sf_get_u32(in);
    listed->id.nonce = sf_get_u32(in);
    listed->id.step = (int64_t)sf_get_u64(in);
    listed->status = (sf_status)sf_get_u32(in);
    if (listed->status != SF_OK)
        SF_TRY(sf_copy_text(sf_get_text(in, SF_MESSAGE_BYTES), &listed->problem));
    return sf_get_u32(in) ? get_commit(in, listed) : SF_OK;
}

sf_status sf_selection_decode(struct sf_decoder in, struct sf_selection *selection,
                              const struct sf_selector *selector)
{
    struct sf_catalog *catalog = &selection->catalog;
    catalog->secondhand = true;
    catalog->highest_attempt = sf_get_u32(&in);
    uint64_t end = sf_get_u64(&in);
    size_t count = sf_get_count(&in, SNAPSHOT_BYTES, SIZE_MAX);
    SF_CHECK_MEMORY(catalog->snapshots = sf_allocate(count, sizeof *catalog->snapshots));
    catalog->snapshot_count = count;
    for (size_t i = count; i-- > 0;)
        SF_TRY(get_snapshot(&in, &catalog->snapshots[i]));
    SF_TRY(sf_tags_decode(&in, catalog));
    if (in.failed || end > count)
        return sf_fail(SF_RANKS, "what rank 0 says of the store makes no sense. Run one version of "
                                 "stillframe on all ranks");
    return end == 0 ? SF_OK : sf_selection_make_below(selection, selector, end);
}
