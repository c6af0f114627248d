/* `stillframe show`: describes one snapshot and its tensors. */
#include "cli/cli.h"
#include "store/tags.h"
#include "store/tensor.h"

static struct sf_short_text format_device(int ordinal)
{
    struct sf_short_text out = {"cpu"};
    if (ordinal != SF_HOST)
        snprintf(out.text, sizeof out.text, "cuda:%d", ordinal);
    return out;
}

static json_t *tensor_json(const struct sf_stored_tensor *stored)
{
    const struct sf_tensor *tensor = &stored->tensor;
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        json_array_append_new(shape, json_integer(tensor->shape[i]));
    return json_pack("{so so so ss sI sI}", "name", json_text(tensor->name), "dtype",
                     json_text(tensor->dtype), "shape", shape, "device",
                     format_device(tensor->device).text, "bytes", (json_int_t)stored->span_bytes,
                     "buffer", (json_int_t)stored->buffer);
}

static sf_status show_json(const struct sf_selection *selection)
{
    const struct sf_manifest *manifest = &selection->part.manifest;
    json_t *json = snapshot_json(&selection->catalog, selection->listed);
    json_t *tensors = json_array();
    for (size_t i = 0; i < manifest->tensor_count; i++)
        json_array_append_new(tensors, tensor_json(&manifest->tensors[i]));
    json_object_set_new(json, "resumed_from", json_text(selection->listed->commit->resumed_from));
    json_object_set_new(json, "tensors", tensors);
    return print_json(json);
}

static void print_field(const char *label, const char *text)
{
    if (!text)
        return;
    printf("%-14s", label);
    print_text(stdout, text);
    putchar('\n');
}

static void show_text(const struct sf_selection *selection)
{
    struct sf_name_text name;
    struct sf_snapshot_info info = sf_catalog_info(&selection->catalog, selection->listed, &name);
    printf("%-14s%" PRId64 "\n%-14s%" PRIu64 "\n", "step", info.step, "attempt", info.attempt);
    print_field("time", format_time(info.time_ms).text);
    print_field("size", sf_format_bytes(info.bytes).text);
    print_field("added", sf_format_bytes(info.stored_bytes).text);
    static const char *const causes[SF_CAUSES] = {[SF_CHANGED] = "  changed",
                                                  [SF_SECOND_COPY] = "  second copy",
                                                  [SF_REWRITTEN] = "  rewritten",
                                                  [SF_UNCHANGED] = "unchanged"};
    const uint64_t *bytes = selection->listed->commit->bytes_by_cause;
    for (size_t i = 0; i < SF_CAUSES; i++)
        print_field(causes[i], bytes[i] > 0 ? sf_format_bytes(bytes[i]).text : NULL);
    print_field("taken for", info.reason);
    if (info.ranks > 1)
        printf("%-14s%" PRIu32 "; the tensors below are rank 0's\n", "ranks", info.ranks);
    print_field("diverged", selection->listed->commit->diverged);
    size_t cursor = 0;
    for (const char *tag; (tag = sf_tags_next(&selection->catalog, selection->listed, &cursor));)
        print_field("tag", tag);
    print_field("resumed from", selection->listed->commit->resumed_from);
    print_field("meta", info.meta);
    print_field("extra", info.extra);

    const struct sf_manifest *manifest = &selection->part.manifest;
    printf("%-14s%zu\n", "tensors", manifest->tensor_count);
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const struct sf_stored_tensor *stored = &manifest->tensors[i];
        printf("  %9s  %-7s  ", sf_format_bytes(stored->span_bytes).text,
               format_device(stored->tensor.device).text);
        print_text(stdout, stored->tensor.name);
        fputs("  ", stdout);
        print_text(stdout, sf_tensor_format(&stored->tensor).text);
        putchar('\n');
    }
}

static sf_status run(const struct arguments *arguments, struct sf_catalog *catalog, bool *damaged)
{
    struct sf_selection selection;
    sf_status status =
        sf_selection_open(&selection, catalog->volume->location, &arguments->selector);
    if (status == SF_OK && arguments->given & OPTION_JSON)
        status = show_json(&selection);
    else if (status == SF_OK)
        show_text(&selection);
    *damaged = selection.first_damage.status != SF_OK;
    sf_selection_close(&selection);
    return status;
}

const struct command show_command = {
    .name = "show",
    .operands = "LOCATION",
    .summary = "Describe one snapshot and its tensors",
    .details = "By default, the newest.",
    .least_operands = 1,
    .most_operands = 1,
    .options = OPTION_STEP | OPTION_TAG,
    .run = run,
};
