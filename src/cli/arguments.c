/* Parses a command's arguments, and prints its help. */
#include "base/environment.h"
#include "base/suggest.h"
#include "cli/options.h"

#include <getopt.h>
#include <stdarg.h>

static int print_help(const struct command *command)
{
    printf("Usage: stillframe %s [OPTIONS] %s\n\n%s.\n%s\n\nOptions:\n", command->name,
           command->operands, command->summary, command->details);
    EACH_OPTION (option, command)
        printf("  --%s %-*s %s\n", option->name, 23 - (int)strlen(option->name),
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

static int refuse_unknown(const struct command *command, const char *word)
{
    char name[SF_MAX_SUGGESTED_BYTES + 1];
    snprintf(name, sizeof name, "%.*s", (int)sf_min(strcspn(word, "="), sizeof name), word);
    struct sf_suggestion suggestion = {.typed = name + strspn(name, "-")};
    EACH_OPTION (option, command)
        sf_suggestion_offer(&suggestion, option->name);
    return refuse(command, "there is no option %s%s", name,
                  sf_suggestion_hint(&suggestion, "--").text);
}

/* getopt moves past a word such as -step only at its last letter. */
static const char *word_with_letter(char **words)
{
    const char *last = words[optind - 1];
    return !words[optind] || (last[0] == '-' && last[1] == (char)optopt && !last[2])
               ? last
               : words[optind];
}

static bool parse_size(const struct known_option *option, const char *text, uint64_t *bytes)
{
    char size[64];
    size_t length = strlen(text);
    if (option->flag == OPTION_SCRUB_RATE && length > 2 && strcmp(text + length - 2, "/s") == 0)
        length -= 2;
    snprintf(size, sizeof size, "%.*s", (int)sf_min(length, sizeof size), text);
    return length < sizeof size && sf_parse_bytes(size, bytes) && *bytes > 0;
}

static int refuse_time(const struct command *command, const struct known_option *option,
                       const char *text)
{
    char range[64] = "";
    if (option->most < INT64_MAX)
        snprintf(range, sizeof range, ", from %" PRIu64 " to %" PRIu64 " seconds", option->least,
                 option->most);
    return refuse(command, "--%s needs a time such as 90s, 10m or 1h30m%s, not \"%s\"",
                  option->name, *range || !option->least ? range : ", above 0", text);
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
    if (option->kind == BYTES && !parse_size(option, text, value))
        return refuse(command, "--%s needs a size such as 512M or 2G, not \"%s\"", option->name,
                      text);
    if (option->kind == SECONDS && !sf_parse_seconds(text, option->least, option->most, value))
        return refuse_time(command, option, text);
    if (option->kind != NUMBER || sf_parse_number(text, option->least, option->most, value))
        return -1;
    if (option->most == INT64_MAX)
        return refuse(command, "--%s needs a whole number%s, not \"%s\"", option->name,
                      option->least ? " above 0" : "", text);
    return refuse(command, "--%s needs a whole number from %" PRIu64 " to %" PRIu64 ", not \"%s\"",
                  option->name, option->least, option->most, text);
}

static int take_choice(const struct command *command, struct arguments *arguments)
{
    if (arguments->choice_count == SF_COUNT(arguments->choices))
        return refuse(command, "--step and --tag may choose two snapshots in all");
    arguments->choices[arguments->choice_count++] = arguments->selector;
    arguments->selector = (struct sf_selector){.step = -1};
    return -1;
}

static int take_operands(const struct command *command, size_t count, char **words,
                         struct arguments *arguments)
{
    if (count < command->least_operands || count > command->most_operands ||
        (command->options & ~arguments->given & OPTION_NEW_STEP) ||
        (command->options & OPTION_DRIVE && arguments->server.drive_count == 0))
        return refuse(command, "expected %s", command->operands);
    if (command->options & OPTION_EACH_STEP && count == 1 && arguments->choice_count == 0)
        return refuse(command, "choose snapshots with --step or --tag, or name a second location");
    if (arguments->keep_every > 0 && arguments->keep == 0)
        return refuse(command, "--keep-every needs --keep");
    if (arguments->given & OPTION_ALL &&
        arguments->given & (OPTION_KEEP | OPTION_ABANDONED | OPTION_DAMAGED))
        return refuse(command, "--all removes everything, and takes no choice of snapshots");
    if (arguments->given & OPTION_DELETE && arguments->given & OPTION_STEP_TO_TAG)
        return refuse(command, "--delete takes the tag from whichever step has it, and no --step");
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
        if (code == '?' && optopt >= FIRST_CODE)
            return refuse(command, "--%s takes no value", taken[optopt - FIRST_CODE]->name);
        if (code == '?')
            return refuse_unknown(command, optopt ? word_with_letter(words) : words[optind - 1]);
        if (code == 'h' || taken[code - FIRST_CODE]->flag == OPTION_HELP)
            return print_help(command);
        const struct known_option *option = taken[code - FIRST_CODE];
        arguments->given |= option->flag;
        int refusal = take_value(command, option, optarg, arguments);
        if (refusal < 0 && option->flag & (OPTION_EACH_STEP | OPTION_EACH_TAG))
            refusal = take_choice(command, arguments);
        if (refusal >= 0)
            return refusal;
    }
    return take_operands(command, (size_t)(count - optind), words + optind, arguments);
}
