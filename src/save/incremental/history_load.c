/* Builds a job's first chunk history from the snapshots that earlier jobs left. */
#include "base/log.h"
#include "save/incremental/chunk_history.h"

static sf_status measure_segments(struct sf_volume *volume, const struct sf_manifest *manifest,
                                  uint32_t rank, struct sf_ancestor *ancestor)
{
    for (size_t i = 0; i < manifest->segment_count; i++) {
        const struct sf_name *name = &manifest->segments[i];
        if (name->kind != SF_KIND_DATA || name->rank != rank ||
            ancestor->segment_count == SF_MAX_RANK_SEGMENTS)
            continue;
        struct sf_segment *segment;
        SF_TRY(volume->ops->open(volume, sf_name_format(name).text, &segment));
        ancestor->segments[ancestor->segment_count] = *name;
        ancestor->segment_bytes[ancestor->segment_count++] = segment->size;
        sf_segment_close(segment);
    }
    return SF_OK;
}

static sf_status add_snapshot(struct sf_chunk_history *history, struct sf_volume *volume,
                              const struct sf_commit *commit, uint32_t rank)
{
    const struct sf_manifest_link *link = &commit->manifests[rank];
    struct sf_chunk_history next = {
        .ancestors = {{.id = commit->id, .tag = sf_tag_digest(commit->tag)}}};
    struct sf_manifest manifest;
    uint64_t bytes_by_cause[SF_CAUSES] = {0};
    size_t size;
    sf_status status = sf_manifest_read(volume, &link->name, &link->digest, &manifest, &size);
    if (status == SF_OK)
        status = measure_segments(volume, &manifest, rank, next.ancestors);
    if (status == SF_OK)
        status = sf_history_advance(history, &manifest, &(struct sf_reuse_plan){.age = SF_OLDER},
                                    &next, bytes_by_cause);
    sf_manifest_free(&manifest);
    sf_history_free(history);
    *history = next;
    return status;
}

static sf_status load_history(struct sf_chunk_history *history, const struct sf_catalog *catalog,
                              const struct sf_commit *commit, uint32_t rank)
{
    const struct sf_commit *found[SF_AGES];
    size_t count = 0;
    for (size_t i = catalog->snapshot_count; i-- > 0 && count < SF_AGES;) {
        struct sf_listed *listed = &catalog->snapshots[i];
        if (sf_id_order(listed->id, commit->id) > 0 || sf_commit_abandons(commit, listed->id))
            continue;
        SF_TRY(sf_catalog_load(catalog, listed));
        if (listed->status != SF_OK || rank >= listed->commit->manifest_count)
            break;
        found[count++] = listed->commit;
    }
    while (count-- > 0)
        SF_TRY(add_snapshot(history, catalog->volume, found[count], rank));
    history->has_earlier = catalog->snapshot_count > SF_AGES;
    return SF_OK;
}

void sf_history_load(struct sf_chunk_history *history, const struct sf_catalog *catalog,
                     const struct sf_commit *commit, uint32_t rank)
{
    sf_history_free(history);
    sf_status status = commit ? load_history(history, catalog, commit, rank) : SF_OK;
    if (status != SF_OK)
        sf_history_free(history);
    /* SF_NOT_FOUND only means that a running job has pruned the snapshot. */
    if (status != SF_OK && status != SF_NOT_FOUND)
        sf_warn("the next two snapshots in %s share nothing with earlier ones: %s",
                catalog->volume->location, sf_error_message());
}
