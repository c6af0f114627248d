/* The list of commands, and the entry point that finds and runs one. */
#include "base/suggest.h"
#include "cli/cli.h"

const struct command *const commands[] = {&ls_command,
                                          &show_command,
                                          &diff_command,
                                          &tag_command,
                                          &verify_command,
                                          &repair_command,
                                          &prune_command,
                                          &cp_command,
                                          &export_command,
                                          &import_command,
                                          &format_command,
                                          &serve_command,
                                          &keygen_command,
                                          &doctor_command,
                                          &bench_command,
                                          &run_command,
                                          NULL};

static void print_usage(FILE *stream)
{
    fputs("Usage: stillframe COMMAND [OPTIONS] [LOCATION...]\n\n" ABOUT_PROGRAM
          ".\n" ABOUT_LOCATIONS "\n\nCommands:\n",
          stream);
    EACH_COMMAND (command)
        fprintf(stream, "  %-8s%s\n", command->name, command->summary);
    fputs("\n`stillframe help COMMAND` gives its options, and --version the version.\n"
          "--generate KIND (" GENERATED_KINDS ") " ABOUT_GENERATE "\n"
          "Exit status: " ABOUT_EXIT_STATUS "\n",
          stream);
}

static int generate(const char *kind)
{
    static const struct {
        const char *kind;
        void (*print)(void);
    } generators[] = {{"man", print_manual},
                      {"bash", print_bash_completion},
                      {"zsh", print_zsh_completion},
                      {"fish", print_fish_completion}};
    for (size_t i = 0; i < SF_COUNT(generators); i++) {
        if (strcmp(kind, generators[i].kind) != 0)
            continue;
        generators[i].print();
        if (fflush(stdout) == 0 && !ferror(stdout))
            return 0;
        perror("stillframe: cannot write the output");
        return EXIT_FAILED;
    }
    fputs("stillframe: --generate needs one of: " GENERATED_KINDS "\n", stderr);
    return EXIT_USAGE;
}

static sf_status run_on_catalog(const struct command *command, const struct arguments *arguments,
                                bool *damaged)
{
    struct sf_catalog catalog;
    struct sf_volume_options options = {0};
    if (command == &repair_command) {
        options = arguments->mirror;
        options.repairing = true;
    }
    sf_status status = sf_catalog_open_with(&catalog, arguments->operands[0], &options);
    if (status == SF_OK)
        status = command->run(arguments, &catalog, damaged);
    sf_catalog_close(&catalog);
    return status;
}

static int run(const struct command *command, int count, char **words)
{
    struct arguments arguments;
    int exit_status = parse_arguments(command, count, words, &arguments);
    if (exit_status >= 0)
        return exit_status;

    bool damaged = false;
    exit_status = 0;
    sf_status status = command->run       ? run_on_catalog(command, &arguments, &damaged)
                       : command->run_job ? command->run_job(&arguments, &exit_status)
                                          : command->run_alone(&arguments, &damaged);
    if (status == SF_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = sf_fail_errno(errno, "cannot write the output");
    if (status != SF_OK) {
        fputs("stillframe: ", stderr);
        print_text(stderr, sf_error_message());
        fputc('\n', stderr);
    }
    if (status != SF_OK && command->fails_as_diff)
        return EXIT_USAGE;
    return status != SF_OK || damaged ? EXIT_FAILED : exit_status;
}

static int run_named(int count, char **words)
{
    EACH_COMMAND (command)
        if (strcmp(words[0], command->name) == 0)
            return run(command, count, words);
    struct sf_suggestion suggestion = {.typed = words[0]};
    EACH_COMMAND (command)
        sf_suggestion_offer(&suggestion, command->name);
    sf_suggestion_offer(&suggestion, "--version");
    sf_suggestion_offer(&suggestion, "--help");
    fprintf(stderr, "stillframe: there is no command \"%s\"%s.\n\n", words[0],
            sf_suggestion_hint(&suggestion, "").text);
    print_usage(stderr);
    return EXIT_USAGE;
}

int main(int count, char **words)
{
    if (count < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    const char *name = words[1];
    bool wants_help =
        strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0;
    if (wants_help && count == 2) {
        print_usage(stdout);
        return 0;
    }
    /* `help ls` means `ls --help`. */
    if (wants_help)
        return run_named(2, (char *[]){words[2], "--help", NULL});
    if (strcmp(name, "--version") == 0) {
        printf("stillframe %s\n", sf_version());
        return 0;
    }
    if (strcmp(name, "--generate") == 0)
        return generate(count == 3 ? words[2] : "");
    return run_named(count - 1, words + 1);
}
