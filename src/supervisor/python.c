/* Recognises an interpreter's command line, and finds the installed folder _standby. */
#include "supervisor/python.h"

#include "base/util.h"

#include <libgen.h>
#include <sys/auxv.h>

static const char *file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Such as python, or /usr/bin/python3.12. */
static bool names_python(const char *path)
{
    static const char stem[] = "python";
    const char *name = file_name(path);
    if (strncmp(name, stem, strlen(stem)) != 0)
        return false;
    const char *version = name + strlen(stem);
    return version[strspn(version, "0123456789.t")] == '\0';
}

static FILE *open_on_path(const char *command)
{
    if (strchr(command, '/'))
        return access(command, X_OK) == 0 ? fopen(command, "re") : NULL;
    for (const char *at = getenv("PATH"); at; at = strchr(at, ':') ? strchr(at, ':') + 1 : NULL) {
        char path[PATH_MAX];
        int length = (int)strcspn(at, ":");
        snprintf(path, sizeof path, "%.*s%s%s", length, at, length ? "/" : "", command);
        if (access(path, X_OK) == 0)
            return fopen(path, "re");
    }
    return NULL;
}

bool sf_is_python(const char *command)
{
    if (names_python(command))
        return true;
    char text[1024] = "", *rest = text + 2;
    FILE *file = open_on_path(command);
    if (!file)
        return false;
    bool script = fread(text, 1, sizeof text - 1, file) > 2 && strncmp(text, "#!", 2) == 0;
    fclose(file);
    /* Where the interpreter's path is long, pip and uv have the shell execute it from line 2. */
    static const char by_shell[] = "#!/bin/sh\n'''exec' ";
    rest = strncmp(text, by_shell, strlen(by_shell)) == 0 ? text + strlen(by_shell) : rest;
    rest[strcspn(rest, "\n")] = '\0';
    for (const char *word; script && (word = strsep(&rest, " \t'\""));)
        if (names_python(word))
            return true;
    return false;
}

bool sf_reads_program_from_input(char *const *words)
{
    bool python = names_python(words[0]);
    const char *name = file_name(words[0]);
    if (!python && strcmp(name, "sh") != 0 && strcmp(name, "bash") != 0)
        return false;
    for (words++; *words && **words == '-' && (*words)[1]; words++) {
        /* The first of these letters ends a group of options, or takes the next word. */
        const char *letter = (*words)[1] == '-' ? NULL : strpbrk(*words, python ? "cmWX" : "cso");
        if (letter && strchr("cms", *letter))
            return *letter == 's';
        words += letter && !letter[1] && words[1];
    }
    return !*words || strcmp(*words, "-") == 0 || strcmp(*words, "/dev/stdin") == 0;
}

bool sf_find_standby_folder(char folder[PATH_MAX])
{
    /* The first is where a wheel has it, and the second where `cmake --install` does. */
    static const char *const places[] = {"_standby", "../share/stillframe/_standby"};
    /* In an editable installation, only the path that was executed leads to the package. */
    char programs[2][PATH_MAX] = {""}, path[2 * PATH_MAX];
    snprintf(programs[0], PATH_MAX, "%s",
             (const char *)getauxval(AT_EXECFN)); // NOLINT(performance-no-int-to-ptr)
    size_t count = realpath("/proc/self/exe", programs[1]) ? 2 : 1;
    for (size_t i = 0; i < count; i++) {
        const char *directory = dirname(programs[i]);
        for (size_t k = 0; k < SF_COUNT(places); k++) {
            snprintf(path, sizeof path, "%s/%s/sitecustomize.py", directory, places[k]);
            if (realpath(path, folder) && !strchr(dirname(folder), ':'))
                return true;
        }
    }
    folder[0] = '\0';
    return false;
}
