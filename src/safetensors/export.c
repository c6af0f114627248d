/* Lays out a safetensors file and its header, and has the tiles copied into it. */
#include "safetensors/export.h"

#include "safetensors/header.h"
#include "safetensors/tiles.h"

#include <endian.h>

enum { LARGEST_ITEM_BYTES = 8 };
#define MAX_FILE_BYTES ((uint64_t)1 << 62)

struct layout {
    json_t *header;
    struct sf_placed_shard *shards; /* their offsets count from the end of the header, at first */
    size_t shard_count, capacity;
    uint64_t data_bytes;
};

uint64_t sf_export_bytes(const struct sf_wholes *wholes)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < wholes->count; i++)
        bytes += wholes->items[i].tied_to ? 0 : wholes->items[i].bytes;
    return bytes;
}

/* Ties are noted as safetensors' save_model() does. Older transformers insist on a format. */
static sf_status add_metadata(struct layout *layout, const struct sf_wholes *wholes)
{
    const json_t *pairs = json_object_get(wholes->imported, "metadata");
    json_t *metadata = wholes->imported ? json_object() : json_pack("{ss}", "format", "pt");
    SF_CHECK_MEMORY(json_object_set_new(layout->header, SF_HEADER_METADATA, metadata) == 0);
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i);
        json_t *value = json_array_get(pair, 1);
        if (!json_is_string(value) ||
            json_object_set(metadata, json_string_value(json_array_get(pair, 0)), value) != 0)
            return sf_fail(SF_DAMAGED, "its imported metadata is malformed");
    }
    for (size_t i = 0; i < wholes->count; i++) {
        const struct sf_whole *whole = &wholes->items[i];
        if (whole->tied_to &&
            json_object_set_new(metadata, whole->name, json_string(whole->tied_to->name)) != 0)
            return sf_fail_memory();
    }
    if (!json_is_array(pairs) && json_object_size(metadata) == 0)
        json_object_del(layout->header, SF_HEADER_METADATA);
    return SF_OK;
}

static json_t *shape_json(const struct sf_whole *whole)
{
    json_t *shape = json_array();
    for (uint32_t i = 0; i < whole->dimensions; i++) {
        int64_t packed = i + 1 == whole->dimensions ? whole->dtype->packed : 1;
        if (json_array_append_new(shape, json_integer(whole->shape[i] * packed)) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return shape;
}

static sf_status add_tensor(struct layout *layout, const struct sf_whole *whole)
{
    uint64_t begin = layout->data_bytes, end = layout->data_bytes += whole->bytes;
    if (end > MAX_FILE_BYTES)
        return sf_fail(SF_UNSUPPORTED, "no file can hold its tensors. Export parts with --key");
    json_t *entry =
        json_pack("{ss so s[II]}", "dtype", whole->dtype->code, "shape", shape_json(whole),
                  "data_offsets", (json_int_t)begin, (json_int_t)end);
    SF_CHECK_MEMORY(json_object_set_new(layout->header, whole->name, entry) == 0);
    for (size_t i = 0; i < whole->shard_count; i++) {
        SF_TRY(sf_grow(&layout->shards, layout->shard_count, &layout->capacity,
                       sizeof *layout->shards));
        layout->shards[layout->shard_count++] =
            (struct sf_placed_shard){whole, &whole->shards[i], begin};
    }
    return SF_OK;
}

/* The format allows no padding, so larger items go first, and every tensor is aligned. */
static sf_status lay_out(struct layout *layout, const struct sf_wholes *wholes)
{
    SF_TRY(add_metadata(layout, wholes));
    for (uint32_t item_bytes = LARGEST_ITEM_BYTES; item_bytes > 0; item_bytes /= 2)
        for (size_t i = 0; i < wholes->count; i++)
            if (wholes->items[i].dtype->item_bytes == item_bytes && !wholes->items[i].tied_to)
                SF_TRY(add_tensor(layout, &wholes->items[i]));
    return SF_OK;
}

/* Renders all that comes before the tensors. The caller frees it. */
static sf_status render_start(const json_t *header, char **start, size_t *size)
{
    size_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    uint64_t padded = sf_align_up(length, LARGEST_ITEM_BYTES), prefix = htole64(padded);
    if (padded > SF_MAX_HEADER_BYTES)
        return sf_fail(SF_UNSUPPORTED, "its header would pass the limit of 100 MB. Export parts "
                                       "with --key");
    *size = sizeof prefix + padded;
    if (length == 0 || !(*start = malloc(*size)))
        return sf_fail_memory();
    memset(mempcpy(*start, &prefix, sizeof prefix), ' ', padded);
    return json_dumpb(header, *start + sizeof prefix, length, JSON_COMPACT) == length
               ? SF_OK
               : sf_fail_memory();
}

sf_status sf_export_draft(sf_reader *reader, const struct sf_wholes *wholes, const char *path,
                          uint64_t window_bytes, struct sf_progress progress,
                          struct sf_output *output)
{
    *output = (struct sf_output){.folder = -1, .fd = -1};
    struct layout layout = {.header = json_object()};
    char *start = NULL;
    size_t start_bytes = 0;
    sf_status status = lay_out(&layout, wholes);
    if (status == SF_OK)
        status = render_start(layout.header, &start, &start_bytes);
    json_decref(layout.header);
    if (status != SF_OK)
        goto free_layout;
    for (size_t i = 0; i < layout.shard_count; i++)
        layout.shards[i].offset += start_bytes;

    status = sf_output_open(output, path, start_bytes + layout.data_bytes);
    if (status == SF_OK)
        status = sf_output_write(output, 0, start, start_bytes);
    if (status == SF_OK)
        status = sf_tiles_copy(reader, layout.shards, layout.shard_count, window_bytes, output,
                               progress);
    if (status == SF_OK)
        status = sf_output_finish(output);
free_layout:
    free(layout.shards);
    free(start);
    return status;
}

sf_status sf_export_write(sf_reader *reader, const struct sf_wholes *wholes, const char *path,
                          uint64_t window_bytes, struct sf_progress progress)
{
    struct sf_output output;
    sf_status status = sf_export_draft(reader, wholes, path, window_bytes, progress, &output);
    if (status == SF_OK)
        status = sf_output_publish(&output);
    sf_output_close(&output);
    return status;
}
