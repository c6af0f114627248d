/* Gathers each tensor's shards from all ranks, and checks that they cover it. */
#include "safetensors/wholes.h"

#include "base/suggest.h"
#include "base/util.h"
#include "safetensors/convert.h"
#include "safetensors/header.h"
#include "safetensors/leaves.h"
#include "safetensors/names.h"
#include "store/tensor.h"

/* Takes over `value`. */
static sf_status note(json_t *names, const char *name, json_t *value)
{
    return json_object_set_new_nocheck(names, name, value) == 0 ? SF_OK : sf_fail_memory();
}

static int list_order(const int64_t *a, const int64_t *b, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        if (a[i] != b[i])
            return SF_COMPARE(a[i], b[i]);
    return 0;
}

/* ---- Joining the ranks' tensors by name ---- */

struct gathering {
    struct sf_wholes *wholes;
    json_t *numbers;                        /* of the wholes, by name */
    json_t *seen;                           /* the names on the present rank */
    const struct sf_stored_tensor *tensors; /* that rank's, and one fingerprint for each */
    struct sf_fingerprint *fingerprints;
    bool found;
};

/* Sets `why` to the reason that safetensors cannot hold it, or to NULL. */
static sf_status judge(const struct sf_leaf *leaf, json_t **why)
{
    const struct sf_tensor *tensor = leaf->stored ? &leaf->stored->tensor : NULL;
    const struct sf_dtype *dtype = tensor ? sf_dtype_of(tensor) : NULL;
    const char *reason = NULL;
    if (!tensor)
        reason = "sparse, or of a tensor subclass";
    else if (!dtype)
        reason = sf_is_utf8(tensor->dtype) && strlen(tensor->dtype) < 40 ? tensor->dtype
                                                                         : "an unusual dtype";
    else if (dtype->packed > 1 && tensor->dimensions == 0)
        reason = "a packed scalar";
    else if (strcmp(leaf->name, SF_HEADER_METADATA) == 0 || !sf_is_utf8(leaf->name))
        reason = "a name that is reserved, or not UTF-8";
    *why = reason ? json_string(reason) : NULL;
    return !reason || *why ? SF_OK : sf_fail_memory();
}

static sf_status find_whole(struct gathering *self, const char *name, struct sf_whole **whole)
{
    struct sf_wholes *wholes = self->wholes;
    const json_t *number = json_object_get(self->numbers, name);
    if (number) {
        *whole = &wholes->items[json_integer_value(number)];
        return SF_OK;
    }
    SF_TRY(note(self->numbers, name, json_integer((json_int_t)wholes->count)));
    SF_TRY(sf_grow(&wholes->items, wholes->count, &wholes->capacity, sizeof **whole));
    *whole = &wholes->items[wholes->count++];
    **whole = (struct sf_whole){0};
    return sf_copy_text(name, &(*whole)->name);
}

/* What state_dict() has detached is not flagged as trained, and only its name tells. */
static bool is_named_as_weight(const char *name)
{
    const char *dot = strrchr(name, '.'), *word = dot ? dot + 1 : name;
    return strcmp(word, "weight") == 0 || strcmp(word, "bias") == 0;
}

/*
 * If two ranks' copies differ, the file gets one. That will do for a buffer, but not for a trained
 * tensor.
 */
static void drop_copy(struct sf_whole *whole, const struct sf_shard *kept,
                      const struct sf_shard *dropped)
{
    uint32_t flags = kept->stored->tensor.flags | dropped->stored->tensor.flags;
    if (flags & SF_TENSOR_TRAINED || is_named_as_weight(whole->name))
        whole->differs |= kept->content != dropped->content;
}

sf_status sf_whole_add(struct sf_whole *whole, struct sf_shard shard)
{
    if (whole->shard_count == whole->shard_capacity) {
        /* sf_grow() would start at 16, and most tensors have one shard. */
        size_t capacity = 2 * whole->shard_capacity + 1;
        struct sf_shard *shards = reallocarray(whole->shards, capacity, sizeof shard);
        SF_CHECK_MEMORY(shards);
        whole->shards = shards;
        whole->shard_capacity = capacity;
    }
    whole->shards[whole->shard_count++] = shard;
    return SF_OK;
}

static sf_status add_shard(struct sf_whole *whole, struct sf_shard shard)
{
    const struct sf_tensor *tensor = &shard.stored->tensor;
    const int64_t *shape = tensor->global_shape ? tensor->global_shape : tensor->shape;
    bool empty = shard.stored->span_bytes == 0;
    /* A rank outside a mesh has an empty shard, which for a scalar has another shape. */
    if (!whole->dtype || (whole->shard_count == 0 && !empty)) {
        whole->dtype = sf_dtype_of(tensor);
        whole->shape = shape;
        whole->dimensions = tensor->dimensions;
    }
    if (empty)
        return SF_OK;
    if (whole->dtype != sf_dtype_of(tensor) || whole->dimensions != tensor->dimensions ||
        list_order(whole->shape, shape, tensor->dimensions) != 0)
        return sf_fail(SF_MISMATCH,
                       "ranks %u and %u hold different shapes or dtypes as %.200s. Export other "
                       "parts with --key, and read each rank's with stillframe.load(rank=N)",
                       whole->shards[0].rank, shard.rank, whole->name);
    if (whole->shard_count > 0 && !tensor->global_shape &&
        !whole->shards[0].stored->tensor.global_shape) {
        drop_copy(whole, &whole->shards[0], &shard);
        return SF_OK;
    }
    return sf_whole_add(whole, shard);
}

static sf_status add_leaf(struct gathering *self, const struct sf_leaf *leaf, uint32_t rank)
{
    if (!leaf->stored && !leaf->composite)
        return note(self->wholes->plain, leaf->name, json_null());
    json_t *why;
    SF_TRY(judge(leaf, &why));
    if (why || !leaf->stored)
        return note(self->wholes->unsupported, leaf->name, why);
    if (!leaf->follows && json_object_get(self->seen, leaf->name))
        return sf_fail(SF_MISMATCH,
                       "two tensors would both be named %.200s. Export them apart with --key",
                       leaf->name);
    SF_TRY(note(self->seen, leaf->name, json_null()));
    struct sf_whole *whole;
    SF_TRY(find_whole(self, leaf->name, &whole));
    uint64_t content = self->fingerprints[leaf->stored - self->tensors].content;
    return add_shard(whole, (struct sf_shard){leaf->stored, rank, content});
}

static sf_status add_leaves(struct gathering *self, const struct sf_leaves *leaves, uint32_t rank)
{
    struct sf_wholes *wholes = self->wholes;
    self->found |= leaves->found;
    wholes->unwrapped |= leaves->unwrapped;
    if (rank == 0)
        wholes->imported = json_incref(leaves->imported);
    SF_CHECK_MEMORY(json_object_update(wholes->beside, leaves->beside) == 0);
    json_object_clear(self->seen);
    for (size_t i = 0; i < leaves->count; i++)
        SF_TRY(add_leaf(self, &leaves->items[i], rank));
    return SF_OK;
}

/* Every rank is looked at, since the stages of a pipeline each have names of their own. */
static sf_status add_ranks(struct gathering *self, sf_reader *reader)
{
    for (uint32_t rank = 0; rank < sf_reader_contents(reader)->info->ranks; rank++) {
        const struct sf_contents *contents;
        struct sf_leaves leaves;
        SF_TRY(sf_reader_rank_contents(reader, rank, &contents));
        self->tensors = contents->tensors;
        self->fingerprints = sf_allocate(contents->tensor_count, sizeof *self->fingerprints);
        SF_CHECK_MEMORY(self->fingerprints);
        sf_status status = sf_leaves_list(contents, self->wholes->key, &leaves);
        if (status == SF_OK)
            status = sf_reader_rank_fingerprints(reader, rank, self->fingerprints);
        if (status == SF_OK)
            status = add_leaves(self, &leaves, rank);
        sf_leaves_free(&leaves);
        free(self->fingerprints);
        SF_TRY(status);
    }
    if (self->found)
        return SF_OK;
    json_t *beside = self->wholes->beside;
    struct sf_suggestion suggestion = {.typed = self->wholes->key};
    for (void *at = json_object_iter(beside); at; at = json_object_iter_next(beside, at))
        sf_suggestion_offer(&suggestion, json_object_iter_key(at));
    return sf_fail(SF_NOT_FOUND, "it has no key \"%.200s\"%s. It has %s", self->wholes->key,
                   sf_suggestion_hint(&suggestion, "").text,
                   json_object_size(beside) > 0 ? sf_format_names(beside).text : "no dict there");
}

/* ---- The shards must cover each tensor exactly ---- */

static int box_order(const struct sf_shard *x, const struct sf_shard *y)
{
    const struct sf_tensor *tensor = &x->stored->tensor;
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        if (sf_shard_start(x, i) != sf_shard_start(y, i))
            return SF_COMPARE(sf_shard_start(x, i), sf_shard_start(y, i));
    return list_order(tensor->shape, y->stored->tensor.shape, tensor->dimensions);
}

static int shard_order(const void *a, const void *b)
{
    const struct sf_shard *x = a;
    const struct sf_shard *y = b;
    int order = box_order(x, y);
    return order != 0 ? order : SF_COMPARE(x->rank, y->rank);
}

static bool meet_along(const struct sf_shard *x, const struct sf_shard *y, uint32_t i)
{
    return sf_shard_start(x, i) < sf_shard_start(y, i) + y->stored->tensor.shape[i] &&
           sf_shard_start(y, i) < sf_shard_start(x, i) + x->stored->tensor.shape[i];
}

static bool shards_overlap(const struct sf_whole *whole)
{
    const struct sf_shard *end = whole->shards + whole->shard_count;
    for (const struct sf_shard *x = whole->shards; x < end; x++)
        for (const struct sf_shard *y = x + 1; y < end && meet_along(x, y, 0); y++) {
            uint32_t i = 1;
            while (i < whole->dimensions && meet_along(x, y, i))
                i++;
            if (i == whole->dimensions)
                return true;
        }
    return false;
}

static sf_status measure(const struct sf_whole *whole, const int64_t *shape, uint64_t *bytes)
{
    struct sf_tensor dense = {.shape = shape,
                              .dimensions = whole->dimensions,
                              .item_bytes = whole->dtype->item_bytes,
                              .device = SF_HOST};
    const char *fault = sf_tensor_span(&dense, bytes);
    return fault ? sf_fail(SF_UNSUPPORTED, "%.200s: %s. Export other parts with --key", whole->name,
                           fault)
                 : SF_OK;
}

sf_status sf_whole_settle(struct sf_whole *whole)
{
    SF_TRY(measure(whole, whole->shape, &whole->bytes));
    sf_sort(whole->shards, whole->shard_count, sizeof *whole->shards, shard_order);
    size_t distinct = 0;
    uint64_t covered = 0;
    for (size_t i = 0; i < whole->shard_count && covered <= whole->bytes; i++) {
        if (distinct > 0 && box_order(&whole->shards[distinct - 1], &whole->shards[i]) == 0) {
            drop_copy(whole, &whole->shards[distinct - 1], &whole->shards[i]);
            continue;
        }
        uint64_t bytes = 0;
        SF_TRY(measure(whole, whole->shards[i].stored->tensor.shape, &bytes));
        covered += bytes;
        whole->shards[distinct++] = whole->shards[i];
    }
    whole->shard_count = distinct;
    if (covered == whole->bytes && (distinct < 2 || !shards_overlap(whole)))
        return SF_OK;
    return sf_fail(SF_MISMATCH,
                   "the shards of %.200s do not make up the whole tensor. Export other parts with "
                   "--key",
                   whole->name);
}

static sf_status refuse_what_differs(const struct sf_wholes *wholes)
{
    json_t *names = json_object();
    sf_status status = SF_OK;
    for (size_t i = 0; status == SF_OK && i < wholes->count; i++)
        if (wholes->items[i].differs)
            status = note(names, wholes->items[i].name, json_null());
    if (status == SF_OK && json_object_size(names) > 0)
        status = sf_fail(SF_MISMATCH,
                         "the ranks hold different values as %s, and a file could hold only one "
                         "rank's. Export other parts with --key, and read each rank's with "
                         "stillframe.load(rank=N)",
                         sf_format_names(names).text);
    json_decref(names);
    return status;
}

/* ---- Ties ---- */

static int view_order(const struct sf_shard *x, const struct sf_shard *y)
{
    const struct sf_stored_tensor *a = x->stored, *b = y->stored;
    int order = shard_order(x, y);
    return order != 0               ? order
           : a->buffer != b->buffer ? SF_COMPARE(a->buffer, b->buffer)
           : a->offset_bytes != b->offset_bytes
               ? SF_COMPARE(a->offset_bytes, b->offset_bytes)
               : list_order(a->tensor.strides, b->tensor.strides, a->tensor.dimensions);
}

static int identity_order(const struct sf_whole *x, const struct sf_whole *y)
{
    int order = x->dtype != y->dtype             ? SF_COMPARE(x->dtype, y->dtype)
                : x->dimensions != y->dimensions ? SF_COMPARE(x->dimensions, y->dimensions)
                                                 : SF_COMPARE(x->shard_count, y->shard_count);
    for (size_t i = 0; order == 0 && i < x->shard_count; i++)
        order = view_order(&x->shards[i], &y->shards[i]);
    return order;
}

static int tie_order(const void *a, const void *b)
{
    const struct sf_whole *x = *(const struct sf_whole *const *)a;
    const struct sf_whole *y = *(const struct sf_whole *const *)b;
    int order = identity_order(x, y);
    return order != 0 ? order : SF_COMPARE(x, y);
}

static sf_status find_ties(struct sf_wholes *wholes)
{
    struct sf_whole **sorted = sf_allocate(wholes->count, sizeof(struct sf_whole *));
    SF_CHECK_MEMORY(sorted);
    for (size_t i = 0; i < wholes->count; i++)
        sorted[i] = &wholes->items[i];
    sf_sort(sorted, wholes->count, sizeof(struct sf_whole *), tie_order);
    for (size_t i = 1, first = 0; i < wholes->count; i++)
        if (identity_order(sorted[first], sorted[i]) != 0)
            first = i;
        else if (sorted[i]->bytes > 0 && sf_may_name_tie(sorted[i]->name))
            sorted[i]->tied_to = sorted[first];
    free(sorted);
    return SF_OK;
}

sf_status sf_wholes_default_key(sf_reader *reader, const char **key)
{
    struct sf_leaves leaves;
    sf_status status = sf_leaves_list(sf_reader_contents(reader), SF_DEFAULT_KEY, &leaves);
    *key = "";
    for (size_t i = 0; i < leaves.count; i++) {
        const struct sf_leaf *leaf = &leaves.items[i];
        /* An entry "model" that is a single tensor is not a model. */
        if (leaf->composite ||
            (leaf->stored && strcmp(leaf->stored->tensor.name, SF_DEFAULT_KEY) != 0))
            *key = SF_DEFAULT_KEY;
    }
    sf_leaves_free(&leaves);
    return status;
}

sf_status sf_wholes_gather(sf_reader *reader, const char *key, struct sf_wholes *wholes)
{
    *wholes = (struct sf_wholes){.key = key,
                                 .beside = json_object(),
                                 .plain = json_object(),
                                 .unsupported = json_object(),
                                 .outside = json_object()};
    if (!key)
        SF_TRY(sf_wholes_default_key(reader, &wholes->key));
    struct gathering self = {.wholes = wholes, .numbers = json_object(), .seen = json_object()};
    sf_status status = add_ranks(&self, reader);
    json_decref(self.numbers);
    json_decref(self.seen);
    SF_TRY(status);
    for (size_t i = 0; i < wholes->count; i++)
        SF_TRY(sf_whole_settle(&wholes->items[i]));
    SF_TRY(refuse_what_differs(wholes));
    return find_ties(wholes);
}

void sf_wholes_convert(struct sf_wholes *wholes, const struct sf_dtype *dtype)
{
    for (size_t i = 0; i < wholes->count; i++) {
        struct sf_whole *whole = &wholes->items[i];
        if (sf_is_convertible(whole->dtype) && !whole->keeps_dtype) {
            whole->bytes = whole->bytes / whole->dtype->item_bytes * dtype->item_bytes;
            whole->dtype = dtype;
        }
    }
}

void sf_wholes_free(struct sf_wholes *wholes)
{
    for (size_t i = 0; i < wholes->count; i++) {
        free(wholes->items[i].name);
        free(wholes->items[i].shards);
    }
    free(wholes->items);
    for (size_t i = 0; i < wholes->block_count; i++)
        free(wholes->blocks[i]);
    free((void *)wholes->blocks);
    json_decref(wholes->outside);
    json_decref(wholes->beside);
    json_decref(wholes->plain);
    json_decref(wholes->unsupported);
    json_decref(wholes->imported);
    *wholes = (struct sf_wholes){0};
}
