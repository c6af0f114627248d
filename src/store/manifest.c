/* Encodes and decodes a manifest. */
#include "store/manifest.h"

#include "store/tensor.h"
#include "volume/record.h"

enum { MIN_NAME_BYTES = 32, MIN_TENSOR_BYTES = 34 };

static void put_list(struct sf_encoder *out, const int64_t *list, uint32_t length)
{
    for (uint32_t i = 0; list && i < length; i++)
        sf_put_u64(out, (uint64_t)list[i]);
}

static void put_tensor(struct sf_encoder *out, const struct sf_stored_tensor *stored)
{
    const struct sf_tensor *tensor = &stored->tensor;
    sf_put_text(out, tensor->name);
    sf_put_text(out, tensor->dtype);
    sf_put_u32(out, tensor->item_bytes);
    sf_put_u32(out, (uint32_t)tensor->device);
    sf_put_u32(out, tensor->flags | (tensor->global_shape ? SF_STORED_SHARD : 0));
    sf_put_u32(out, tensor->dimensions);
    sf_put_u64(out, stored->buffer);
    sf_put_u64(out, stored->offset_bytes);
    put_list(out, tensor->shape, tensor->dimensions);
    put_list(out, tensor->strides, tensor->dimensions);
    put_list(out, tensor->global_shape, tensor->dimensions);
    put_list(out, tensor->global_offset, tensor->dimensions);
}

sf_status sf_manifest_encode(const struct sf_manifest *manifest, struct sf_encoder *out)
{
    sf_put_u64(out, manifest->segment_count);
    for (size_t i = 0; i < manifest->segment_count; i++)
        sf_put_text(out, sf_name_format(&manifest->segments[i]).text);
    sf_put_u64(out, manifest->buffer_count);
    for (size_t i = 0; i < manifest->buffer_count; i++)
        sf_put_u64(out, manifest->buffer_bytes[i]);
    for (size_t i = 0; i < manifest->chunk_count; i++) {
        sf_put_u32(out, manifest->chunk_segments[i]);
        sf_put_chunk(out, &manifest->chunks[i]);
    }
    uint64_t dimensions = 0;
    for (size_t i = 0; i < manifest->tensor_count; i++)
        dimensions += manifest->tensors[i].tensor.dimensions;
    sf_put_u64(out, manifest->tensor_count);
    sf_put_u64(out, dimensions);
    for (size_t i = 0; i < manifest->tensor_count; i++)
        put_tensor(out, &manifest->tensors[i]);
    sf_put_text(out, manifest->values);
    if (out->size > SF_MAX_MANIFEST_BYTES)
        return sf_fail(SF_INVALID, "the manifest passes the limit of 4 GiB. Use fewer tensors");
    return out->failed ? sf_fail_memory() : SF_OK;
}

sf_status sf_manifest_number_chunks(struct sf_manifest *manifest)
{
    manifest->first_chunk = sf_allocate(manifest->buffer_count, sizeof *manifest->first_chunk);
    SF_CHECK_MEMORY(manifest->first_chunk);
    for (size_t i = 0; i < manifest->buffer_count; i++) {
        manifest->first_chunk[i] = manifest->chunk_count;
        manifest->chunk_count +=
            sf_divide_up(sf_min(manifest->buffer_bytes[i], SF_MAX_SPAN_BYTES), SF_CHUNK_BYTES);
    }
    return SF_OK;
}

sf_status sf_manifest_allocate_chunks(struct sf_manifest *manifest)
{
    manifest->chunks = sf_allocate(manifest->chunk_count, sizeof *manifest->chunks);
    manifest->chunk_segments = sf_allocate(manifest->chunk_count, sizeof *manifest->chunk_segments);
    return manifest->chunks && manifest->chunk_segments ? SF_OK : sf_fail_memory();
}

size_t sf_manifest_data_segments(const struct sf_manifest *manifest)
{
    size_t count = 0;
    while (count < manifest->segment_count && manifest->segments[count].kind == SF_KIND_DATA)
        count++;
    return count;
}

static sf_status get_segments(struct sf_decoder *in, struct sf_manifest *manifest)
{
    manifest->segment_count = sf_get_count(in, MIN_NAME_BYTES, SF_MAX_SEGMENTS);
    manifest->segments = sf_allocate(manifest->segment_count, sizeof *manifest->segments);
    SF_CHECK_MEMORY(manifest->segments);
    for (size_t i = 0; i < manifest->segment_count; i++)
        if (!sf_name_parse(sf_get_text(in, SF_SEGMENT_NAME_BYTES - 1), &manifest->segments[i]))
            in->failed = true;
    size_t data_count = sf_manifest_data_segments(manifest);
    in->failed |= manifest->segment_count - data_count > SF_MAX_PEERS;
    for (size_t i = data_count; i < manifest->segment_count; i++)
        in->failed |= manifest->segments[i].kind != SF_KIND_MANIFEST;
    return SF_OK;
}

static sf_status get_buffers(struct sf_decoder *in, struct sf_manifest *manifest,
                             bool *unknown_codec)
{
    manifest->buffer_count = sf_get_count(in, sizeof(uint64_t), SF_MAX_TENSORS);
    manifest->buffer_bytes = sf_allocate(manifest->buffer_count, sizeof *manifest->buffer_bytes);
    SF_CHECK_MEMORY(manifest->buffer_bytes);
    for (size_t i = 0; i < manifest->buffer_count; i++)
        manifest->buffer_bytes[i] = sf_get_u64(in);
    SF_TRY(sf_manifest_number_chunks(manifest));
    in->failed |= manifest->chunk_count > sf_min(SF_MAX_CHUNKS, in->left / SF_CHUNK_ENTRY_BYTES);
    if (in->failed)
        return SF_OK;

    SF_TRY(sf_manifest_allocate_chunks(manifest));
    size_t number = 0;
    for (size_t i = 0; i < manifest->buffer_count; i++) {
        for (uint64_t left = manifest->buffer_bytes[i]; left > 0; number++) {
            uint64_t size = sf_min(left, SF_CHUNK_BYTES);
            left -= size;
            manifest->chunk_segments[number] = sf_get_u32(in);
            struct sf_chunk chunk = manifest->chunks[number] = sf_get_chunk(in);
            *unknown_codec |= chunk.codec > SF_CODEC_FLOAT;
            in->failed |=
                manifest->chunk_segments[number] >= manifest->segment_count ||
                (chunk.codec == SF_CODEC_NONE && chunk.stored_bytes != size) ||
                (chunk.codec != SF_CODEC_NONE &&
                 manifest->segments[manifest->chunk_segments[number]].kind != SF_KIND_DATA);
        }
    }
    return SF_OK;
}

static const int64_t *get_list(struct sf_decoder *in, int64_t **room, uint32_t length)
{
    int64_t *list = *room;
    for (uint32_t i = 0; i < length; i++)
        list[i] = (int64_t)sf_get_u64(in);
    *room += length;
    return list;
}

static bool get_tensor(struct sf_decoder *in, const struct sf_manifest *manifest, int64_t **room,
                       size_t *dimensions_left, struct sf_stored_tensor *stored)
{
    struct sf_tensor *tensor = &stored->tensor;
    tensor->name = sf_get_text(in, SF_MAX_NAME_BYTES);
    tensor->dtype = sf_get_text(in, SF_MAX_DTYPE_BYTES);
    tensor->item_bytes = sf_get_u32(in);
    tensor->device = (int32_t)sf_get_u32(in);
    tensor->flags = sf_get_u32(in);
    tensor->dimensions = sf_get_u32(in);
    stored->buffer = sf_get_u64(in);
    stored->offset_bytes = sf_get_u64(in);
    if (tensor->dimensions > *dimensions_left || stored->buffer >= manifest->buffer_count)
        return false;
    *dimensions_left -= tensor->dimensions;
    tensor->shape = get_list(in, room, tensor->dimensions);
    tensor->strides = get_list(in, room, tensor->dimensions);
    if (tensor->flags & SF_STORED_SHARD) {
        tensor->global_shape = get_list(in, room, tensor->dimensions);
        tensor->global_offset = get_list(in, room, tensor->dimensions);
    }
    uint64_t size = manifest->buffer_bytes[stored->buffer];
    return !sf_tensor_span(tensor, &stored->span_bytes) && stored->offset_bytes <= size &&
           stored->span_bytes <= size - stored->offset_bytes;
}

static sf_status get_tensors(struct sf_decoder *in, struct sf_manifest *manifest)
{
    manifest->tensor_count = sf_get_count(in, MIN_TENSOR_BYTES, SF_MAX_TENSORS);
    size_t dimensions = sf_get_count(in, 2 * sizeof(int64_t), SIZE_MAX);
    manifest->tensors = sf_allocate(manifest->tensor_count, sizeof *manifest->tensors);
    int64_t *room = manifest->numbers = sf_allocate(SF_LISTS_PER_TENSOR * dimensions, sizeof *room);
    SF_CHECK_MEMORY(manifest->tensors && room);
    for (size_t i = 0; i < manifest->tensor_count && !in->failed; i++)
        if (!get_tensor(in, manifest, &room, &dimensions, &manifest->tensors[i]))
            in->failed = true;
    return SF_OK;
}

sf_status sf_manifest_decode(const char *name, uint8_t *data, size_t size,
                             struct sf_manifest *manifest)
{
    *manifest = (struct sf_manifest){0};
    manifest->text = data;
    struct sf_decoder in = {.at = data, .left = size};
    bool unknown_codec = false;
    SF_TRY(get_segments(&in, manifest));
    SF_TRY(get_buffers(&in, manifest, &unknown_codec));
    SF_TRY(get_tensors(&in, manifest));
    manifest->values = sf_get_text(&in, SF_MAX_VALUES_BYTES);
    if (in.failed || in.left > 0)
        return sf_fail(SF_DAMAGED, "%s is not a manifest", name);
    return unknown_codec ? sf_fail_newer(name) : SF_OK;
}

sf_status sf_manifest_read(struct sf_volume *volume, const struct sf_name *name,
                           const struct sf_digest *digest, struct sf_manifest *manifest,
                           size_t *size)
{
    *manifest = (struct sf_manifest){0};
    struct sf_name_text file = sf_name_format(name);
    uint8_t *data;
    sf_status status = sf_record_read(volume, file.text, SF_MAX_MANIFEST_BYTES, &data, size);
    SF_TRY(status == SF_NOT_FOUND ? sf_fail(status, "%s is missing", file.text) : status);
    if (!digest || sf_digest_equal(*digest, sf_digest_of(data, *size)))
        return sf_manifest_decode(file.text, data, *size, manifest);
    free(data);
    return sf_fail(SF_DAMAGED, "%s is not the one that was committed", file.text);
}

void sf_manifest_free(struct sf_manifest *manifest)
{
    free(manifest->segments);
    free(manifest->buffer_bytes);
    free(manifest->first_chunk);
    free(manifest->chunks);
    free(manifest->chunk_segments);
    free(manifest->tensors);
    free(manifest->text);
    free(manifest->numbers);
    *manifest = (struct sf_manifest){0};
}
