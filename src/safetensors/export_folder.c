/* Divides the weights into shards, and drafts them and the model's other files in a folder. */
#include "safetensors/export_folder.h"

#include "safetensors/folder.h"

#include <regex.h>

/* ---- The config. It is edited as text, since Python writes numbers that are not JSON. ---- */

static sf_status replace_dtypes(const char *text, const char *dtype, FILE *out)
{
    regex_t pattern;
    regmatch_t found[3];
    SF_CHECK_MEMORY(regcomp(&pattern,
                            "\"(torch_)?dtype\"[ \t\r\n]*:[ \t\r\n]*\"(b?float(16|32|64))\"",
                            REG_EXTENDED) == 0);
    for (; regexec(&pattern, text, SF_COUNT(found), found, 0) == 0; text += found[2].rm_eo)
        fprintf(out, "%.*s%s", (int)found[2].rm_so, text, dtype);
    fputs(text, out);
    regfree(&pattern);
    return SF_OK;
}

static sf_status set_dtype(char **text, size_t *size, const struct sf_dtype *dtype)
{
    if (strstr(*text, "\"quantization_config\""))
        return sf_fail(SF_UNSUPPORTED, "the model is quantised, and its scales must keep their "
                                       "dtype. Leave out --dtype");
    char *old = *text;
    FILE *out = open_memstream(text, size);
    SF_CHECK_MEMORY(out);
    sf_status status = replace_dtypes(old, dtype->name, out);
    bool failed = ferror(out);
    failed |= fclose(out) != 0;
    free(old);
    return failed ? sf_fail_memory() : status;
}

static sf_status draft_file(const struct sf_folder_export *export, struct sf_folder *folder,
                            const char *name, const json_t *number)
{
    char *bytes;
    size_t size;
    sf_status status = sf_pretrained_read(export->reader, number, &bytes, &size);
    if (status == SF_OK && export->dtype && strcmp(name, SF_CONFIG_FILE) == 0)
        status = set_dtype(&bytes, &size, export->dtype);
    if (status == SF_OK)
        status = sf_folder_write(folder, name, false, bytes, size);
    free(bytes);
    return status;
}

/* ---- The weights ---- */

static struct sf_wholes range_of(const struct sf_wholes *wholes, size_t first, size_t end)
{
    return (struct sf_wholes){
        .items = wholes->items + first, .count = end - first, .imported = wholes->imported};
}

/* A tensor that is larger than the limit gets a shard of its own. */
static size_t end_of_shard(const struct sf_wholes *wholes, size_t first, uint64_t limit)
{
    uint64_t bytes = 0;
    size_t end = first;
    for (; end < wholes->count; end++) {
        uint64_t own = wholes->items[end].tied_to ? 0 : wholes->items[end].bytes;
        if (bytes > 0 && own > limit - sf_min(bytes, limit))
            break;
        bytes += own;
    }
    return end;
}

static sf_status draft_weights(const struct sf_folder_export *export, struct sf_folder *folder,
                               const char *name, bool is_all, const struct sf_wholes *wholes)
{
    char path[PATH_MAX];
    struct sf_output *output;
    SF_TRY(sf_folder_add(folder, name, is_all, path, &output));
    return sf_export_draft(export->reader, wholes, path, SF_EXPORT_WINDOW_BYTES, export->progress,
                           output);
}

/* Takes over `map`. */
static sf_status draft_index(struct sf_folder *folder, const struct sf_wholes *wholes, json_t *map)
{
    uint64_t items = 0;
    for (const struct sf_whole *at = wholes->items; at < wholes->items + wholes->count; at++)
        items += at->tied_to ? 0 : at->bytes / at->dtype->item_bytes;
    json_t *index = json_pack("{s{sI sI} so}", "metadata", "total_parameters", (json_int_t)items,
                              "total_size", (json_int_t)sf_export_bytes(wholes), "weight_map", map);
    char *text = json_dumps(index, JSON_INDENT(2) | JSON_SORT_KEYS);
    char *name = sf_join(wholes->items->stem, SF_INDEX_ENDING, "");
    sf_status status =
        text && name ? sf_folder_write(folder, name, true, text, strlen(text)) : sf_fail_memory();
    free(name);
    free(text);
    json_decref(index);
    return status;
}

static sf_status draft_shards(const struct sf_folder_export *export, struct sf_folder *folder,
                              const struct sf_wholes *wholes, size_t count, json_t *map)
{
    for (size_t number = 1, first = 0; number <= count; number++) {
        char name[PATH_MAX];
        snprintf(name, sizeof name, "%s-%05zu-of-%05zu" SF_WEIGHTS_ENDING, wholes->items->stem,
                 number, count);
        struct sf_wholes shard =
            range_of(wholes, first, end_of_shard(wholes, first, export->shard_bytes));
        SF_TRY(draft_weights(export, folder, name, false, &shard));
        for (size_t i = 0; i < shard.count; i++)
            if (!shard.items[i].tied_to)
                SF_CHECK_MEMORY(json_object_set_new(map, shard.items[i].name,
                                                    json_string(basename(name))) == 0);
        first += shard.count;
    }
    return SF_OK;
}

static sf_status draft_stem(const struct sf_folder_export *export, struct sf_folder *folder,
                            const struct sf_wholes *wholes)
{
    const char *stem = wholes->items->stem;
    size_t count = 0;
    for (size_t first = 0; first < wholes->count; count++)
        first = end_of_shard(wholes, first, export->shard_bytes);
    /* PEFT loads no shards. */
    if (count == 1 || sf_has_suffix(stem, SF_ADAPTER_STEM)) {
        char name[PATH_MAX];
        snprintf(name, sizeof name, "%s" SF_WEIGHTS_ENDING, stem);
        return draft_weights(export, folder, name, true, wholes);
    }
    json_t *map = json_object();
    sf_status status = draft_shards(export, folder, wholes, count, map);
    if (status == SF_OK)
        status = draft_index(folder, wholes, json_incref(map));
    json_decref(map);
    return status;
}

static sf_status draft_all(const struct sf_folder_export *export, struct sf_folder *folder)
{
    const struct sf_wholes *wholes = export->wholes;
    const char *name;
    json_t *number;
    json_object_foreach (export->model->files, name, number)
        SF_TRY(draft_file(export, folder, name, number));
    for (size_t i = 0; i < wholes->count; i++)
        SF_TRY(sf_folder_claim(folder, wholes->items[i].stem));
    SF_TRY(sf_folder_check_others(folder));
    for (size_t first = 0, end = 0; first < wholes->count; first = end) {
        while (end < wholes->count && wholes->items[end].stem == wholes->items[first].stem)
            end++;
        struct sf_wholes own = range_of(wholes, first, end);
        SF_TRY(draft_stem(export, folder, &own));
    }
    return SF_OK;
}

sf_status sf_export_folder(const struct sf_folder_export *export, const char *path, json_t *written)
{
    struct sf_folder folder;
    sf_status status = sf_folder_open(&folder, path);
    if (status == SF_OK)
        status = draft_all(export, &folder);
    if (status == SF_OK)
        status = sf_folder_publish(&folder);
    if (status == SF_OK && json_object_update(written, folder.names) != 0)
        status = sf_fail_memory();
    sf_folder_close(&folder);
    return status;
}
