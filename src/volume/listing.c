/* Collects, sorts and searches a volume's names. */
#include "volume/listing.h"

#include "base/util.h"

enum { MAX_NAMES = 1 << 26 };

sf_status sf_listing_add(void *context, const char *name, bool sealed)
{
    struct sf_listing *listing = context;
    char *copy = listing->count < MAX_NAMES ? strdup(name) : NULL;
    if (!copy ||
        sf_grow(&listing->all, listing->count, &listing->capacity, sizeof *listing->all) != SF_OK) {
        free(copy);
        listing->failed = true;
        return sf_fail_memory();
    }
    listing->all[listing->count++] = (struct sf_listed_name){copy, sealed};
    return SF_OK;
}

static int name_order(const void *a, const void *b)
{
    const struct sf_listed_name *x = a, *y = b;
    int order = strcmp(x->name, y->name);
    return order != 0 ? order : x->sealed - y->sealed;
}

void sf_listing_tidy(struct sf_listing *listing)
{
    sf_sort(listing->all, listing->count, sizeof *listing->all, name_order);
    size_t kept = 0;
    for (size_t i = 0; i < listing->count; i++) {
        if (kept > 0 && name_order(&listing->all[kept - 1], &listing->all[i]) == 0)
            free(listing->all[i].name);
        else
            listing->all[kept++] = listing->all[i];
    }
    listing->count = kept;
}

sf_status sf_listing_take(struct sf_volume *volume, struct sf_listing *listing)
{
    *listing = (struct sf_listing){0};
    SF_TRY(volume->ops->list(volume, sf_listing_add, listing));
    sf_listing_tidy(listing);
    return SF_OK;
}

const struct sf_listed_name *sf_listing_find(const struct sf_listing *listing, const char *name,
                                             bool sealed)
{
    return sf_find(&(struct sf_listed_name){(char *)name, sealed}, listing->all, listing->count,
                   sizeof *listing->all, name_order);
}

sf_status sf_listing_visit(const struct sf_listing *listing, sf_segment_visitor visit,
                           void *context)
{
    if (listing->failed)
        return sf_fail_memory();
    for (size_t i = 0; i < listing->count; i++)
        SF_TRY(visit(context, listing->all[i].name, listing->all[i].sealed));
    return SF_OK;
}

void sf_listing_free(struct sf_listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        free(listing->all[i].name);
    free(listing->all);
    *listing = (struct sf_listing){0};
}
