/* Lists the images that belong to the same history as the store. */
#include "shm/usable.h"

bool sf_image_continues(const struct sf_commit *image, const struct sf_catalog *store,
                        const struct sf_commit *newest)
{
    return image->id.attempt <= store->highest_attempt &&
           (!newest || (image->run == newest->run && image->id.attempt >= newest->id.attempt));
}

sf_status sf_list_usable(const struct sf_shm *shm, size_t entry, uint32_t ranks,
                         const struct sf_catalog *store, struct sf_catalog *usable)
{
    *usable = (struct sf_catalog){0};
    struct sf_view *view;
    const struct sf_commit *newest;
    SF_TRY(sf_catalog_newest_healthy(store, &newest));
    SF_TRY(sf_view_open(shm, entry, &view));
    usable->volume = &view->volume;
    SF_TRY(sf_catalog_refresh(usable));
    SF_TRY(sf_catalog_load_all(usable));
    size_t count = 0;
    for (size_t i = 0; i < usable->snapshot_count; i++) {
        struct sf_listed listed = usable->snapshots[i];
        const struct sf_image *image =
            sf_view_find(view, listed.id, shm->header->entries[entry].rank);
        if (listed.commit && image && (ranks == 0 || image->ranks == ranks) &&
            sf_image_continues(listed.commit, store, newest) && listed.status == SF_OK) {
            usable->snapshots[count++] = listed;
        } else {
            sf_commit_free(listed.commit);
            free(listed.problem);
        }
    }
    usable->snapshot_count = count;
    return SF_OK;
}
