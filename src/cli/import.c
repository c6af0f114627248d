/* `stillframe import`: stores safetensors files as a snapshot. */
#include "safetensors/import.h"
#include "cli/cli.h"
#include "safetensors/leaves.h"
#include "volume/s3/s3.h"

#include <signal.h>

/* Not on the stack, since explain_fault() needs them. */
static struct sf_input input;
static struct progress_bar bar;

/*
 * The copy cannot go on, and a snapshot that is left in the middle is never committed. A fault in
 * the input interrupts only copying or parsing, so stdio is safe to use.
 */
static void explain_fault(int number, siginfo_t *fault, void *context)
{
    (void)context;
    const char *path = fault->si_code > 0 ? sf_input_path_at(&input, fault->si_addr) : NULL;
    if (!path) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    flockfile(stderr); /* for good, since other threads meet the same fault */
    progress_clear(&bar);
    fputs("stillframe: cannot import ", stderr);
    print_text(stderr, path);
    fputs(": it was cut short while it was read, or its drive failed. No snapshot was added. "
          "Import it again once it is complete\n",
          stderr);
    _exit(EXIT_FAILED);
}

static sf_status report(const struct arguments *arguments, const struct sf_import *import,
                        json_t *tied)
{
    json_t *others = json_array();
    for (size_t i = 0; i < input.other_count; i++)
        json_array_append_new(others, json_text(input.others[i].path + input.folder_length));
    if (arguments->given & OPTION_JSON)
        /* clang-format off */
        return print_json(json_pack("{sI so sI sI sI so sO}",
                                    "step", (json_int_t)import->step,
                                    "key", json_text(import->key),
                                    "file_count", (json_int_t)input.file_count,
                                    "tensor_count", (json_int_t)input.tensor_count,
                                    "bytes", (json_int_t)input.bytes,
                                    "other_files", others,
                                    "tied", tied));
    /* clang-format on */
    printf("step %" PRId64 ": imported %zu tensors (%s) as ", import->step, input.tensor_count,
           sf_format_bytes(input.bytes).text);
    print_text(stdout, *import->key ? import->key : "the whole state");
    putchar('\n');
    for (size_t i = 0; i < json_array_size(others); i++) {
        fputs(i == 0 ? "with " : ", ", stdout);
        print_text(stdout, json_string_value(json_array_get(others, i)));
        fputs(i + 1 == json_array_size(others) ? "\n" : "", stdout);
    }
    json_decref(others);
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
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = explain_fault, .sa_flags = SA_SIGINFO},
              NULL);
    sf_status status = sf_input_open(import.path, &input);
    if (status == SF_OK) {
        import.progress = progress_start(&bar, "importing", input.bytes);
        /* An upload that is left costs money, so a signal waits until that is aborted. */
        if (strstr(import.location, SF_S3_SCHEME))
            defer_signals();
        status = sf_import_run(&import, &input, tied);
        progress_clear(&bar);
    }
    if (status == SF_OK)
        status = report(arguments, &import, tied);
    deliver_signals();
    sf_input_close(&input);
    json_decref(tied);
    return status;
}

const struct command import_command = {
    .name = "import",
    .operands = "IN.safetensors LOCATION --step N",
    .summary = "Store safetensors files as a snapshot",
    .details = "IN is a file, a model.safetensors.index.json, or their folder. A model's folder\n"
               "brings its config and tokenizer. The location must be new, or hold only\n"
               "imports of earlier steps.",
    .least_operands = 2,
    .most_operands = 2,
    .options = OPTION_NEW_STEP | OPTION_KEY | OPTION_COPIES,
    .run_alone = run,
};
