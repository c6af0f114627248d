#include "cli/options.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

static int print_help(const struct command *command)
{
    printf("Usage: stillframe %s [OPTIONS] %s\n\n%s.\n%s\n\nOptions:\n", command->name,
           command->operands, command->summary, command->details);
    EACH_OPTION (option, command)
        printf("  --%s %-*s%s\n", option->name, 21 - (int)strlen(option->name),
               option->value ? option->value : "", option->help);
    return 0;
}

static int SF_PRINTF(2) refuse(const struct command *command, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "stillframe %s: ", command->name);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, ". See `stillframe %s --help`\n", command->name);
    va_end(arguments);
    return EXIT_USAGE;
}

static int take_value(const struct command *command, const struct known_option *option,
                      const char *text, struct arguments *arguments)
{
    void *value = (char *)arguments + option->offset;
    struct sf_server_options *server = &arguments->server;
    if (option->kind == LIST) {
        bool drive = option->flag == OPTION_DRIVE;
        size_t *count = drive ? &server->drive_count : &server->rdma_count;
        size_t most = drive ? SF_COUNT(server->drives) : SF_COUNT(server->rdma);
        if (*count == most)
            return refuse(command, "--%s may be given %zu times", option->name, most);
        (drive ? server->drives : server->rdma)[(*count)++] = text;
    }
    if (option->kind == TEXT)
        *(const char **)value = text;
    if (option->kind == BYTES && !(sf_parse_bytes(text, value) && *(uint64_t *)value > 0))
        return refuse(command, "--%s needs a size such as 512M or 2G, not \"%s\"", option->name,
                      text);
    if (option->kind != NUMBER || sf_parse_number(text, option->least, option->most, value))
        return -1;
    if (option->most == INT64_MAX)
        return refuse(command, "--%s needs a whole number%s, not \"%s\"", option->name,
                      option->least ? " above 0" : "", text);
    return refuse(command, "--%s needs a whole number from %" PRIu64 " to %" PRIu64 ", not \"%s\"",
                  option->name, option->least, option->most, text);
}

static int take_operands(const struct command *command, size_t count, char **words,
                         struct arguments *arguments)
{
    if (count < command->least_operands || count > command->most_operands ||
        (command->options & ~arguments->given & OPTION_NEW_STEP) ||
        (command->options & OPTION_DRIVE && arguments->server.drive_count == 0))
        return refuse(command, "expected %s", command->operands);
    if (arguments->keep_every > 0 && arguments->keep == 0)
        return refuse(command, "--keep-every needs --keep");
    if (arguments->given & OPTION_ALL &&
        arguments->given & (OPTION_KEEP | OPTION_ABANDONED | OPTION_DAMAGED))
        return refuse(command, "--all removes everything, and takes no choice of snapshots");
    if (arguments->given & OPTION_ACCEPT_LOSS && !(arguments->given & OPTION_REPLACE))
        return refuse(command, "--accept-loss needs --replace");
    if (arguments->given & OPTION_NO_MEMORY && arguments->given & OPTION_MEMORY_EVERY)
        return refuse(command, "give --no-memory or --memory-every, not both");
    arguments->run.command = words;
    arguments->mirror.replace = arguments->given & OPTION_REPLACE;
    arguments->mirror.accept_loss = arguments->given & OPTION_ACCEPT_LOSS;
    arguments->server.mirror = arguments->mirror;
    for (size_t i = 0; i < sf_min(count, SF_COUNT(arguments->operands)); i++)
        arguments->operands[i] = words[i];
    arguments->server.plain_data = arguments->given & OPTION_PLAIN_DATA;
    return -1;
}

int parse_arguments(const struct command *command, int count, char **words,
                    struct arguments *arguments)
{
    enum { FIRST_CODE = 256 };
    struct option options[MAX_OPTIONS + 1] = {{0}};
    const struct known_option *taken[MAX_OPTIONS];
    int used = 0;
    EACH_OPTION (option, command) {
        options[used] =
            (struct option){option->name, option->value != NULL, NULL, FIRST_CODE + used};
        taken[used++] = option;
    }

    *arguments = (struct arguments){
        .selector.step = -1, .server = SF_SERVER_OPTIONS_DEFAULT, .run = SF_RUN_OPTIONS_DEFAULT};
    /* With the plus, options end at the first operand: those after it are the job's. */
    const char *letters = command->run_job ? "+:h" : ":h";
    for (int code; (code = getopt_long(count, words, letters, options, NULL)) != -1;) {
        if (code == ':')
            return refuse(command, "%s needs a value", words[optind - 1]);
        if (code == '?' && optopt > 0 && optopt < FIRST_CODE)
            return refuse(command, "there is no option -%c", optopt);
        if (code == '?')
            return refuse(command, "there is no option %s", words[optind - 1]);
        if (code == 'h' || taken[code - FIRST_CODE]->flag == OPTION_HELP)
            return print_help(command);
        const struct known_option *option = taken[code - FIRST_CODE];
        arguments->given |= option->flag;
        int refusal = take_value(command, option, optarg, arguments);
        if (refusal >= 0)
            return refusal;
    }
    return take_operands(command, (size_t)(count - optind), words + optind, arguments);
}
