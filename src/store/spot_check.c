/* Looks up a job's markers and a commit's files, and leaves the markers that others look for. */
#include "store/spot_check.h"

#include "base/util.h"
#include "volume/record.h"

static struct sf_name marker_of(uint32_t attempt)
{
    return (struct sf_name){.kind = SF_KIND_ATTEMPT, .id.attempt = attempt};
}

static size_t name_wanted(const struct sf_name *holder, const struct sf_commit *commit,
                          bool written, struct sf_lookup *lookups)
{
    size_t count = 0;
    lookups[count++] = sf_lookup_of(*holder);
    lookups[count++] = sf_lookup_of(marker_of(holder->id.attempt));
    for (size_t i = !written; commit && i < sf_commit_file_count(commit); i++)
        lookups[count++] = sf_lookup_of(sf_commit_file(commit, i));
    for (size_t i = 0; commit && i < commit->base_count; i++)
        if (i == 0 || sf_id_order(commit->bases[i], commit->bases[i - 1]) != 0)
            lookups[count++] =
                sf_lookup_of((struct sf_name){.kind = SF_KIND_COMMIT, .id = commit->bases[i]});
    return count;
}

static sf_status require_wanted(struct sf_volume *volume, const struct sf_name *holder,
                                const struct sf_commit *commit, bool written)
{
    size_t most = 2 + (commit ? sf_commit_file_count(commit) + commit->base_count : 0);
    struct sf_lookup *lookups = sf_allocate(most, sizeof *lookups);
    SF_CHECK_MEMORY(lookups);
    size_t count = name_wanted(holder, commit, written, lookups);
    sf_status status = sf_volume_look_up(volume, lookups, count, false);
    for (size_t i = 0; status == SF_OK && i < count; i++)
        status = lookups[i].status;
    sf_lookups_free(lookups, count);
    return status;
}

sf_status sf_spot_check(const struct sf_catalog *catalog, const struct sf_name *holder,
                        const struct sf_commit *commit, bool written)
{
    struct sf_volume *volume = catalog->volume;
    struct sf_census before = sf_volume_census(volume);
    /* A marker whose job was killed as it sealed it may be on the absent member alone. */
    if (before.absent > 0)
        return SF_PENDING;
    struct sf_lookup next = sf_lookup_of(marker_of(holder->id.attempt + 1));
    sf_status status = sf_volume_look_up(volume, &next, 1, false);
    if (status == SF_OK)
        status = next.status == SF_NOT_FOUND ? require_wanted(volume, holder, commit, written)
                                             : SF_PENDING;
    if (status == SF_UNREACHABLE)
        return status;
    return status == SF_OK && sf_volume_census(volume).changes == before.changes ? SF_OK
                                                                                 : SF_PENDING;
}

sf_status sf_fence_holders(const struct sf_catalog *catalog, uint32_t number, bool *any)
{
    struct sf_volume *volume = catalog->volume;
    *any = false;
    for (size_t i = 0; i < catalog->entry_count; i++) {
        const struct sf_name *holder = &catalog->entries[i].name;
        struct sf_name next = marker_of(holder->id.attempt + 1);
        if (holder->kind != SF_KIND_HOLDER || holder->id.attempt >= number - 1 ||
            sf_catalog_has(catalog, &next, true))
            continue;
        struct sf_name_text name = sf_name_format(&next);
        SF_TRY(volume->ops->remove(volume, name.text, false));
        SF_TRY(sf_record_write(volume, name.text, NULL, 0));
        *any = true;
    }
    return SF_OK;
}
