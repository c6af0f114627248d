/* The table of options, from which come parsing, --help, the man page and completion. */
#pragma once

#include "cli/cli.h"

enum { MAX_OPTIONS = 64 };
enum kind { FLAG, TEXT, NUMBER, BYTES, SECONDS, LIST };

struct known_option {
    uint64_t flag;
    enum kind kind;
    const char *name, *value, *help;
    size_t offset; /* in struct arguments */
    uint64_t least, most;
};

/* The command's first option, or the one after `previous`; NULL after the last. */
const struct known_option *next_option(const struct command *command,
                                       const struct known_option *previous);

#define EACH_OPTION(option, command)                                                               \
    for (const struct known_option *(option) = NULL; ((option) = next_option(command, option));)
