/* Completion scripts for bash, zsh and fish. */
#include "cli/options.h"

#define PROGRAM_OPTIONS "--help --version --generate"

static bool takes_path(const struct known_option *option)
{
    return strcmp(option->value, "DIR") == 0 || strcmp(option->value, "FILE") == 0;
}

/* Prints text inside single quotes. `quote` replaces a quote, and `special` is escaped. */
static void print_quoted(const char *text, const char *quote, const char *special)
{
    for (; *text; text++)
        if (*text == '\'')
            fputs(quote, stdout);
        else
            printf("%s%c", strchr(special, *text) ? "\\" : "", *text);
}

/* ---- bash: where it finds nothing, `-o default` offers files ---- */

static void print_bash_case(const struct command *command)
{
    printf("    %s)\n        options='", command->name);
    EACH_OPTION (option, command)
        printf(" --%s", option->name);
    fputs("'\n        typed='", stdout);
    EACH_OPTION (option, command)
        if (option->value && !takes_path(option))
            printf(" --%s", option->name);
    puts("'\n        ;;");
}

void print_bash_completion(void)
{
    fputs("_stillframe() {\n"
          "    local word=$2 before=$3 options='' typed=''\n"
          "    COMPREPLY=()\n"
          "    if ((COMP_CWORD == 1)); then\n"
          "        mapfile -t COMPREPLY < <(compgen -W '",
          stdout);
    EACH_COMMAND (command)
        printf("%s ", command->name);
    puts(PROGRAM_OPTIONS "' -- \"$word\")\n"
                         "        return\n"
                         "    fi\n"
                         "    [[ \" ${COMP_WORDS[*]:0:COMP_CWORD} \" == *' -- '* ]] && return\n"
                         "    case ${COMP_WORDS[1]} in\n"
                         "    --generate)\n"
                         "        mapfile -t COMPREPLY < <(compgen -W '" GENERATED_KINDS
                         "' -- \"$word\")\n"
                         "        return\n"
                         "        ;;");
    EACH_COMMAND (command)
        print_bash_case(command);
    puts("    esac\n"
         "    if [[ \"$typed \" == *\" $before \"* ]]; then\n"
         "        compopt +o default\n"
         "    elif [[ $word == -* ]]; then\n"
         "        mapfile -t COMPREPLY < <(compgen -W \"$options\" -- \"$word\")\n"
         "    fi\n"
         "}\n"
         "complete -o default -F _stillframe stillframe");
}

/* ---- zsh ---- */

static void print_zsh_text(const char *text)
{
    print_quoted(text, "'\\''", "\\[]:");
}

static void print_zsh_case(const struct command *command)
{
    printf("    %s)\n        _arguments -S \\\n", command->name);
    EACH_OPTION (option, command) {
        printf("            '%s--%s%s[", option->kind == LIST ? "*" : "", option->name,
               option->value ? "=" : "");
        print_zsh_text(option->help);
        putchar(']');
        if (option->value) {
            putchar(':');
            print_zsh_text(option->value);
            fputs(takes_path(option) ? ":_files" : ": ", stdout);
        }
        puts("' \\");
    }
    printf("            '%s'\n        ;;\n",
           command->run_job ? "*::command:_normal" : "*:path:_files");
}

void print_zsh_completion(void)
{
    puts("#compdef stillframe\n"
         "_stillframe() {\n"
         "    if ((CURRENT == 2)); then\n"
         "        local -a choices=(");
    EACH_COMMAND (command) {
        printf("            '%s:", command->name);
        print_quoted(command->summary, "'\\''", "\\");
        puts("'");
    }
    puts("            " PROGRAM_OPTIONS "\n"
         "        )\n"
         "        _describe command choices\n"
         "        return\n"
         "    fi\n"
         "    shift words\n"
         "    ((CURRENT--))\n"
         "    case $words[1] in\n"
         "    --generate)\n"
         "        compadd " GENERATED_KINDS "\n"
         "        ;;");
    EACH_COMMAND (command)
        print_zsh_case(command);
    puts("    esac\n"
         "}\n"
         "if [[ $funcstack[1] == _stillframe ]]; then\n"
         "    _stillframe \"$@\"\n"
         "else\n"
         "    compdef _stillframe stillframe\n"
         "fi");
}

/* ---- fish ---- */

static void print_fish_description(const char *text)
{
    fputs(" -d '", stdout);
    print_quoted(text, "\\'", "\\");
    puts("'");
}

void print_fish_completion(void)
{
    puts("function __stillframe_is\n"
         "    set -l words (commandline -opc)\n"
         "    test \"$words[2]\" = \"$argv[1]\"\n"
         "end\n"
         "complete -c stillframe -n '__stillframe_is' -f -a '" PROGRAM_OPTIONS "'\n"
         "complete -c stillframe -n '__stillframe_is --generate' -f -a '" GENERATED_KINDS "'");
    EACH_COMMAND (command) {
        printf("complete -c stillframe -n '__stillframe_is' -f -a %s", command->name);
        print_fish_description(command->summary);
        EACH_OPTION (option, command) {
            printf("complete -c stillframe -n '__stillframe_is %s' -l %s%s", command->name,
                   option->name,
                   !option->value       ? ""
                   : takes_path(option) ? " -r"
                                        : " -x");
            print_fish_description(option->help);
        }
    }
}
