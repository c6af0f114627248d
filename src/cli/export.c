/* `stillframe export`: writes a snapshot's model as a safetensors file. */
#include "safetensors/export.h"
#include "cli/cli.h"
#include "safetensors/names.h"

static sf_status check_exportable(const struct arguments *arguments, const struct sf_wholes *wholes)
{
    if (json_object_size(wholes->unsupported) > 0 && !(arguments->given & OPTION_SKIP_UNSUPPORTED))
        return sf_fail(SF_UNSUPPORTED,
                       "safetensors cannot hold %s. Pass --skip-unsupported to export the rest",
                       sf_format_names(wholes->unsupported).text);
    if (wholes->count == 0 && !(wholes->imported && json_object_size(wholes->unsupported) == 0))
        return sf_fail(SF_NOT_FOUND,
                       "it has no tensor to export%s%.200s. `stillframe show` lists its tensors",
                       *wholes->key ? " under " : "", wholes->key);
    return SF_OK;
}

static json_t *names_json(json_t *names)
{
    json_t *list = json_array(), *value;
    const char *name;
    json_object_foreach (names, name, value)
        json_array_append_new(list, json_text(name));
    return list;
}

static void print_report(const struct arguments *arguments, const struct sf_snapshot_info *info,
                         const struct sf_wholes *wholes, json_t *tied)
{
    printf("step %" PRId64 ": exported %zu tensors (%s) of ", info->step,
           wholes->count - json_object_size(tied), sf_format_bytes(sf_export_bytes(wholes)).text);
    print_text(stdout, *wholes->key ? wholes->key : "the whole state");
    fputs(" to ", stdout);
    print_text(stdout, arguments->operands[1]);
    putchar('\n');
    if (!arguments->key && !*wholes->key)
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

static sf_status report(const struct arguments *arguments, const struct sf_snapshot_info *info,
                        const struct sf_wholes *wholes)
{
    json_t *tied = json_object();
    for (size_t i = 0; i < wholes->count; i++)
        if (wholes->items[i].tied_to)
            json_object_set_new(tied, wholes->items[i].name,
                                json_string(wholes->items[i].tied_to->name));
    if (!(arguments->given & OPTION_JSON)) {
        print_report(arguments, info, wholes, tied);
        json_decref(tied);
        return SF_OK;
    }
    /* clang-format off */
    return print_json(json_pack("{sI so so sI sI sI so so so so}",
                                "step", (json_int_t)info->step,
                                "key", json_text(wholes->key),
                                "file", json_text(arguments->operands[1]),
                                "ranks", (json_int_t)info->ranks,
                                "tensor_count", (json_int_t)(wholes->count - json_object_size(tied)),
                                "bytes", (json_int_t)sf_export_bytes(wholes),
                                "tied", tied,
                                "unsupported", names_json(wholes->unsupported),
                                "not_tensors", names_json(wholes->plain),
                                "other_keys", names_json(wholes->beside)));
    /* clang-format on */
}

static sf_status export_snapshot(const struct arguments *arguments, sf_reader *reader)
{
    const struct sf_snapshot_info *info = sf_reader_contents(reader)->info;
    struct sf_wholes wholes;
    struct progress_bar bar = {0};
    sf_status status = sf_wholes_gather(reader, arguments->key, &wholes);
    if (status == SF_OK)
        status = check_exportable(arguments, &wholes);
    if (status == SF_OK)
        status = sf_export_write(reader, &wholes, arguments->operands[1], SF_EXPORT_WINDOW_BYTES,
                                 progress_start(&bar, "exporting", sf_export_bytes(&wholes)));
    progress_clear(&bar);
    if (status == SF_OK)
        status = report(arguments, info, &wholes);
    else if (status != SF_DAMAGED)
        sf_error_prefix("cannot export step %" PRId64 " of %s", info->step, arguments->operands[0]);
    sf_wholes_free(&wholes);
    return status;
}

static sf_status export_newest_intact(const struct arguments *arguments, sf_reader *reader)
{
    for (;;) {
        sf_status status = export_snapshot(arguments, reader);
        if (status != SF_DAMAGED)
            return status;
        (void)sf_reader_vote(reader, status, sf_error_message());
        SF_TRY(sf_reader_fall_back(reader));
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
    sf_reader *reader;
    SF_TRY(check_name(arguments->operands[1]));
    SF_TRY(sf_reader_open(arguments->operands[0], &arguments->selector, &reader));
    sf_status status = export_newest_intact(arguments, reader);
    sf_reader_close(reader);
    return status;
}

const struct command export_command = {
    .name = "export",
    .operands = "LOCATION OUT.safetensors",
    .summary = "Write a snapshot's model as a safetensors file",
    .details =
        "By default it takes the newest intact snapshot, and its entry \"model\" or else its\n"
        "whole state. Shards are joined. The file appears whole or not at all.",
    .least_operands = 2,
    .most_operands = 2,
    .options = OPTION_STEP | OPTION_TAG | OPTION_KEY | OPTION_SKIP_UNSUPPORTED,
    .run_alone = run,
};
