/* Chooses among the models that rank 0 has described, and reads their files. */
#include "safetensors/pretrained.h"

#include "safetensors/convert.h"
#include "safetensors/header.h"
#include "safetensors/leaves.h"
#include "safetensors/names.h"

#include <ctype.h>
#include <fnmatch.h>

#define LIGHTNING_KEY "state_dict"
enum { MAX_PART_BYTES = 200, MAX_PARTS = 3, MAX_PATTERNS = 1024 };

static sf_status malformed(void)
{
    return sf_fail(SF_DAMAGED, "its description of the model is malformed");
}

static json_t *records_of(sf_reader *reader)
{
    json_t *document = sf_document_of(sf_reader_contents(reader));
    json_t *records = json_incref(json_object_get(document, SF_PRETRAINED_RECORD));
    json_decref(document);
    return records;
}

bool sf_has_pretrained(sf_reader *reader)
{
    json_t *records = records_of(reader);
    bool any = json_array_size(records) > 0;
    json_decref(records);
    return any;
}

static const char *text_in(const json_t *record, const char *key)
{
    return sf_json_plain_text(json_object_get(record, key));
}

static bool is_under(const char *path, const char *key)
{
    size_t length = strlen(key);
    return length == 0 || (strncmp(path, key, length) == 0 && strchr("/.", path[length]));
}

/* Fills `found` with the records under the key, by their models' paths. */
static sf_status list_under(json_t *records, const char *key, json_t *found)
{
    for (size_t i = 0; i < json_array_size(records); i++) {
        json_t *record = json_array_get(records, i);
        const char *path = text_in(record, "path");
        if (!path)
            return malformed();
        if (is_under(path, key))
            SF_CHECK_MEMORY(json_object_set(found, path, record) == 0);
    }
    return SF_OK;
}

static sf_status list_candidates(sf_reader *reader, json_t *records, const char *key, json_t *found)
{
    if (!key) {
        /* Beside an entry "model" of another kind, a teacher must not be taken for the model. */
        SF_TRY(sf_wholes_default_key(reader, &key));
        SF_TRY(*key ? SF_OK : list_under(records, LIGHTNING_KEY, found));
    }
    return json_object_size(found) > 0 ? SF_OK : list_under(records, key, found);
}

static sf_status take(json_t *record, struct sf_pretrained *model)
{
    const char *refusal = text_in(record, "refusal");
    if (refusal)
        return sf_fail(SF_UNSUPPORTED,
                       "%.200s cannot be written as a folder: %.1000s. Restore it in Python and "
                       "call save_pretrained(), or export its tensors to a file",
                       text_in(record, "path"), refusal);
    *model = (struct sf_pretrained){.record = json_incref(record),
                                    .key = text_in(record, "key"),
                                    .prefix = text_in(record, "prefix"),
                                    .stem = text_in(record, "stem"),
                                    .plan = json_object_get(record, "plan"),
                                    .files = json_object_get(record, "files")};
    if (!model->key || !model->prefix || !json_is_object(model->files) ||
        json_object_size(model->files) > SF_MAX_MODEL_FILES ||
        !(model->plan || (model->stem && sf_is_model_file_name(model->stem))))
        return malformed();
    const char *name;
    json_t *number;
    json_object_foreach (model->files, name, number)
        if (!sf_is_model_file_name(name) || strstr(name, SF_WEIGHTS_ENDING))
            return sf_fail(SF_DAMAGED, "it names a file \"%.200s\", which no model has", name);
    return SF_OK;
}

sf_status sf_pretrained_find(sf_reader *reader, const char *key, struct sf_pretrained *model)
{
    *model = (struct sf_pretrained){0};
    json_t *records = records_of(reader), *found = json_object();
    sf_status status = list_candidates(reader, records, key, found);
    if (status == SF_OK && json_object_size(found) > 1)
        status = sf_fail(SF_INVALID, "it holds several models: %s. Name one with --key",
                         sf_format_names(found).text);
    if (status == SF_OK && json_object_size(found) == 1)
        status = take(json_object_iter_value(json_object_iter(found)), model);
    json_decref(found);
    json_decref(records);
    return status;
}

void sf_pretrained_free(struct sf_pretrained *model)
{
    json_decref(model->record);
    *model = (struct sf_pretrained){0};
}

/* The tensor's name within the model at that path below the key. NULL if it is not the model's. */
static const char *name_within(const char *name, const char *path)
{
    if (!*path)
        return name;
    for (; *path; path++, name++)
        if (*name != (*path == '/' ? '.' : *path))
            return NULL;
    return *name == '.' ? name + 1 : NULL;
}

static sf_status find_match(const json_t *patterns, const char *name, bool *matches)
{
    if (json_array_size(patterns) > MAX_PATTERNS)
        return malformed();
    for (size_t i = 0; i < json_array_size(patterns); i++) {
        const char *pattern = sf_json_plain_text(json_array_get(patterns, i));
        if (!pattern || strlen(pattern) > MAX_PART_BYTES)
            return malformed();
        *matches |= fnmatch(pattern, name, 0) == 0;
    }
    return SF_OK;
}

static sf_status keep_float32(const json_t *record, const struct sf_dtype *dtype,
                              struct sf_wholes *wholes)
{
    const char *stem = text_in(record, "stem"),
               *path = text_in(record, "path") + strlen(wholes->key);
    const json_t *patterns = json_object_get(json_object_get(record, "float32"), dtype->name);
    if (stem && strcmp(stem, SF_ADAPTER_STEM) == 0)
        return SF_OK;
    path += *wholes->key && *path;
    for (size_t i = 0; i < wholes->count; i++) {
        struct sf_whole *whole = &wholes->items[i];
        const char *name = name_within(whole->name, path);
        if (!name || !sf_is_convertible(whole->dtype) || whole->dtype == dtype)
            continue;
        if (!json_is_array(patterns))
            return sf_fail(SF_UNSUPPORTED,
                           "transformers keeps some models' modules in float32, and this snapshot "
                           "does not say which, as an import cannot. Leave out --dtype, and give "
                           "from_pretrained() the dtype");
        SF_TRY(find_match(patterns, name, &whole->keeps_dtype));
    }
    return SF_OK;
}

sf_status sf_pretrained_keep_float32(sf_reader *reader, const struct sf_dtype *dtype,
                                     struct sf_wholes *wholes)
{
    if (dtype->item_bytes == sizeof(float))
        return SF_OK;
    json_t *records = records_of(reader), *found = json_object(), *record;
    const char *path;
    sf_status status = list_under(records, wholes->key, found);
    json_object_foreach (found, path, record)
        if (status == SF_OK)
            status = keep_float32(record, dtype, wholes);
    json_decref(found);
    json_decref(records);
    return status;
}

sf_status sf_pretrained_read(sf_reader *reader, const json_t *number, char **bytes, size_t *size)
{
    const struct sf_contents *contents = sf_reader_contents(reader);
    uint64_t row = (uint64_t)json_integer_value(number);
    *bytes = NULL;
    if (!json_is_integer(number) || row >= contents->tensor_count ||
        contents->tensors[row].span_bytes > SF_MAX_MODEL_FILE_BYTES)
        return malformed();
    const struct sf_stored_tensor *stored = &contents->tensors[row];
    *size = stored->span_bytes;
    SF_CHECK_MEMORY(*bytes = sf_allocate(*size + 1, 1));
    struct sf_target target = {stored->buffer, stored->offset_bytes, *size, *bytes, SF_HOST};
    return *size > 0 ? sf_reader_read(reader, &target, 1) : SF_OK;
}

bool sf_is_model_file_name(const char *name)
{
    for (const char *at = name; *at; at++)
        if (iscntrl((unsigned char)*at) || *at == '\\')
            return false;
    for (size_t parts = 1; parts <= MAX_PARTS; parts++) {
        size_t length = strcspn(name, "/");
        if (length == 0 || length > MAX_PART_BYTES || *name == '.')
            return false;
        if (!name[length])
            return true;
        name += length + 1;
    }
    return false;
}
