#include "exchange/import.h"
#include "cli/cli.h"
#include "exchange/leaves.h"

#include <inttypes.h>

static sf_status report(const struct arguments *arguments, const struct sf_import *import,
                        const struct sf_input *input, json_t *tied)
{
    if (arguments->given & OPTION_JSON)
        /* clang-format off */
        return print_json(json_pack("{sI so sI sI sI sO}",
                                    "step", (json_int_t)import->step,
                                    "key", json_text(import->key),
                                    "file_count", (json_int_t)input->file_count,
                                    "tensor_count", (json_int_t)input->tensor_count,
                                    "bytes", (json_int_t)input->bytes,
                                    "tied", tied));
    /* clang-format on */
    printf("step %" PRId64 ": imported %zu tensors (%s) as ", import->step, input->tensor_count,
           sf_format_bytes(input->bytes).text);
    print_text(stdout, *import->key ? import->key : "the whole state");
    putchar('\n');
    print_names("tied, as the metadata says", tied);
    return SF_OK;
}

static sf_status run(const struct arguments *arguments, bool *failed)
{
    *failed = false;
    struct sf_import import = {.path = arguments->operands[0],
                               .location = arguments->operands[1],
                               .key = arguments->key ? arguments->key : SF_DEFAULT_KEY,
                               .step = arguments->selector.step,
                               .copies = arguments->mirror.copies};
    json_t *tied = json_object();
    struct sf_input input;
    sf_status status = sf_input_open(import.path, &input);
    if (status == SF_OK) {
        struct progress_bar bar;
        import.progress = progress_start(&bar, "importing", input.bytes);
        status = sf_import_run(&import, &input, tied);
        progress_clear(&bar);
    }
    if (status == SF_OK)
        status = report(arguments, &import, &input, tied);
    sf_input_close(&input);
    json_decref(tied);
    return status;
}

const struct command import_command = {
    .name = "import",
    .operands = "IN.safetensors LOCATION --step N",
    .summary = "Store safetensors files as a snapshot",
    .details = "IN is a file, a model.safetensors.index.json, or their folder. The location must\n"
               "be new, or hold only imports of earlier steps.",
    .least_operands = 2,
    .most_operands = 2,
    .options = OPTION_NEW_STEP | OPTION_KEY | OPTION_COPIES,
    .run_alone = run,
};
