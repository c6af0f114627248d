/* Checks each entry of a header, and that the tensors fill the file exactly. */
#include "safetensors/header.h"

#include "base/bytes.h"
#include "base/util.h"
#include "safetensors/dtypes.h"
#include "store/tensor.h"

/* A parsed value takes up to a hundred times its text. This is enough for 400,000 tensors. */
enum { MAX_JSON_VALUES = 1 << 22 };

static size_t count_values(const char *text, size_t size)
{
    size_t count = 0;
    bool quoted = false;
    for (size_t i = 0; i < size; i++) {
        if (text[i] == '"')
            quoted = !quoted;
        else if (quoted)
            i += text[i] == '\\';
        else
            count += text[i] == ',' || text[i] == '[' || text[i] == '{';
    }
    return count;
}

sf_status sf_parse_foreign_object(const char *text, size_t size, size_t max_values,
                                  const char *what, json_t **object)
{
    *object = NULL;
    if (size > SF_MAX_HEADER_BYTES || count_values(text, size) > max_values)
        return sf_fail(SF_UNSUPPORTED, "%s passes the limit of 100 MB, or of %zu values", what,
                       max_values);
    json_error_t error;
    *object = json_loadb(text, size, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
    if (json_is_object(*object))
        return SF_OK;
    if (*object)
        return sf_fail(SF_DAMAGED, "%s is not a JSON object", what);
    if (json_error_code(&error) == json_error_out_of_memory)
        return sf_fail_memory();
    return sf_fail(SF_DAMAGED, "%s is not valid JSON at byte %d: %s", what, error.position,
                   error.text);
}

const char *sf_json_plain_text(const json_t *json)
{
    const char *text = json_string_value(json);
    return text && strlen(text) == json_string_length(json) ? text : NULL;
}

static bool are_whole_numbers(const json_t *list)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (!json_is_integer(item) || json_integer_value(item) < 0)
            return false;
    }
    return json_is_array(list);
}

static sf_status parse_shape(const json_t *shape, const struct sf_dtype *dtype, int64_t *sizes,
                             struct sf_tensor *tensor, uint64_t *bytes)
{
    if (!are_whole_numbers(shape))
        return sf_fail(SF_DAMAGED, "its shape is not a list of whole numbers");
    size_t count = json_array_size(shape);
    for (size_t i = 0; i < count; i++)
        sizes[i] = json_integer_value(json_array_get(shape, i));
    if (dtype->packed > 1) {
        if (count == 0 || sizes[count - 1] % dtype->packed != 0)
            return sf_fail(SF_UNSUPPORTED, "its rows of %s do not fill whole bytes", dtype->code);
        sizes[count - 1] /= dtype->packed;
    }
    tensor->shape = sizes;
    tensor->dimensions = (uint32_t)count;
    const char *fault = sf_tensor_span(tensor, bytes);
    return fault ? sf_fail(SF_DAMAGED, "%s", fault) : SF_OK;
}

static sf_status parse_tensor(const char *name, const json_t *json, int64_t *sizes,
                              struct sf_header_tensor *entry)
{
    if (strlen(name) > SF_MAX_HEADER_NAME_BYTES)
        return sf_fail(SF_UNSUPPORTED, "its name is longer than %d bytes",
                       SF_MAX_HEADER_NAME_BYTES);
    const char *code = sf_json_plain_text(json_object_get(json, "dtype"));
    if (!code)
        return sf_fail(SF_DAMAGED, "it has no dtype");
    const struct sf_dtype *dtype = sf_dtype_by_code(code);
    if (!dtype)
        return sf_fail(SF_UNSUPPORTED, "its dtype, %.40s, is not one that PyTorch has", code);
    entry->tensor = (struct sf_tensor){
        .name = name, .dtype = dtype->name, .item_bytes = dtype->item_bytes, .device = SF_HOST};
    uint64_t bytes = 0;
    SF_TRY(parse_shape(json_object_get(json, "shape"), dtype, sizes, &entry->tensor, &bytes));

    const json_t *offsets = json_object_get(json, "data_offsets");
    if (json_array_size(offsets) != 2 || !are_whole_numbers(offsets))
        return sf_fail(SF_DAMAGED, "its data_offsets are not two whole numbers");
    entry->begin = (uint64_t)json_integer_value(json_array_get(offsets, 0));
    entry->end = (uint64_t)json_integer_value(json_array_get(offsets, 1));
    if (entry->end < entry->begin || entry->end - entry->begin != bytes)
        return sf_fail(SF_DAMAGED,
                       "%s needs %" PRIu64 " bytes, and its data_offsets are %" PRIu64
                       " to %" PRIu64,
                       sf_tensor_format(&entry->tensor).text, bytes, entry->begin, entry->end);
    return SF_OK;
}

static sf_status parse_metadata(json_t *json, struct sf_header *header)
{
    if (json_is_null(json))
        return SF_OK;
    if (!json_is_object(json))
        return sf_fail(SF_DAMAGED, "its " SF_HEADER_METADATA " is not an object");
    const char *key;
    json_t *value;
    json_object_foreach (json, key, value)
        if (!json_is_string(value))
            return sf_fail(SF_DAMAGED, "\"%.200s\" in its " SF_HEADER_METADATA " is not a string",
                           key);
    header->metadata = json;
    return SF_OK;
}

static sf_status parse_entries(struct sf_header *header)
{
    const char *name;
    json_t *json;
    size_t size_count = 0;
    json_object_foreach (header->json, name, json)
        size_count += json_array_size(json_object_get(json, "shape"));
    header->tensors = sf_allocate(json_object_size(header->json), sizeof *header->tensors);
    int64_t *sizes = header->sizes = sf_allocate(size_count, sizeof *sizes);
    SF_CHECK_MEMORY(header->tensors && sizes);
    json_object_foreach (header->json, name, json) {
        if (strcmp(name, SF_HEADER_METADATA) == 0) {
            SF_TRY(parse_metadata(json, header));
            continue;
        }
        struct sf_header_tensor *entry = &header->tensors[header->tensor_count++];
        sf_status status = parse_tensor(name, json, sizes, entry);
        if (status != SF_OK) {
            sf_error_prefix("tensor \"%.200s\"", name);
            return status;
        }
        sizes += entry->tensor.dimensions;
    }
    return SF_OK;
}

static int byte_order(const void *a, const void *b)
{
    const struct sf_header_tensor *x = a;
    const struct sf_header_tensor *y = b;
    return x->begin != y->begin ? SF_COMPARE(x->begin, y->begin)
           : x->end != y->end   ? SF_COMPARE(x->end, y->end)
                                : strcmp(x->tensor.name, y->tensor.name);
}

static sf_status place_tensors(struct sf_header *header, const uint8_t *data, uint64_t data_bytes)
{
    sf_sort(header->tensors, header->tensor_count, sizeof *header->tensors, byte_order);
    uint64_t end = 0;
    for (size_t i = 0; i < header->tensor_count; i++) {
        struct sf_header_tensor *entry = &header->tensors[i];
        if (entry->begin < end)
            return sf_fail(SF_DAMAGED, "tensors \"%.200s\" and \"%.200s\" overlap",
                           entry[-1].tensor.name, entry->tensor.name);
        if (entry->begin > end)
            return sf_fail(SF_DAMAGED,
                           "there is a hole of %" PRIu64 " bytes before tensor \"%.200s\"",
                           entry->begin - end, entry->tensor.name);
        if (entry->end > data_bytes)
            return sf_fail(SF_DAMAGED,
                           "it is cut short: tensor \"%.200s\" ends %" PRIu64 " bytes past its end",
                           entry->tensor.name, entry->end - data_bytes);
        entry->tensor.data = (void *)(data + entry->begin);
        end = entry->end;
    }
    return end == data_bytes ? SF_OK
                             : sf_fail(SF_DAMAGED, "its last %" PRIu64 " bytes belong to no tensor",
                                       data_bytes - end);
}

/* Names what people often hold when they think that they have a safetensors file. */
static sf_status refuse_other_format(const uint8_t *start)
{
    if (memcmp(start, "version ", SF_HEADER_PREFIX_BYTES) == 0)
        return sf_fail(SF_INVALID, "it is a Git LFS pointer. Run `git lfs pull`");
    if (memcmp(start, "PK\3\4", 4) == 0 || memcmp(start, "\x80\2\x8a\n", 4) == 0)
        return sf_fail(SF_INVALID, "it looks like a file of torch.save. In Python, pass "
                                   "torch.load(FILE, weights_only=True) to stillframe.save()");
    return sf_fail(SF_INVALID,
                   "it is not a safetensors file. Name one, or its index or its folder. For "
                   "another format, load it in Python and pass the tensors to stillframe.save()");
}

sf_status sf_header_parse(const uint8_t *file, uint64_t file_bytes, struct sf_header *header)
{
    *header = (struct sf_header){0};
    struct sf_decoder in = {.at = file, .left = file_bytes};
    uint64_t length = sf_get_u64(&in);
    if (in.failed)
        return sf_fail(SF_DAMAGED,
                       "it is not a whole safetensors file: it has %" PRIu64
                       " bytes, too few for a header",
                       file_bytes);
    /* A header is JSON, and its length has zeros in its high bytes, as text has not. */
    bool starts_as_json = in.left == 0 || (*in.at && strchr("{[ \t\r\n", *in.at));
    bool only_too_long = length <= in.left && length > SF_MAX_HEADER_BYTES;
    if (!only_too_long && (!starts_as_json || memchr(file, 0, SF_HEADER_PREFIX_BYTES) == NULL))
        return refuse_other_format(file);
    if (length > in.left || length > SF_MAX_HEADER_BYTES)
        return sf_fail(SF_DAMAGED, "its header claims %" PRIu64 " bytes, and %s", length,
                       length > in.left ? "the file is shorter" : "the limit is 100 MB");
    SF_TRY(sf_parse_foreign_object((const char *)in.at, length, MAX_JSON_VALUES, "its header",
                                   &header->json));
    SF_TRY(parse_entries(header));
    return place_tensors(header, in.at + length, in.left - length);
}

void sf_header_free(struct sf_header *header)
{
    json_decref(header->json);
    free(header->tensors);
    free(header->sizes);
    *header = (struct sf_header){0};
}
