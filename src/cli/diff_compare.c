/* Decides whether what two snapshots hold at one path differs, however it lies on their ranks. */
#include "cli/diff.h"

static int text_order(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

/* Jansson takes -0.0 for 0.0, and its text does not. */
static char *text_of(const json_t *value)
{
    return json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY | JSON_SORT_KEYS);
}

/* A set is stored in the order of its hashes, which differs from process to process. */
static bool same_items(const json_t *a, const json_t *b)
{
    size_t count = json_array_size(a);
    char **texts = count == json_array_size(b) ? sf_allocate(2 * count, sizeof *texts) : NULL;
    bool same = texts;
    for (size_t i = 0; same && i < 2 * count; i++) {
        texts[i] = text_of(i < count ? json_array_get(a, i) : json_array_get(b, i - count));
        same = texts[i];
    }
    for (size_t side = 0; same && side < 2; side++)
        sf_sort(texts + side * count, count, sizeof *texts, text_order);
    for (size_t i = 0; same && i < count; i++)
        same = strcmp(texts[i], texts[count + i]) == 0;
    for (size_t i = 0; texts && i < 2 * count; i++)
        free(texts[i]);
    free(texts);
    return same;
}

static const json_t *items_of_set(const json_t *value)
{
    const json_t *items = json_object_get(value, "$set");
    return items ? items : json_object_get(value, "$frozenset");
}

bool same_value(const json_t *a, const json_t *b)
{
    if (items_of_set(a) && items_of_set(b))
        return same_items(items_of_set(a), items_of_set(b));
    bool equal = json_equal(a, b);
    if (!equal || a == b || json_is_string(a))
        return equal;
    char *texts[] = {text_of(a), text_of(b)};
    bool same = texts[0] && texts[1] && strcmp(texts[0], texts[1]) == 0;
    free(texts[0]);
    free(texts[1]);
    return same;
}

static bool same_shape(const struct sf_tensor *a, const struct sf_tensor *b)
{
    bool same = a->dimensions == b->dimensions;
    for (uint32_t i = 0; same && i < a->dimensions; i++)
        same = whole_shape(a)[i] == whole_shape(b)[i];
    return same;
}

/* What tells two holdings apart without any data; or NULL. */
static const char *mismatch_of(const struct holding *a, const struct holding *b)
{
    if (!a->stored || !b->stored)
        return a->stored || b->stored ? "type" : same_value(a->value, b->value) ? NULL : "value";
    const struct sf_tensor *x = &a->stored->tensor, *y = &b->stored->tensor;
    return strcmp(x->dtype, y->dtype) != 0 || x->item_bytes != y->item_bytes ? "dtype"
           : !same_shape(x, y)                                               ? "shape"
                                                                             : NULL;
}

static bool same_box(const struct holding *a, const struct holding *b)
{
    if (!a->stored || !b->stored)
        return !a->stored && !b->stored;
    const struct sf_tensor *x = &a->stored->tensor, *y = &b->stored->tensor;
    if (!same_shape(x, y))
        return !x->global_shape && !y->global_shape;
    uint64_t items = overlap_items(x, y);
    return items == overlap_items(x, x) && items == overlap_items(y, y);
}

static sf_status compare_pair(struct side sides[2], const struct holding *a,
                              const struct holding *b, struct difference *difference)
{
    const struct holding *pair[] = {a, b};
    const char *what = mismatch_of(a, b);
    bool same = !what;
    if (same && a->stored)
        SF_TRY(compare_overlap(sides, pair, &same));
    if (!same)
        *difference = (struct difference){what ? what : "data", {*a, *b}};
    return SF_OK;
}

static bool is_copy(const struct holding *a, const struct holding *b)
{
    return a->content == b->content && !mismatch_of(a, b) && same_box(a, b);
}

static bool lie_alike(const struct entry *a, const struct entry *b)
{
    bool alike = a->count == b->count;
    for (size_t i = 0; alike && i < a->count; i++)
        alike = a->holdings[i].rank == b->holdings[i].rank &&
                same_box(&a->holdings[i], &b->holdings[i]);
    return alike;
}

/* Ranks may each have a value of their own, such as a loader's place. */
static sf_status compare_by_rank(struct side sides[2], const struct entry *a, const struct entry *b,
                                 struct difference *difference)
{
    for (size_t i = 0; !difference->what && i < a->count; i++)
        if (i == 0 || !is_copy(&a->holdings[i], &a->holdings[i - 1]) ||
            !is_copy(&b->holdings[i], &b->holdings[i - 1]))
            SF_TRY(compare_pair(sides, &a->holdings[i], &b->holdings[i], difference));
    return SF_OK;
}

/* A rank outside a mesh has an empty shard, which for a scalar has another shape. */
static bool is_idle(const struct holding *holding)
{
    return holding->stored && holding->stored->tensor.global_shape &&
           holding->stored->span_bytes == 0;
}

/* Leaves out idle shards and copies, but keeps at least one. */
static sf_status list_distinct(const struct entry *entry, struct entry *distinct)
{
    SF_CHECK_MEMORY(distinct->holdings = sf_allocate(entry->count, sizeof *entry->holdings));
    for (size_t i = 0; i < entry->count; i++) {
        bool known = is_idle(&entry->holdings[i]);
        for (size_t j = 0; !known && j < distinct->count; j++)
            known = is_copy(&entry->holdings[i], &distinct->holdings[j]);
        if (!known)
            distinct->holdings[distinct->count++] = entry->holdings[i];
    }
    if (distinct->count == 0)
        distinct->holdings[distinct->count++] = entry->holdings[0];
    return SF_OK;
}

/* All are tensors of one shape. Shards that are not copies of each other do not overlap. */
static bool is_covered(const struct entry *entry, const struct entry *by)
{
    for (size_t i = 0; i < entry->count; i++) {
        const struct sf_tensor *tensor = &entry->holdings[i].stored->tensor;
        uint64_t covered = 0;
        for (size_t j = 0; j < by->count; j++) {
            uint64_t items = overlap_items(tensor, &by->holdings[j].stored->tensor);
            for (size_t k = 0; items > 0 && k < j; k++)
                items *= !same_box(&by->holdings[j], &by->holdings[k]);
            covered += items;
        }
        if (covered < overlap_items(tensor, tensor))
            return false;
    }
    return true;
}

static sf_status compare_all_pairs(struct side sides[2], const struct entry *a,
                                   const struct entry *b, struct difference *difference)
{
    for (size_t i = 0; !difference->what && i < a->count; i++)
        for (size_t j = 0; !difference->what && j < b->count; j++)
            SF_TRY(compare_pair(sides, &a->holdings[i], &b->holdings[j], difference));
    if (!difference->what && a->holdings[0].stored && !(is_covered(a, b) && is_covered(b, a)))
        *difference = (struct difference){"coverage", {a->holdings[0], b->holdings[0]}};
    return SF_OK;
}

sf_status compare_entries(struct side sides[2], const struct entry *a, const struct entry *b,
                          struct difference *difference)
{
    *difference = (struct difference){0};
    if (lie_alike(a, b))
        return compare_by_rank(sides, a, b, difference);
    struct entry distinct[2] = {{0}};
    sf_status status = list_distinct(a, &distinct[0]);
    if (status == SF_OK)
        status = list_distinct(b, &distinct[1]);
    if (status == SF_OK)
        status = compare_all_pairs(sides, &distinct[0], &distinct[1], difference);
    free(distinct[0].holdings);
    free(distinct[1].holdings);
    return status;
}
