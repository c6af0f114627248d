#include "cli/cli.h"

#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <string.h>

static const struct known_option {
    enum option_flag flag;
    const char *name, *value, *help;
} known[] = {
    {OPTION_STEP, "step", "N", "only this step"},
    {OPTION_TAG, "tag", "NAME", "only the snapshot with this tag"},
    {OPTION_KEEP, "keep", "N", "keep the newest N steps, and tagged snapshots"},
    {OPTION_KEEP_EVERY, "keep-every", "N", "with --keep, also keep multiples of N"},
    {OPTION_ABANDONED, "abandoned", NULL, "remove untagged snapshots that a later job left behind"},
    {OPTION_DAMAGED, "damaged", NULL, "read every snapshot, and remove the damaged ones"},
    {OPTION_DRY_RUN, "dry-run", NULL, "say what would be removed, and remove nothing"},
    {OPTION_JSON, "json", NULL, "print JSON"},
    {OPTION_HELP, "help", NULL, "print this help"},
};

static bool takes(const struct command *command, const struct known_option *option)
{
    return (command->options | OPTION_JSON | OPTION_HELP) & option->flag;
}

static int print_help(const struct command *command)
{
    printf("Usage: stillframe %s [OPTIONS] %s\n\n%s.\n%s\n\nOptions:\n", command->name,
           command->operands, command->summary, command->details);
    for (size_t i = 0; i < SF_COUNT(known); i++)
        if (takes(command, &known[i]))
            printf("  --%s %-*s%s\n", known[i].name, 14 - (int)strlen(known[i].name),
                   known[i].value ? known[i].value : "", known[i].help);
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

static bool parse_number(const char *text, uint64_t least, uint64_t *value)
{
    errno = 0;
    *value = strtoull(text, NULL, 10);
    return *text && strspn(text, "0123456789") == strlen(text) && errno == 0 && *value >= least &&
           *value <= INT64_MAX;
}

static bool take_value(enum option_flag flag, const char *text, struct arguments *arguments)
{
    uint64_t step;
    switch (flag) {
    case OPTION_STEP:
        if (!parse_number(text, 0, &step))
            return false;
        arguments->selector.step = (int64_t)step;
        return true;
    case OPTION_KEEP:
        return parse_number(text, 1, &arguments->keep);
    case OPTION_KEEP_EVERY:
        return parse_number(text, 1, &arguments->keep_every);
    case OPTION_TAG:
        arguments->selector.tag = text;
        return true;
    default:
        return true;
    }
}

int parse_arguments(const struct command *command, int count, char **words,
                    struct arguments *arguments)
{
    enum { FIRST_CODE = 256 };
    struct option options[SF_COUNT(known) + 1] = {{0}};
    for (size_t i = 0, used = 0; i < SF_COUNT(known); i++)
        if (takes(command, &known[i]))
            options[used++] =
                (struct option){known[i].name, known[i].value != NULL, NULL, FIRST_CODE + (int)i};

    *arguments = (struct arguments){.selector.step = -1};
    for (int code; (code = getopt_long(count, words, ":h", options, NULL)) != -1;) {
        if (code == ':')
            return refuse(command, "%s needs a value", words[optind - 1]);
        if (code == '?' && optopt > 0 && optopt < FIRST_CODE)
            return refuse(command, "there is no option -%c", optopt);
        if (code == '?')
            return refuse(command, "there is no option %s", words[optind - 1]);
        if (code == 'h' || known[code - FIRST_CODE].flag == OPTION_HELP)
            return print_help(command);
        const struct known_option *option = &known[code - FIRST_CODE];
        arguments->given |= option->flag;
        if (!take_value(option->flag, optarg, arguments))
            return refuse(command, "--%s needs a whole number%s, not \"%s\"", option->name,
                          option->flag == OPTION_STEP ? "" : " above 0", optarg);
    }
    if ((size_t)(count - optind) != command->location_count)
        return refuse(command, "expected %s", command->operands);
    if (arguments->keep_every > 0 && arguments->keep == 0)
        return refuse(command, "--keep-every needs --keep");
    for (size_t i = 0; i < command->location_count; i++)
        arguments->locations[i] = words[(size_t)optind + i];
    return -1;
}
