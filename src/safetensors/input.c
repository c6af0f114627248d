/* Finds, maps and cross-checks the files of an import. */
#include "safetensors/input.h"

#include "base/log.h"
#include "base/system.h"
#include "base/util.h"
#include "safetensors/names.h"
#include "safetensors/pretrained.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* Shards must match their index, so the limit on its values bounds their tensors too. */
enum { MAX_FILES = 16384, MAX_INDEX_VALUES = 1 << 20 };

/* Takes over `path`, which is NULL if memory ran out. Close the file after a failure too. */
static sf_status map_file(char *path, struct sf_input_file *file)
{
    *file = (struct sf_input_file){.path = path, .fd = -1};
    SF_CHECK_MEMORY(path);
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    file->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (file->fd < 0 || fstat(file->fd, &file->facts) != 0)
        return sf_fail_errno(errno, "cannot open %s", path);
    if (!S_ISREG(file->facts.st_mode))
        return sf_fail(SF_INVALID, "%s is not a regular file. Save it as one first", path);
    if (file->facts.st_size == 0)
        return SF_OK;
    void *bytes = mmap(NULL, (size_t)file->facts.st_size, PROT_READ, MAP_PRIVATE, file->fd, 0);
    if (bytes == MAP_FAILED)
        return sf_fail_errno(errno, "cannot map %s", path);
    file->bytes = bytes;
    return SF_OK;
}

static void close_file(struct sf_input_file *file)
{
    sf_header_free(&file->header);
    if (file->bytes)
        munmap(file->bytes, (size_t)file->facts.st_size);
    if (file->fd >= 0)
        close(file->fd);
    free(file->path);
    *file = (struct sf_input_file){.fd = -1};
}

static sf_status blame(const char *path, sf_status status)
{
    if (status != SF_OK)
        sf_error_prefix("cannot import %s", path);
    if (status == SF_DAMAGED)
        sf_error_append(". Download it again, or write it again");
    if (status == SF_UNSUPPORTED)
        sf_error_append(". Load it in Python, and pass the tensors to stillframe.save()");
    return status;
}

static sf_status merge_metadata(struct sf_input *input, const struct sf_input_file *file)
{
    if (!file->header.metadata)
        return SF_OK;
    if (!input->metadata)
        input->metadata = json_object();
    SF_CHECK_MEMORY(json_object_update_missing(input->metadata, file->header.metadata) == 0);
    const char *key;
    json_t *value;
    json_object_foreach (file->header.metadata, key, value)
        if (!json_equal(value, json_object_get(input->metadata, key))) {
            sf_warn("the metadata of %s differs from an earlier shard's, whose values are kept",
                    file->path);
            break;
        }
    return SF_OK;
}

static sf_status add_file(struct sf_input *input, const char *folder, const char *name)
{
    SF_TRY(sf_grow(&input->files, input->file_count, &input->capacity, sizeof *input->files));
    struct sf_input_file *file = &input->files[input->file_count++];
    SF_TRY(map_file(sf_join(folder, name, ""), file));
    struct sf_header *header = &file->header;
    SF_TRY(blame(file->path, sf_header_parse(file->bytes, (uint64_t)file->facts.st_size, header)));
    input->tensor_count += header->tensor_count;
    input->bytes += header->tensor_count > 0 ? header->tensors[header->tensor_count - 1].end : 0;
    return merge_metadata(input, file);
}

/* ---- An index: {"weight_map": {TENSOR: FILE}} ---- */

/* Links are followed, since the Hugging Face cache is made of them. */
static bool stays_in_folder(const char *name)
{
    return *name && *name != '/' && strcmp(name, "..") != 0 && strncmp(name, "../", 3) != 0 &&
           !strstr(name, "/../") && !sf_has_suffix(name, "/..");
}

/* Makes each file that the map names a key of `shards`. */
static sf_status list_shards(json_t *map, json_t *shards)
{
    if (!json_is_object(map))
        return sf_fail(SF_DAMAGED, "it has no weight_map");
    const char *tensor;
    json_t *value;
    json_object_foreach (map, tensor, value) {
        const char *name = sf_json_plain_text(value);
        if (!name || !stays_in_folder(name))
            return sf_fail(SF_DAMAGED,
                           "it puts \"%.200s\" in \"%.200s\", which is not a file in its folder",
                           tensor, name ? name : "");
        SF_CHECK_MEMORY(json_object_set_new(shards, name, json_null()) == 0);
        if (json_object_size(shards) > MAX_FILES)
            return sf_fail(SF_UNSUPPORTED, "it names over %d files", MAX_FILES);
    }
    return SF_OK;
}

/* Strikes the shard's tensors from the map. */
static sf_status match_shard(json_t *map, const char *name, const struct sf_header *header)
{
    for (size_t i = 0; i < header->tensor_count; i++) {
        const char *tensor = header->tensors[i].tensor.name;
        const char *listed = json_string_value(json_object_get(map, tensor));
        if (!listed || strcmp(listed, name) != 0)
            return sf_fail(SF_DAMAGED,
                           "%.200s holds \"%.200s\", which the index does not put there", name,
                           tensor);
        json_object_del(map, tensor);
    }
    return SF_OK;
}

static sf_status add_shards(struct sf_input *input, const char *path, const char *folder,
                            json_t *map, json_t *shards)
{
    SF_TRY(blame(path, list_shards(map, shards)));
    sf_raise_limit(RLIMIT_NOFILE);
    const char *name;
    json_t *value;
    json_object_foreach (shards, name, value) {
        SF_TRY(add_file(input, folder, name));
        SF_TRY(blame(path, match_shard(map, name, &input->files[input->file_count - 1].header)));
    }
    json_object_foreach (map, name, value)
        return blame(path, sf_fail(SF_DAMAGED, "it puts \"%.200s\" in %.200s, which lacks it", name,
                                   json_string_value(value)));
    return SF_OK;
}

static sf_status open_index(struct sf_input *input, const char *path)
{
    const char *slash = strrchr(path, '/');
    char *folder = strndup(path, slash ? (size_t)(slash + 1 - path) : 0);
    json_t *index = NULL, *shards = json_object();
    struct sf_input_file *file = &input->index;
    sf_status status = map_file(folder && shards ? strdup(path) : NULL, file);
    if (status == SF_OK)
        status = blame(path, sf_parse_foreign_object(file->bytes ? (char *)file->bytes : "",
                                                     (size_t)file->facts.st_size, MAX_INDEX_VALUES,
                                                     "it", &index));
    if (status == SF_OK)
        status = add_shards(input, path, folder, json_object_get(index, "weight_map"), shards);
    close_file(file);
    json_decref(shards);
    json_decref(index);
    free(folder);
    return status;
}

static sf_status open_file(struct sf_input *input, const char *path)
{
    return sf_has_suffix(path, ".json") ? open_index(input, path) : add_file(input, "", path);
}

/* ---- The files that go with a model's weights ---- */

#define TEMPLATES "additional_chat_templates/"

/* Not weights in other formats, nor the pickles of a Trainer's checkpoint. */
static int goes_with_model(const struct dirent *entry)
{
    static const char *const endings[] = {".json",  ".txt",   ".model",    ".jinja",
                                          ".py",    ".md",    ".spm",      ".tiktoken",
                                          ".vocab", ".codes", ".tokenizer"};
    const char *name = entry->d_name;
    if (!sf_is_model_file_name(name) || !sf_is_utf8(name) || strstr(name, SF_WEIGHTS_ENDING) ||
        strstr(name, ".index."))
        return false;
    for (size_t i = 0; i < SF_COUNT(endings); i++)
        if (sf_has_suffix(name, endings[i]))
            return true;
    return false;
}

static sf_status add_other(struct sf_input *input, const char *folder, const char *name)
{
    if (input->other_count == SF_MAX_MODEL_FILES)
        return sf_fail(SF_UNSUPPORTED,
                       "%s has over %d files beside the weights. Move those away that are not the "
                       "model's",
                       folder, SF_MAX_MODEL_FILES);
    SF_TRY(
        sf_grow(&input->others, input->other_count, &input->other_capacity, sizeof *input->others));
    struct sf_input_file *file = &input->others[input->other_count++];
    SF_TRY(map_file(sf_join(folder, name, ""), file));
    if ((uint64_t)file->facts.st_size > SF_MAX_MODEL_FILE_BYTES) {
        sf_warn("%s is left out, as it is larger than any config or tokenizer", file->path);
        close_file(&input->others[--input->other_count]);
    }
    return SF_OK;
}

/* `folder` ends with a slash. */
static sf_status add_others_in(struct sf_input *input, const char *folder)
{
    struct dirent **found;
    int count = scandir(folder, &found, goes_with_model, alphasort);
    if (count < 0)
        return errno == ENOENT ? SF_OK : sf_fail_errno(errno, "cannot list %s", folder);
    sf_status status = SF_OK;
    for (int i = 0; i < count; i++) {
        if (status == SF_OK && found[i]->d_type != DT_DIR)
            status = add_other(input, folder, found[i]->d_name);
        free(found[i]);
    }
    free(found);
    return status;
}

static bool has_file(const char *folder, const char *name)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s%s", folder, name) < PATH_MAX && access(path, F_OK) == 0;
}

/* Only a config tells a model's folder from one that happens to hold a safetensors file. */
static sf_status add_others(struct sf_input *input, const char *path)
{
    const char *name = basename(path), *ending = strstr(name, SF_WEIGHTS_ENDING);
    char *folder = name == path ? strdup("./") : strndup(path, (size_t)(name - path));
    char *templates = folder ? sf_join(folder, TEMPLATES, "") : NULL;
    sf_status status = templates ? SF_OK : sf_fail_memory();
    if (status == SF_OK && ending && sf_is_model_file_name(name) && sf_is_utf8(name) &&
        (has_file(folder, SF_CONFIG_FILE) || has_file(folder, "adapter_config.json"))) {
        sf_raise_limit(RLIMIT_NOFILE);
        input->folder_length = strlen(folder);
        input->stem = strndup(name, (size_t)(ending - name));
        status = input->stem ? add_others_in(input, folder) : sf_fail_memory();
        if (status == SF_OK)
            status = add_others_in(input, templates);
    }
    free(templates);
    free(folder);
    return status;
}

static sf_status open_model(struct sf_input *input, const char *path)
{
    SF_TRY(open_file(input, path));
    return add_others(input, path);
}

/* ---- A folder ---- */

/* Such as model-00001-of-00004.safetensors. */
static bool is_shard(const char *name)
{
    const char *of = strstr(name, "-of-");
    return of && of[4] >= '0' && of[4] <= '9';
}

static int is_whole_model(const struct dirent *entry)
{
    const char *name = entry->d_name;
    return *name != '.' && (sf_has_suffix(name, SF_INDEX_ENDING) ||
                            (sf_has_suffix(name, SF_WEIGHTS_ENDING) && !is_shard(name)));
}

static sf_status open_folder(struct sf_input *input, const char *folder)
{
    struct dirent **found;
    int count = scandir(folder, &found, is_whole_model, alphasort);
    if (count < 0)
        return sf_fail_errno(errno, "cannot list %s", folder);
    sf_status status;
    if (count == 1) {
        char *path = sf_join(folder, sf_has_suffix(folder, "/") ? "" : "/", found[0]->d_name);
        status = path ? open_model(input, path) : sf_fail_memory();
        free(path);
    } else if (count == 0) {
        status = sf_fail(SF_NOT_FOUND,
                         "%s has no *" SF_INDEX_ENDING ", and no *" SF_WEIGHTS_ENDING
                         " that is not a shard. Name the file to import",
                         folder);
    } else {
        status = sf_fail(SF_INVALID, "%s has both %s and %s. Name the file to import", folder,
                         found[0]->d_name, found[1]->d_name);
    }
    while (count > 0)
        free(found[--count]);
    free(found);
    return status;
}

sf_status sf_input_open(const char *path, struct sf_input *input)
{
    *input = (struct sf_input){0};
    struct stat facts;
    if (stat(path, &facts) == 0 && S_ISDIR(facts.st_mode))
        return open_folder(input, path);
    return sf_has_suffix(path, SF_INDEX_ENDING) ? open_model(input, path) : open_file(input, path);
}

void sf_input_release_pages(const struct sf_input *input)
{
    /* Mapping over a mapping is atomic. Unlike MADV_DONTNEED, it frees the page tables too. */
    for (size_t i = 0; i < input->file_count; i++) {
        const struct sf_input_file *file = &input->files[i];
        if (mmap(file->bytes, (size_t)file->facts.st_size, PROT_READ, MAP_PRIVATE | MAP_FIXED,
                 file->fd, 0) == MAP_FAILED)
            sf_warn_once("cannot release the pages of %s, so more memory is in use", file->path);
    }
}

static bool holds(const struct sf_input_file *file, const void *address)
{
    return file->bytes &&
           (uintptr_t)address - (uintptr_t)file->bytes < (uintptr_t)file->facts.st_size;
}

const char *sf_input_path_at(const struct sf_input *input, const void *address)
{
    for (size_t i = 0; i < input->file_count; i++)
        if (holds(&input->files[i], address))
            return input->files[i].path;
    for (size_t i = 0; i < input->other_count; i++)
        if (holds(&input->others[i], address))
            return input->others[i].path;
    return holds(&input->index, address) ? input->index.path : NULL;
}

sf_status sf_input_check_unchanged(const struct sf_input *input)
{
    for (size_t i = 0; i < input->file_count + input->other_count; i++) {
        const struct sf_input_file *file =
            i < input->file_count ? &input->files[i] : &input->others[i - input->file_count];
        struct stat now;
        if (fstat(file->fd, &now) != 0)
            return sf_fail_errno(errno, "cannot look at %s", file->path);
        if (now.st_size != file->facts.st_size ||
            memcmp(&now.st_mtim, &file->facts.st_mtim, sizeof now.st_mtim) != 0)
            return sf_fail(SF_TORN,
                           "%s changed while it was read, so do not use the new snapshot. Import "
                           "it again, to another location, once it is complete",
                           file->path);
    }
    return SF_OK;
}

void sf_input_close(struct sf_input *input)
{
    for (size_t i = 0; i < input->file_count; i++)
        close_file(&input->files[i]);
    for (size_t i = 0; i < input->other_count; i++)
        close_file(&input->others[i]);
    free(input->files);
    free(input->others);
    free(input->stem);
    json_decref(input->metadata);
    *input = (struct sf_input){0};
}
