/* The man page, in roff. */
#include "cli/options.h"

static void print_escaped(const char *text)
{
    /* With this before it, no line can be taken for a request. */
    fputs("\\&", stdout);
    for (; *text; text++)
        switch (*text) {
        case '\n':
            fputs("\n\\&", stdout);
            break;
        case '-':
            fputs("\\-", stdout);
            break;
        case '\\':
            fputs("\\e", stdout);
            break;
        case '\'':
            fputs("\\(aq", stdout);
            break;
        case '`':
            fputs("\\(ga", stdout);
            break;
        default:
            putchar(*text);
        }
}

/* `before` and `after` are roff, and `text` is not. */
static void print_between(const char *before, const char *text, const char *after)
{
    fputs(before, stdout);
    print_escaped(text);
    fputs(after, stdout);
}

static void print_command(const struct command *command)
{
    print_between(".SS stillframe ", command->name, " [OPTIONS] ");
    print_between("", command->operands, "\n");
    print_between("", command->summary, ".\n");
    print_between("", command->details, "\n");
    EACH_OPTION (option, command) {
        print_between(".TP\n\\fB\\-\\-", option->name, "\\fR");
        if (option->value)
            print_between(" \\fI", option->value, "\\fR");
        print_between("\n", option->help, "\n");
    }
}

void print_manual(void)
{
    printf(".TH STILLFRAME 1 \"\" \"stillframe %s\" \"User Commands\"\n.nh\n.ad l\n", sf_version());
    print_between(".SH NAME\nstillframe \\- ", ABOUT_PROGRAM, "\n");
    puts(".SH SYNOPSIS\n.B stillframe\n.I COMMAND\n[OPTIONS] [LOCATION...]\n.br\n"
         ".B stillframe \\-\\-help\n|\n.B \\-\\-version\n|\n.BI \\-\\-generate \" KIND\"");
    print_between(".SH DESCRIPTION\n", ABOUT_LOCATIONS, "\n");
    print_between(".PP\n", "--generate KIND (" GENERATED_KINDS ") " ABOUT_GENERATE, "\n");
    puts(".SH COMMANDS");
    EACH_COMMAND (command)
        print_command(command);
    print_between(".SH EXIT STATUS\n", ABOUT_EXIT_STATUS, "\n");
}
