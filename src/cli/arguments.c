#include "cli/cli.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

#define AT(member) offsetof(struct arguments, member)
enum kind { FLAG, TEXT, NUMBER, BYTES, LIST };

static const struct known_option {
    uint64_t flag;
    enum kind kind;
    const char *name, *value, *help;
    size_t offset;
    uint64_t least, most;
} known[] = {
    {OPTION_STEP, NUMBER, "step", "N", "only this step", AT(selector.step), 0, INT64_MAX},
    {OPTION_TAG, TEXT, "tag", "NAME", "only the snapshot with this tag",
     .offset = AT(selector.tag)},
    {OPTION_NEW_STEP, NUMBER, "step", "N", "the new snapshot's step", AT(selector.step), 0,
     INT64_MAX},
    {OPTION_KEY, TEXT, "key", "PATH", "the entry of the state (model); '' is the whole state",
     .offset = AT(key)},
    {OPTION_SKIP_UNSUPPORTED, FLAG, "skip-unsupported",
     .help = "leave out the tensors that safetensors cannot hold"},
    {OPTION_KEEP, NUMBER, "keep", "N", "keep the newest N steps, and tagged snapshots", AT(keep), 1,
     INT64_MAX},
    {OPTION_KEEP_EVERY, NUMBER, "keep-every", "N", "with --keep, also keep multiples of N",
     AT(keep_every), 1, INT64_MAX},
    {OPTION_ABANDONED, FLAG, "abandoned",
     .help = "remove untagged snapshots that a later job left behind"},
    {OPTION_DAMAGED, FLAG, "damaged", .help = "read every snapshot, and remove the damaged ones"},
    {OPTION_ALL, FLAG, "all",
     .help = "remove the whole run, the newest snapshot too; stop its job first"},
    {OPTION_DRY_RUN, FLAG, "dry-run", .help = "say what would be done, and change nothing"},
    {OPTION_DRIVE, LIST, "drive", "DIR", "for each directory or raw drive that stores the runs",
     .offset = 0},
    {OPTION_LISTEN, TEXT, "listen", "HOST:PORT",
     "the address (127.0.0.1:7411); any but loopback needs --keys", .offset = AT(server.listen)},
    {OPTION_KEYS, TEXT, "keys", "FILE", "lines of TENANT HEX-KEY [read-only] [quota=SIZE]",
     .offset = AT(server.keys)},
    {OPTION_METRICS, TEXT, "metrics", "HOST:PORT", "serve /metrics and /healthz there",
     .offset = AT(server.metrics)},
    {OPTION_POOL, BYTES, "pool", "SIZE", "memory for transfers (1G)",
     .offset = AT(server.pool_bytes)},
    {OPTION_RDMA, LIST, "rdma", "ADDRESS", "for each NIC to use (those that --listen covers)",
     .offset = 0},
    {OPTION_TRAFFIC_CLASS, NUMBER, "traffic-class", "N", "for RDMA packets, such as 106",
     AT(server.traffic_class), 0, UINT8_MAX},
    {OPTION_PLAIN_DATA, FLAG, "plain-data", .help = "do not encrypt snapshots that go over TCP"},
    {OPTION_TIMEOUT, NUMBER, "timeout", "SECONDS", "drop a client that is silent this long (30)",
     AT(server.timeout_seconds), 1, 3600},
    {OPTION_COPIES, NUMBER, "copies", "N", "of each snapshot, on several members (as before, or 1)",
     AT(mirror.copies), 1, SF_MAX_MEMBERS},
    {OPTION_REPLACE, FLAG, "replace",
     .help = "give up the absent members; empty ones take their place"},
    {OPTION_ACCEPT_LOSS, FLAG, "accept-loss",
     .help = "with --replace, even if snapshots go with them"},
    {OPTION_HOST, TEXT, "host", "NAME", "clients keep copies apart by this (the machine)",
     .offset = AT(server.host)},
    {OPTION_SCRUB_RATE, BYTES, "scrub-rate", "SIZE",
     "the most that the scrub reads in a second (256M)",
     .offset = AT(server.scrub_bytes_per_second)},
    {OPTION_SCRUB_EVERY, NUMBER, "scrub-every", "SECONDS",
     "from one scrub to the next (604800, a week)", AT(server.scrub_seconds), 1, INT64_MAX},
    {OPTION_CLIENTS, NUMBER, "clients", "N", "how many at once (1)", AT(clients), 1, 4096},
    {OPTION_SIZE, BYTES, "size", "SIZE", "what each moves (1G in all, and at least 32M each)",
     .offset = AT(size)},
    {OPTION_GPU, NUMBER, "gpu", "N", "move this GPU's memory, by GPUDirect or not at all", AT(gpu),
     0, SF_MAX_DEVICES - 1},
    {OPTION_MAX_RESTARTS, NUMBER, "max-restarts", "N", "in all (no limit); 0 never restarts",
     AT(run.max_restarts), 0, INT64_MAX},
    {OPTION_MEMORY_EVERY, NUMBER, "memory-every", "N",
     "steps between snapshots in memory (as often as is cheap)", AT(run.memory_every), 1,
     INT64_MAX},
    {OPTION_NO_MEMORY, FLAG, "no-memory", .help = "keep no snapshots in memory"},
    {OPTION_HANG_AFTER, NUMBER, "hang-after", "SECONDS",
     "restart after this long between steps (learned); 0 never", AT(run.hang_seconds), 0,
     INT64_MAX},
    {OPTION_GRACE, NUMBER, "grace", "SECONDS",
     "from SIGTERM to SIGKILL, for what the job leaves behind (10)", AT(run.grace_seconds), 0,
     86400},
    {OPTION_JSON, FLAG, "json", .help = "print JSON"},
    {OPTION_HELP, FLAG, "help", .help = "print this help"},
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
            printf("  --%s %-*s%s\n", known[i].name, 21 - (int)strlen(known[i].name),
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
    struct option options[SF_COUNT(known) + 1] = {{0}};
    for (size_t i = 0, used = 0; i < SF_COUNT(known); i++)
        if (takes(command, &known[i]))
            options[used++] =
                (struct option){known[i].name, known[i].value != NULL, NULL, FIRST_CODE + (int)i};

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
        if (code == 'h' || known[code - FIRST_CODE].flag == OPTION_HELP)
            return print_help(command);
        const struct known_option *option = &known[code - FIRST_CODE];
        arguments->given |= option->flag;
        int refusal = take_value(command, option, optarg, arguments);
        if (refusal >= 0)
            return refusal;
    }
    return take_operands(command, (size_t)(count - optind), words + optind, arguments);
}
