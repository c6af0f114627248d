#include "cli/cli.h"

#include <errno.h>
#include <string.h>

static const struct command *const commands[] = {
    &ls_command,     &show_command,   &verify_command, &repair_command, &prune_command,
    &cp_command,     &export_command, &import_command, &format_command, &serve_command,
    &keygen_command, &doctor_command, &bench_command,  &run_command};

static void print_usage(FILE *stream)
{
    fprintf(stream, "Usage: stillframe COMMAND [OPTIONS] [LOCATION...]\n\n"
                    "Looks after the snapshots of a training run. A location is a directory,\n"
                    "RAW-DRIVE/RUN or sf://HOST[:PORT]/RUN; or several, as mirror:A,B or "
                    "sf://A,B/RUN.\n\nCommands:\n");
    for (size_t i = 0; i < SF_COUNT(commands); i++)
        fprintf(stream, "  %-8s%s\n", commands[i]->name, commands[i]->summary);
    fprintf(stream, "\n`stillframe COMMAND --help` gives the options; --version the version.\n"
                    "Exit status: 0 success, 1 failure or damage found, 2 wrong usage.\n");
}

static sf_status run_on_catalog(const struct command *command, const struct arguments *arguments,
                                bool *damaged)
{
    struct sf_catalog catalog;
    struct sf_mirror_options options = {0};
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
    return status != SF_OK || damaged ? EXIT_FAILED : exit_status;
}

int main(int count, char **words)
{
    if (count < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    const char *name = words[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return 0;
    }
    if (strcmp(name, "--version") == 0) {
        printf("stillframe %s\n", sf_version());
        return 0;
    }
    for (size_t i = 0; i < SF_COUNT(commands); i++)
        if (strcmp(name, commands[i]->name) == 0)
            return run(commands[i], count - 1, words + 1);
    fprintf(stderr, "stillframe: there is no command \"%s\".\n\n", name);
    print_usage(stderr);
    return EXIT_USAGE;
}
