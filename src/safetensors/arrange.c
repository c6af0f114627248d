/* Carries out the plan that Python stored. A piece of a tensor becomes views of its shards. */
#include "safetensors/arrange.h"

#include "safetensors/header.h"
#include "safetensors/names.h"

enum { MAX_PLAN_VALUES = 1 << 22, MAX_BLOCKS = 1 << 22, MAX_AXES = 8 };

struct arranging {
    struct sf_wholes *wholes; /* it gets the new items */
    struct sf_whole *sources; /* the old ones */
    json_t *numbers;          /* of the sources, by their names within the model */
    json_t *unplanned;        /* the names of those that the plan has not mentioned yet */
};

/* A box of a source, and where it goes. */
struct piece {
    const struct sf_whole *source;
    int64_t start[MAX_AXES], extent[MAX_AXES]; /* by the source's dimensions */
    int64_t axes[MAX_AXES];                    /* the source's dimension for each, or -1 */
    int64_t size[MAX_AXES], at[MAX_AXES];
};

struct view {
    struct sf_stored_tensor stored;
    int64_t shape[MAX_AXES], strides[MAX_AXES], offset[MAX_AXES];
};

static sf_status malformed(void)
{
    return sf_fail(SF_DAMAGED, "its plan of the model's weights is malformed");
}

/* Zeroed memory that lives as long as the wholes. */
static sf_status new_block(struct sf_wholes *wholes, size_t size, void *block)
{
    if (wholes->block_count == MAX_BLOCKS)
        return sf_fail(SF_UNSUPPORTED,
                       "its weights would be cut into over %d pieces. Export them to a file",
                       MAX_BLOCKS);
    SF_TRY(sf_grow(&wholes->blocks, wholes->block_count, &wholes->block_capacity, sizeof(void *)));
    void *made = sf_allocate(1, size);
    SF_CHECK_MEMORY(made);
    wholes->blocks[wholes->block_count++] = made;
    memcpy(block, (void *)&made, sizeof made);
    return SF_OK;
}

static sf_status find_source(struct arranging *self, const json_t *name,
                             const struct sf_whole **source)
{
    const char *text = sf_json_plain_text(name);
    if (!text)
        return malformed();
    const json_t *number = json_object_get(self->numbers, text);
    if (!number)
        return sf_fail(SF_MISMATCH,
                       "the model needs %.200s, which the snapshot lacks or safetensors cannot "
                       "hold. Export the tensors that it has to a file",
                       text);
    json_object_del(self->unplanned, text);
    *source = &self->sources[json_integer_value(number)];
    return SF_OK;
}

static sf_status read_list(const json_t *object, const char *key, uint32_t count, int64_t least,
                           int64_t *list)
{
    const json_t *items = json_object_get(object, key);
    if (!json_is_array(items) || json_array_size(items) != count || count > MAX_AXES)
        return malformed();
    for (uint32_t i = 0; i < count; i++) {
        const json_t *item = json_array_get(items, i);
        if (!json_is_integer(item) || (list[i] = json_integer_value(item)) < least)
            return malformed();
    }
    return SF_OK;
}

static sf_status read_piece(struct arranging *self, const json_t *json,
                            const struct sf_whole *whole, struct piece *piece)
{
    SF_TRY(find_source(self, json_object_get(json, "from"), &piece->source));
    const struct sf_whole *source = piece->source;
    SF_TRY(read_list(json, "start", source->dimensions, 0, piece->start));
    SF_TRY(read_list(json, "axes", whole->dimensions, -1, piece->axes));
    SF_TRY(read_list(json, "size", whole->dimensions, 1, piece->size));
    SF_TRY(read_list(json, "at", whole->dimensions, 0, piece->at));
    for (uint32_t i = 0; i < whole->dimensions; i++) {
        int64_t axis = piece->axes[i];
        if (piece->size[i] > whole->shape[i] - piece->at[i] || axis >= source->dimensions ||
            (axis < 0 ? piece->size[i] != 1 : piece->extent[axis] != 0))
            return malformed();
        if (axis >= 0)
            piece->extent[axis] = piece->size[i];
    }
    for (uint32_t i = 0; i < source->dimensions; i++) {
        piece->extent[i] += piece->extent[i] == 0;
        if (piece->extent[i] > source->shape[i] - piece->start[i])
            return malformed();
    }
    return SF_OK;
}

/* Adds the part of the piece that lies in that shard, if any does. */
static sf_status add_view(struct arranging *self, struct sf_whole *whole, const struct piece *piece,
                          const struct sf_shard *shard)
{
    const struct sf_tensor *tensor = &shard->stored->tensor;
    int64_t first[MAX_AXES] = {0}, count[MAX_AXES] = {0}, skipped = 0;
    for (uint32_t i = 0; i < tensor->dimensions; i++) {
        int64_t own = sf_shard_start(shard, i), own_end = own + tensor->shape[i];
        int64_t end = piece->start[i] + piece->extent[i];
        first[i] = own > piece->start[i] ? own : piece->start[i];
        count[i] = (own_end < end ? own_end : end) - first[i];
        if (count[i] <= 0)
            return SF_OK;
        skipped += (first[i] - own) * tensor->strides[i];
    }
    struct view *view;
    SF_TRY(new_block(self->wholes, sizeof *view, (void *)&view));
    for (uint32_t i = 0; i < whole->dimensions; i++) {
        int64_t axis = piece->axes[i];
        view->shape[i] = axis < 0 ? 1 : count[axis];
        view->strides[i] = axis < 0 ? 0 : tensor->strides[axis];
        view->offset[i] = piece->at[i] + (axis < 0 ? 0 : first[axis] - piece->start[axis]);
    }
    view->stored = *shard->stored;
    view->stored.offset_bytes += (uint64_t)skipped * tensor->item_bytes;
    view->stored.tensor.dimensions = whole->dimensions;
    view->stored.tensor.shape = view->shape;
    view->stored.tensor.strides = view->strides;
    view->stored.tensor.global_shape = whole->shape;
    view->stored.tensor.global_offset = view->offset;
    return sf_whole_add(whole, (struct sf_shard){&view->stored, shard->rank, shard->content});
}

static sf_status join_pieces(struct arranging *self, const json_t *json, struct sf_whole *whole)
{
    const json_t *pieces = json_object_get(json, "pieces");
    int64_t *shape;
    SF_TRY(new_block(self->wholes, MAX_AXES * sizeof *shape, (void *)&shape));
    whole->shape = shape;
    whole->dimensions = (uint32_t)json_array_size(json_object_get(json, "shape"));
    SF_TRY(read_list(json, "shape", whole->dimensions, 1, shape));
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        struct piece piece = {0};
        SF_TRY(read_piece(self, json_array_get(pieces, i), whole, &piece));
        if (whole->dtype && whole->dtype != piece.source->dtype)
            return sf_fail(SF_MISMATCH,
                           "the parts of %.200s have different dtypes. Export them to a file",
                           whole->name);
        whole->dtype = piece.source->dtype;
        whole->keeps_dtype |= piece.source->keeps_dtype;
        for (size_t j = 0; j < piece.source->shard_count; j++)
            SF_TRY(add_view(self, whole, &piece, &piece.source->shards[j]));
    }
    return whole->dtype ? sf_whole_settle(whole) : malformed();
}

static sf_status take_whole(struct arranging *self, const json_t *name, struct sf_whole *whole)
{
    const struct sf_whole *source;
    SF_TRY(find_source(self, name, &source));
    whole->dtype = source->dtype;
    whole->keeps_dtype = source->keeps_dtype;
    whole->shape = source->shape;
    whole->dimensions = source->dimensions;
    whole->bytes = source->bytes;
    for (size_t i = 0; i < source->shard_count; i++)
        SF_TRY(sf_whole_add(whole, source->shards[i]));
    return SF_OK;
}

static sf_status add_file(struct arranging *self, const char *stem, json_t *tensors)
{
    struct sf_wholes *wholes = self->wholes;
    char *own_stem;
    if (!sf_is_model_file_name(stem) || json_object_size(tensors) == 0)
        return malformed();
    SF_TRY(new_block(wholes, strlen(stem) + 1, (void *)&own_stem));
    memcpy(own_stem, stem, strlen(stem) + 1);
    const char *name;
    json_t *how;
    json_object_foreach (tensors, name, how) {
        if (strcmp(name, SF_HEADER_METADATA) == 0)
            return malformed();
        SF_TRY(sf_grow(&wholes->items, wholes->count, &wholes->capacity, sizeof *wholes->items));
        struct sf_whole *whole = &wholes->items[wholes->count++];
        *whole = (struct sf_whole){.stem = own_stem};
        SF_TRY(sf_copy_text(name, &whole->name));
        SF_TRY(json_is_object(how) ? join_pieces(self, how, whole) : take_whole(self, how, whole));
    }
    return SF_OK;
}

static sf_status list_sources(struct arranging *self, size_t count, const char *prefix)
{
    size_t length = strlen(prefix);
    for (size_t i = 0; i < count; i++) {
        const char *name = self->sources[i].name;
        if (strncmp(name, prefix, length) != 0)
            SF_CHECK_MEMORY(json_object_set_new(self->wholes->outside, name, json_null()) == 0);
        else
            SF_CHECK_MEMORY(json_object_set_new(self->numbers, name + length,
                                                json_integer((json_int_t)i)) == 0);
    }
    SF_CHECK_MEMORY(self->unplanned = json_copy(self->numbers));
    return SF_OK;
}

static sf_status follow(struct arranging *self, json_t *plan)
{
    const json_t *left_out = json_object_get(plan, "left_out");
    const char *stem;
    json_t *tensors;
    json_object_foreach (json_object_get(plan, "weights"), stem, tensors)
        SF_TRY(add_file(self, stem, tensors));
    for (size_t i = 0; i < json_array_size(left_out); i++) {
        const char *name = sf_json_plain_text(json_array_get(left_out, i));
        if (!name)
            return malformed();
        json_object_del(self->unplanned, name);
    }
    if (json_object_size(self->unplanned) > 0)
        return sf_fail(SF_MISMATCH,
                       "rank 0's model, which describes the folder, lacks %s. Export all of the "
                       "tensors to a file",
                       sf_format_names(self->unplanned).text);
    return self->wholes->count > 0 ? SF_OK : malformed();
}

static sf_status rearrange(struct sf_wholes *wholes, const char *prefix, json_t *plan)
{
    struct sf_wholes old = {.items = wholes->items, .count = wholes->count};
    struct arranging self = {.wholes = wholes, .sources = old.items, .numbers = json_object()};
    wholes->items = NULL;
    wholes->count = wholes->capacity = 0;
    /* The plan names all that the model needs, and it is an error if any of that is missing. */
    json_object_clear(wholes->unsupported);
    sf_status status = list_sources(&self, old.count, prefix);
    if (status == SF_OK)
        status = follow(&self, plan);
    json_decref(self.numbers);
    json_decref(self.unplanned);
    sf_wholes_free(&old);
    return status;
}

sf_status sf_arrange(sf_reader *reader, const struct sf_pretrained *model, struct sf_wholes *wholes)
{
    if (!model->plan) {
        for (size_t i = 0; i < wholes->count; i++)
            wholes->items[i].stem = model->stem ? model->stem : SF_MODEL_STEM;
        return SF_OK;
    }
    char *text;
    size_t size;
    json_t *plan = NULL;
    sf_status status = sf_pretrained_read(reader, model->plan, &text, &size);
    if (status == SF_OK)
        status = sf_parse_foreign_object(text, size, MAX_PLAN_VALUES, "its plan", &plan);
    free(text);
    if (status == SF_OK)
        status = rearrange(wholes, model->prefix, plan);
    json_decref(plan);
    return status;
}
