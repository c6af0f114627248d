/* `stillframe export`: writes a snapshot's model as a folder, or as one safetensors file. */
#include "cli/cli.h"
#include "safetensors/arrange.h"
#include "safetensors/convert.h"
#include "safetensors/export_folder.h"
#include "safetensors/names.h"
#include "safetensors/pinning.h"
#include "volume/directory/path.h"

#include <sys/stat.h>

enum { MAX_TRIES = 8 };

struct exporting {
    const struct arguments *arguments;
    const struct sf_dtype *dtype; /* or NULL */
    sf_reader *reader;
    bool is_folder;
    struct sf_pretrained model;
    struct sf_wholes wholes;
    json_t *files; /* those of a folder that were written */
};

/* A name with no ending is a folder's if there is a model to fill one. */
static bool names_folder(const struct exporting *self)
{
    const char *typed = self->arguments->operands[1];
    char path[PATH_MAX];
    struct stat facts;
    if (sf_has_suffix(typed, "/"))
        return true;
    if (sf_path_expand(typed, path) == SF_OK && stat(path, &facts) == 0)
        return S_ISDIR(facts.st_mode);
    return !sf_has_suffix(typed, SF_WEIGHTS_ENDING) &&
           (self->arguments->given & OPTION_SHARD_SIZE || sf_has_pretrained(self->reader));
}

static bool any_name_has(const struct sf_wholes *wholes, const char *part)
{
    for (size_t i = 0; i < wholes->count; i++)
        if (strstr(wholes->items[i].name, part))
            return true;
    return false;
}

/* By the names, since older snapshots have nothing else. Any model may have one of these. */
static bool has_peft_names(const struct sf_wholes *wholes)
{
    return any_name_has(wholes, "base_model.") + any_name_has(wholes, ".base_layer.") +
               (any_name_has(wholes, ".lora_") || any_name_has(wholes, ".default")) >=
           2;
}

/* from_pretrained() would find none of its names there, and leave the model as it was built. */
static sf_status check_loadable(const struct exporting *self)
{
    const char *name = basename(self->arguments->operands[1]);
    bool is_sought = self->is_folder ? !self->model.record
                                     : strcmp(name, SF_MODEL_STEM SF_WEIGHTS_ENDING) == 0 ||
                                           (strcmp(name, SF_ADAPTER_STEM SF_WEIGHTS_ENDING) == 0 &&
                                            !self->wholes.imported);
    if (!is_sought || !has_peft_names(&self->wholes))
        return SF_OK;
    return sf_fail(SF_UNSUPPORTED,
                   "these are a PEFT model's tensors, which from_pretrained() would load as random "
                   "weights. %s. For its state_dict, export to a file such as state.safetensors",
                   !self->is_folder && sf_has_pretrained(self->reader)
                       ? "Name a folder, as in my-adapter/"
                       : "The snapshot has no adapter config: restore it in Python, and call "
                         "save_pretrained() or take another snapshot of the model itself");
}

static sf_status check_exportable(const struct exporting *self)
{
    const struct arguments *arguments = self->arguments;
    const struct sf_wholes *wholes = &self->wholes;
    if (json_object_size(wholes->unsupported) > 0 && !(arguments->given & OPTION_SKIP_UNSUPPORTED))
        return sf_fail(SF_UNSUPPORTED,
                       "safetensors cannot hold %s. Pass --skip-unsupported to export the rest",
                       sf_format_names(wholes->unsupported).text);
    if (wholes->count == 0 &&
        !(wholes->imported && !self->is_folder && json_object_size(wholes->unsupported) == 0))
        return sf_fail(SF_NOT_FOUND,
                       "it has no tensor to export%s%.200s. `stillframe show` lists its tensors",
                       *wholes->key ? " under " : "", wholes->key);
    if (!self->is_folder && arguments->given & OPTION_SHARD_SIZE)
        return sf_fail(SF_INVALID, "--max-shard-size is for a folder. Name one, as in my-model/");
    return check_loadable(self);
}

static json_t *names_json(json_t *names)
{
    json_t *list = json_array(), *value;
    const char *name;
    json_object_foreach (names, name, value)
        json_array_append_new(list, json_text(name));
    return list;
}

static void print_folder(const struct exporting *self)
{
    print_names("files", self->files);
    if (!self->model.record)
        puts("it has no config there, being no transformers or PEFT model, or an older snapshot");
    else if (!json_object_get(self->files, SF_TOKENIZER_FILE))
        puts("it has no tokenizer; snapshots carry one that is an entry of the state");
    print_names("left out, as they are outside the model", self->wholes.outside);
}

static void print_report(const struct exporting *self, const struct sf_snapshot_info *info,
                         json_t *tied)
{
    const struct arguments *arguments = self->arguments;
    const struct sf_wholes *wholes = &self->wholes;
    printf("step %" PRId64 ": exported %zu tensors (%s) of ", info->step,
           wholes->count - json_object_size(tied), sf_format_bytes(sf_export_bytes(wholes)).text);
    print_text(stdout, *wholes->key ? wholes->key : "the whole state");
    fputs(" to ", stdout);
    print_text(stdout, arguments->operands[1]);
    putchar('\n');
    if (self->is_folder)
        print_folder(self);
    if (!arguments->key && !*wholes->key && !self->model.record)
        puts("it has no entry \"model\"; --key takes another, such as state_dict or app/model");
    if (info->ranks > 1)
        printf("joined from %" PRIu32 " ranks; buffers that differ are the lowest rank's\n",
               info->ranks);
    if (wholes->unwrapped)
        puts("dropped the prefixes of torch.compile or DDP from names");
    print_names("written once, being tied", tied);
    print_names("left out, as safetensors cannot hold them", wholes->unsupported);
    print_names("left out, as they are not tensors", wholes->plain);
    print_names("not under the key", wholes->beside);
}

static sf_status report(const struct exporting *self, const struct sf_snapshot_info *info)
{
    const struct arguments *arguments = self->arguments;
    const struct sf_wholes *wholes = &self->wholes;
    json_t *tied = json_object();
    for (size_t i = 0; i < wholes->count; i++)
        if (wholes->items[i].tied_to)
            json_object_set_new(tied, wholes->items[i].name,
                                json_string(wholes->items[i].tied_to->name));
    if (!(arguments->given & OPTION_JSON)) {
        print_report(self, info, tied);
        json_decref(tied);
        return SF_OK;
    }
    /* clang-format off */
    return print_json(json_pack("{sI so so so sI sI sI so so so so so}",
                                "step", (json_int_t)info->step,
                                "key", json_text(wholes->key),
                                "file", json_text(arguments->operands[1]),
                                "files", names_json(self->files),
                                "ranks", (json_int_t)info->ranks,
                                "tensor_count", (json_int_t)(wholes->count - json_object_size(tied)),
                                "bytes", (json_int_t)sf_export_bytes(wholes),
                                "tied", tied,
                                "unsupported", names_json(wholes->unsupported),
                                "not_tensors", names_json(wholes->plain),
                                "outside", names_json(wholes->outside),
                                "other_keys", names_json(wholes->beside)));
    /* clang-format on */
}

static sf_status prepare(struct exporting *self)
{
    const char *key = self->arguments->key;
    self->is_folder = names_folder(self);
    SF_TRY(sf_pin_parts(self->reader));
    SF_TRY(self->is_folder ? sf_pretrained_find(self->reader, key, &self->model) : SF_OK);
    SF_TRY(
        sf_wholes_gather(self->reader, self->model.record ? self->model.key : key, &self->wholes));
    if (self->dtype)
        SF_TRY(sf_pretrained_keep_float32(self->reader, self->dtype, &self->wholes));
    if (self->is_folder)
        SF_TRY(sf_arrange(self->reader, &self->model, &self->wholes));
    if (self->dtype)
        sf_wholes_convert(&self->wholes, self->dtype);
    return check_exportable(self);
}

static sf_status write_out(struct exporting *self)
{
    const struct arguments *arguments = self->arguments;
    struct progress_bar bar = {0};
    struct sf_folder_export folder = {
        .reader = self->reader,
        .model = &self->model,
        .wholes = &self->wholes,
        .dtype = self->dtype,
        .shard_bytes =
            arguments->given & OPTION_SHARD_SIZE ? arguments->shard_bytes : SF_DEFAULT_SHARD_BYTES,
        .progress = progress_start(&bar, "exporting", sf_export_bytes(&self->wholes))};
    sf_status status = self->is_folder
                           ? sf_export_folder(&folder, arguments->operands[1], self->files)
                           : sf_export_write(self->reader, &self->wholes, arguments->operands[1],
                                             SF_EXPORT_WINDOW_BYTES, folder.progress);
    progress_clear(&bar);
    return status;
}

static sf_status export_snapshot(struct exporting *self)
{
    const struct sf_snapshot_info *info = sf_reader_contents(self->reader)->info;
    self->files = json_object();
    sf_status status = prepare(self);
    if (status == SF_OK)
        status = write_out(self);
    if (status == SF_OK)
        status = report(self, info);
    else if (status != SF_DAMAGED)
        sf_error_prefix("cannot export step %" PRId64 " of %s", info->step,
                        self->arguments->operands[0]);
    sf_wholes_free(&self->wholes);
    sf_pretrained_free(&self->model);
    json_decref(self->files);
    return status;
}

/* If a job has pruned the snapshot, those before it have gone too, and there is a newer one. */
static sf_status export_newest_intact(struct exporting *self)
{
    const struct arguments *arguments = self->arguments;
    for (int tries = 1;;) {
        sf_status status = export_snapshot(self);
        if (status != SF_DAMAGED)
            return status;
        (void)sf_reader_vote(self->reader, status, sf_error_message());
        if (sf_names_one(&arguments->selector) || tries == MAX_TRIES ||
            !sf_was_pruned(self->reader)) {
            SF_TRY(sf_reader_fall_back(self->reader));
            continue;
        }
        tries++;
        sf_reader_close(self->reader);
        self->reader = NULL;
        SF_TRY(sf_reader_open(arguments->operands[0], &arguments->selector, &self->reader));
    }
}

/* torch.load() could not read the file, which might also replace a checkpoint that it can. */
static sf_status check_name(const char *path)
{
    static const char *const suffixes[] = {".pt", ".pth", ".bin", ".ckpt"};
    for (size_t i = 0; i < SF_COUNT(suffixes); i++)
        if (sf_has_suffix(path, suffixes[i]))
            return sf_fail(
                SF_INVALID,
                "cannot export to %s: export writes safetensors, which torch.load() cannot read "
                "under a name that ends in %s. End the name in .safetensors; or for a PyTorch "
                "file, call torch.save(stillframe.load(LOCATION), FILE) in Python",
                path, suffixes[i]);
    return SF_OK;
}

static sf_status run(const struct arguments *arguments, bool *failed)
{
    *failed = false;
    struct exporting self = {.arguments = arguments};
    SF_TRY(arguments->dtype ? sf_convert_parse(arguments->dtype, &self.dtype) : SF_OK);
    SF_TRY(check_name(arguments->operands[1]));
    SF_TRY(sf_reader_open(arguments->operands[0], &arguments->selector, &self.reader));
    sf_status status = export_newest_intact(&self);
    sf_reader_close(self.reader);
    return status;
}

const struct command export_command = {
    .name = "export",
    .operands = "LOCATION FOLDER/|FILE.safetensors",
    .summary = "Write a snapshot's model for from_pretrained, or as a file",
    .details =
        "By default it takes the newest intact snapshot, and its entry \"model\" or else its\n"
        "whole state. A folder gets what save_pretrained would write: the weights, the\n"
        "config and the tokenizer, or a PEFT model's adapters. A file gets the tensors\n"
        "under their state_dict names. Neither is ever left half written.",
    .least_operands = 2,
    .most_operands = 2,
    .options = OPTION_STEP | OPTION_TAG | OPTION_KEY | OPTION_SKIP_UNSUPPORTED | OPTION_DTYPE |
               OPTION_SHARD_SIZE,
    .run_alone = run,
};
