/* Describes the mapped files' tensors as a state, and saves it. */
#include "safetensors/import.h"

#include "base/system.h"
#include "safetensors/leaves.h"
#include "safetensors/names.h"
#include "safetensors/pretrained.h"
#include "store/tensor.h"

#define STAGING_BYTES (32 * SF_MIB)
#define RELEASE_SECONDS 0.005
#define IMPORTED_FILE "imported:"
#define ORIGIN "imported_from"
enum { MAX_KEY_BYTES = SF_MAX_NAME_BYTES - SF_MAX_HEADER_NAME_BYTES - 1, MAX_KEY_DEPTH = 32 };

/* ---- Describing the state ---- */

struct description {
    struct sf_tensor *tensors; /* their names are malloc'd */
    size_t count, capacity;
    json_t *numbers; /* of the tensors, by their names in the files */
    json_t *models;  /* the record of a model's folder, in a list; or NULL */
    char *values, *meta;
};

static sf_status add_tensor(struct description *state, const char *key, const char *name,
                            struct sf_tensor tensor)
{
    SF_TRY(sf_grow(&state->tensors, state->count, &state->capacity, sizeof tensor));
    if (json_object_set_new(state->numbers, name, json_integer((json_int_t)state->count)) != 0 ||
        !(tensor.name = sf_join(key, *key ? "/" : "", name)))
        return sf_fail_memory();
    state->tensors[state->count++] = tensor;
    return SF_OK;
}

/* safetensors' save_model(), like export, notes each name that it leaves out as NAME: TENSOR. */
static sf_status add_tied(struct description *state, const char *key, json_t *metadata,
                          json_t *tied)
{
    size_t stored = state->count;
    const char *name;
    json_t *value;
    json_object_foreach (metadata, name, value) {
        const char *target = sf_json_plain_text(value);
        const json_t *found = target ? json_object_get(state->numbers, target) : NULL;
        size_t number = found ? (size_t)json_integer_value(found) : stored;
        uint64_t bytes = 0;
        if (number < stored)
            sf_tensor_span(&state->tensors[number], &bytes);
        if (bytes == 0 || json_object_get(state->numbers, name) || !sf_may_name_tie(name) ||
            strlen(name) > SF_MAX_HEADER_NAME_BYTES)
            continue;
        SF_TRY(add_tensor(state, key, name, state->tensors[number]));
        SF_CHECK_MEMORY(json_object_set(tied, name, value) == 0);
    }
    return SF_OK;
}

/* They follow the state's tensors, and are in no tree. */
static sf_status add_others(struct description *state, const char *key,
                            const struct sf_input *input)
{
    json_t *files = json_object();
    state->models = json_pack("[{ss ss ss ss so}]", "path", key, "key", key, "prefix", "", "stem",
                              input->stem, "files", files);
    SF_CHECK_MEMORY(state->models);
    for (size_t i = 0; i < input->other_count; i++) {
        const struct sf_input_file *file = &input->others[i];
        const char *name = file->path + input->folder_length;
        struct sf_tensor tensor = {.dtype = "uint8",
                                   .data = file->bytes,
                                   .shape = &file->facts.st_size,
                                   .dimensions = 1,
                                   .item_bytes = 1,
                                   .device = SF_HOST};
        SF_TRY(sf_grow(&state->tensors, state->count, &state->capacity, sizeof tensor));
        if (json_object_set_new(files, name, json_integer((json_int_t)state->count)) != 0 ||
            !(tensor.name = sf_join(IMPORTED_FILE, name, "")))
            return sf_fail_memory();
        state->tensors[state->count++] = tensor;
    }
    return SF_OK;
}

/* A list of an object's keys, or of its pairs. In those, a key may start with "$". */
static json_t *list_of(json_t *object, bool pairs)
{
    json_t *list = json_array(), *value;
    const char *key;
    json_object_foreach (object, key, value)
        if (json_array_append_new(list, pairs ? json_pack("[sO]", key, value) : json_string(key))) {
            json_decref(list);
            return NULL;
        }
    return list;
}

static char *render(json_t *json)
{
    char *text = json_dumps(json, JSON_COMPACT);
    json_decref(json);
    return text;
}

static char *render_values(const struct description *state, const char *key, json_t *metadata)
{
    json_t *tree = json_pack("{si so}", "$tensors", 0, "keys", list_of(state->numbers, false));
    for (size_t end = strlen(key); end > 0;) {
        const char *slash = memrchr(key, '/', end);
        size_t start = slash ? (size_t)(slash + 1 - key) : 0;
        tree = json_pack("{s[[s%o]]}", "$dict", key + start, end - start, tree);
        end = slash ? start - 1 : 0;
    }
    return render(json_pack("{si so sn s{so} sO*}", "stillframe", 1, "state", tree, "random",
                            SF_IMPORT_RECORD, "metadata",
                            metadata ? list_of(metadata, true) : json_null(), SF_PRETRAINED_RECORD,
                            state->models));
}

static sf_status check_key(const char *key)
{
    size_t length = strlen(key), depth = 0;
    for (size_t i = 0; i < length; i++)
        depth += key[i] == '/';
    if (length <= MAX_KEY_BYTES && depth < MAX_KEY_DEPTH && sf_is_utf8(key) && *key != '/' &&
        !strstr(key, "//") && (length == 0 || key[length - 1] != '/'))
        return SF_OK;
    return sf_fail(SF_INVALID,
                   "cannot use the key \"%.200s\". Give a name such as model or nets/ema, in at "
                   "most %d bytes of UTF-8 and %d parts",
                   key, MAX_KEY_BYTES, MAX_KEY_DEPTH);
}

static sf_status describe(const struct sf_import *import, const struct sf_input *input,
                          struct description *state, json_t *tied)
{
    SF_TRY(check_key(import->key));
    state->numbers = json_object();
    for (size_t i = 0; i < input->file_count; i++) {
        const struct sf_header *header = &input->files[i].header;
        for (size_t j = 0; j < header->tensor_count; j++)
            SF_TRY(add_tensor(state, import->key, header->tensors[j].tensor.name,
                              header->tensors[j].tensor));
    }
    SF_TRY(add_tied(state, import->key, input->metadata, tied));
    SF_TRY(input->stem ? add_others(state, import->key, input) : SF_OK);
    state->values = render_values(state, import->key, input->metadata);
    state->meta =
        render(json_pack("{ss?}", ORIGIN, sf_is_utf8(import->path) ? import->path : NULL));
    return state->values && state->meta ? SF_OK : sf_fail_memory();
}

static void free_description(struct description *state)
{
    for (size_t i = 0; i < state->count; i++)
        free((char *)state->tensors[i].name);
    free(state->tensors);
    json_decref(state->numbers);
    json_decref(state->models);
    free(state->values);
    free(state->meta);
}

/* ---- The location: an import must not take a run from its job, or hide a snapshot ---- */

struct survey {
    int64_t highest_step;
    bool trained;
};

static void note_snapshot(void *context, const struct sf_snapshot_info *info)
{
    struct survey *survey = context;
    json_t *meta = info->meta ? json_loads(info->meta, 0, NULL) : NULL;
    survey->trained |= !json_object_get(meta, ORIGIN);
    json_decref(meta);
    if (info->step > survey->highest_step)
        survey->highest_step = info->step;
}

static sf_status check_location(const struct sf_import *import)
{
    struct survey survey = {.highest_step = -1};
    SF_TRY(sf_list(import->location, note_snapshot, &survey));
    if (survey.trained)
        return sf_fail(SF_EXISTS,
                       "%s holds a job's snapshots, and that job would resume from the import. "
                       "Name a new location",
                       import->location);
    if (survey.highest_step >= import->step)
        return sf_fail(SF_EXISTS,
                       "%s already has step %" PRId64 ". Give a later step, or a new location",
                       import->location, survey.highest_step);
    return SF_OK;
}

/* ---- Saving: sf_save() reads the mapped files, and a thread gives their pages back ---- */

struct releaser {
    const struct sf_input *input;
    sf_checkpointer *checkpointer;
    struct sf_progress progress;
    struct sf_monitor monitor;
    bool stopping;
};

/* The part of this process's resident memory that files back; 0 if that cannot be told. */
static uint64_t resident_file_bytes(void)
{
    char text[256], *at = NULL;
    FILE *file = fopen("/proc/self/statm", "re");
    if (file) {
        at = fgets(text, sizeof text, file);
        fclose(file);
    }
    uint64_t pages = 0;
    for (int field = 0; at && field < 3; field++)
        pages = strtoull(at, &at, 10);
    return pages * (uint64_t)sysconf(_SC_PAGESIZE);
}

static void *release_pages(void *context)
{
    struct releaser *self = context;
    sf_lock(&self->monitor);
    while (!self->stopping) {
        if (sf_await_until(&self->monitor, sf_now_seconds() + RELEASE_SECONDS))
            continue;
        if (self->progress.stopped && *self->progress.stopped)
            (void)sf_cancel(self->checkpointer);
        /* sf_save() reports no progress, so the pages that are released count as read. */
        uint64_t before = self->progress.advance ? resident_file_bytes() : 0;
        sf_input_release_pages(self->input);
        if (self->progress.advance)
            self->progress.advance(self->progress.context,
                                   before - sf_min(before, resident_file_bytes()));
    }
    sf_unlock(&self->monitor);
    return NULL;
}

static sf_status save(const struct sf_import *import, const struct sf_input *input,
                      sf_checkpointer *checkpointer, const struct description *described)
{
    struct sf_state state = {.tensors = described->tensors,
                             .tensor_count = described->count,
                             .values = described->values};
    struct releaser releaser = {
        .input = input, .checkpointer = checkpointer, .progress = import->progress};
    sf_monitor_init(&releaser.monitor);
    pthread_t thread;
    sf_status status = sf_thread_start(&thread, "sf-release", release_pages, &releaser);
    if (status == SF_OK) {
        status = sf_save(checkpointer, import->step, &state, NULL);
        sf_announce(&releaser.monitor, &releaser.stopping);
        sf_threads_join(&thread, 1);
    }
    sf_monitor_destroy(&releaser.monitor);
    return status;
}

static sf_status store(const struct sf_import *import, const struct sf_input *input,
                       const struct description *state)
{
    struct sf_options options = SF_OPTIONS_DEFAULT;
    options.every = 1;
    options.keep = 0;
    options.staging_bytes = STAGING_BYTES;
    options.meta = state->meta;
    options.start = SF_START_APPEND;
    options.copies = sf_max(import->copies, 1);
    sf_checkpointer *checkpointer;
    SF_TRY(sf_open(import->location, &options, &checkpointer));
    struct sf_error error = {0};
    sf_error_keep(&error, check_location(import));
    if (error.status == SF_OK)
        sf_error_keep(&error, save(import, input, checkpointer, state));
    if (error.status == SF_OK)
        sf_error_keep(&error, sf_input_check_unchanged(input));
    sf_error_keep(&error, sf_close(checkpointer));
    return sf_error_raise(&error);
}

sf_status sf_import_run(const struct sf_import *import, const struct sf_input *input, json_t *tied)
{
    struct description state = {0};
    sf_status status = describe(import, input, &state, tied);
    if (status == SF_OK)
        status = store(import, input, &state);
    free_description(&state);
    return status;
}
