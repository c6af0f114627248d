/* Drafts a folder's files, and swaps them for the old ones. */
#include "safetensors/folder.h"

#include "base/system.h"
#include "safetensors/pretrained.h"
#include "volume/directory/path.h"
#include "volume/directory/typed.h"

#include <dirent.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define ADAPTER_CONFIG_FILE "adapter_config.json"

sf_status sf_folder_open(struct sf_folder *folder, const char *typed)
{
    *folder = (struct sf_folder){
        .fd = -1, .names = json_object(), .stems = json_object(), .configs = json_object()};
    SF_CHECK_MEMORY(folder->names && folder->stems && folder->configs);
    SF_TRY(sf_check_typed_file(typed));
    sf_raise_limit(RLIMIT_NOFILE);
    return sf_path_open(typed, SF_VOLUME_CREATE, &folder->path, &folder->fd);
}

sf_status sf_folder_claim(struct sf_folder *folder, const char *stem)
{
    return json_object_set_new(folder->stems, stem, json_null()) == 0 ? SF_OK : sf_fail_memory();
}

/* Makes the folders on the way to a file. A link among them could lead anywhere. */
static sf_status make_way(const struct sf_folder *folder, char *path)
{
    for (char *slash = path + strlen(folder->path); (slash = strchr(slash + 1, '/'));) {
        struct stat facts;
        *slash = '\0';
        if ((mkdir(path, 0777) != 0 && errno != EEXIST) || lstat(path, &facts) != 0)
            return sf_fail_errno(errno, "cannot make %s", path);
        if (!S_ISDIR(facts.st_mode))
            return sf_fail(SF_INVALID, "%s is a file or a link, and must be a folder. Move it away",
                           path);
        *slash = '/';
    }
    return SF_OK;
}

sf_status sf_folder_add(struct sf_folder *folder, const char *name, bool leads_to_weights,
                        char path[PATH_MAX], struct sf_output **output)
{
    if (folder->draft_count == SF_MAX_FOLDER_FILES)
        return sf_fail(SF_INVALID, "it would take over %d files. Give a larger --max-shard-size",
                       SF_MAX_FOLDER_FILES);
    if (json_object_get(folder->names, name))
        return sf_fail(SF_DAMAGED, "it names the file %s twice", name);
    if (snprintf(path, PATH_MAX, "%s/%s", folder->path, name) >= PATH_MAX)
        return sf_fail(SF_INVALID, "the path of %s would be too long. Name a shorter folder", name);
    SF_TRY(make_way(folder, path));
    SF_TRY(sf_grow(&folder->drafts, folder->draft_count, &folder->capacity, sizeof(void *)));
    SF_CHECK_MEMORY(json_object_set_new(folder->names, name, json_boolean(leads_to_weights)) == 0);
    SF_CHECK_MEMORY(*output = malloc(sizeof **output));
    **output = (struct sf_output){.folder = -1, .fd = -1};
    folder->drafts[folder->draft_count++] = *output;
    return SF_OK;
}

sf_status sf_folder_write(struct sf_folder *folder, const char *name, bool leads_to_weights,
                          const char *bytes, size_t size)
{
    char path[PATH_MAX];
    struct sf_output *output;
    SF_TRY(sf_folder_add(folder, name, leads_to_weights, path, &output));
    if (strcmp(name, SF_CONFIG_FILE) == 0 || strcmp(name, ADAPTER_CONFIG_FILE) == 0)
        SF_CHECK_MEMORY(
            json_object_set_new(folder->configs, name, json_stringn_nocheck(bytes, size)) == 0);
    SF_TRY(sf_output_open(output, path, size));
    SF_TRY(sf_output_write(output, 0, bytes, size));
    return sf_output_finish(output);
}

static bool holds_bytes(const struct sf_folder *folder, const char *name, const char *bytes,
                        size_t size)
{
    int fd = openat(folder->fd, name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return false;
    char piece[4096];
    size_t done = 0;
    ssize_t got;
    while ((got = read(fd, piece, sizeof piece)) > 0 && (size_t)got <= size - done &&
           memcmp(piece, bytes + done, (size_t)got) == 0)
        done += (size_t)got;
    close(fd);
    return got == 0 && done == size;
}

static bool has_same_config(const struct sf_folder *folder)
{
    const char *name;
    json_t *config;
    json_object_foreach (folder->configs, name, config)
        if (!holds_bytes(folder, name, json_string_value(config), json_string_length(config)))
            return false;
    return json_object_size(folder->configs) > 0;
}

sf_status sf_folder_check_others(const struct sf_folder *folder)
{
    bool model = json_object_get(folder->stems, SF_MODEL_STEM) != NULL;
    bool adapter = json_object_get(folder->stems, SF_ADAPTER_STEM) != NULL;
    bool config = json_object_get(folder->names, SF_CONFIG_FILE) != NULL;
    bool tokenizer = json_object_get(folder->names, SF_TOKENIZER_FILE) != NULL;
    /* If no tokenizer is written, the one there may stay only beside the config that it had. */
    bool foreign = !tokenizer && !has_same_config(folder);
    const struct {
        const char *name;
        bool matters;
    } others[] = {{SF_MODEL_STEM SF_WEIGHTS_ENDING, !model},
                  {SF_MODEL_STEM SF_INDEX_ENDING, !model},
                  {ADAPTER_CONFIG_FILE, !adapter},
                  {"adapter_model.bin", true},
                  {"pytorch_model.bin", true},
                  {"pytorch_model.bin.index.json", true},
                  {SF_CONFIG_FILE, model},
                  {"generation_config.json", config},
                  {SF_TOKENIZER_FILE, foreign},
                  {"tokenizer.json", tokenizer || foreign},
                  {"added_tokens.json", tokenizer || foreign},
                  {"special_tokens_map.json", tokenizer || foreign},
                  {"chat_template.jinja", tokenizer || foreign},
                  {"tokenizer.model", foreign},
                  {"spiece.model", foreign},
                  {"sentencepiece.bpe.model", foreign},
                  {"vocab.json", foreign},
                  {"vocab.txt", foreign},
                  {"merges.txt", foreign}};
    for (size_t i = 0; i < SF_COUNT(others); i++)
        if (others[i].matters && !json_object_get(folder->names, others[i].name) &&
            faccessat(folder->fd, others[i].name, F_OK, 0) == 0)
            return sf_fail(SF_EXISTS,
                           "%s holds %s, which is not this model's, and from_pretrained() could "
                           "load it. Remove it, or name another folder",
                           folder->path, others[i].name);
    return SF_OK;
}

static sf_status remove_file(const char *path, int fd, const char *name)
{
    return unlinkat(fd, name, 0) == 0 || errno == ENOENT
               ? SF_OK
               : sf_fail_errno(errno, "cannot remove %s/%s", path, name);
}

static sf_status remove_weights_in(const char *path, DIR *listing, const char *stem)
{
    static const char *const endings[] = {SF_WEIGHTS_ENDING, SF_INDEX_ENDING};
    int fd = dirfd(listing);
    for (size_t i = 0; i < SF_COUNT(endings); i++) {
        char name[NAME_MAX + 1];
        snprintf(name, sizeof name, "%s%s", stem, endings[i]);
        SF_TRY(remove_file(path, fd, name));
    }
    SF_TRY(sf_path_sync(fd, path));
    size_t length = strlen(stem);
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (strncmp(entry->d_name, stem, length) == 0 &&
            fnmatch("-" DIGITS "-of-" DIGITS SF_WEIGHTS_ENDING, entry->d_name + length, 0) == 0)
            SF_TRY(remove_file(path, fd, entry->d_name));
    return SF_OK;
}

static sf_status remove_weights(const struct sf_folder *folder, const char *stem)
{
    char *path = sf_join(folder->path, "/", stem);
    SF_CHECK_MEMORY(path);
    char *slash = strrchr(path, '/');
    *slash = '\0';
    DIR *listing = opendir(path);
    sf_status status = listing ? remove_weights_in(path, listing, slash + 1)
                               : sf_fail_errno(errno, "cannot list %s", path);
    if (listing)
        closedir(listing);
    free(path);
    return status;
}

static sf_status publish_drafts(struct sf_folder *folder, bool leading)
{
    void *at = json_object_iter(folder->names);
    for (size_t i = 0; i < folder->draft_count; i++, at = json_object_iter_next(folder->names, at))
        if (json_is_true(json_object_iter_value(at)) == leading)
            SF_TRY(sf_output_publish(folder->drafts[i]));
    return SF_OK;
}

static sf_status swap(struct sf_folder *folder)
{
    const char *stem;
    json_t *value;
    json_object_foreach (folder->stems, stem, value)
        SF_TRY(remove_weights(folder, stem));
    SF_TRY(publish_drafts(folder, false));
    return publish_drafts(folder, true);
}

sf_status sf_folder_publish(struct sf_folder *folder)
{
    /* Two exports take turns, where the file system has locks. Closing the folder unlocks it. */
    (void)flock(folder->fd, LOCK_EX);
    SF_TRY(sf_folder_check_others(folder));
    sf_status status = swap(folder);
    if (status != SF_OK)
        sf_error_append(". The folder may have no weights now, so export again");
    return status;
}

void sf_folder_close(struct sf_folder *folder)
{
    for (size_t i = 0; i < folder->draft_count; i++) {
        sf_output_close(folder->drafts[i]);
        free(folder->drafts[i]);
    }
    free((void *)folder->drafts);
    if (folder->fd >= 0)
        close(folder->fd);
    free(folder->path);
    json_decref(folder->names);
    json_decref(folder->stems);
    json_decref(folder->configs);
}
