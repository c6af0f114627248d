/* Looks near a mistyped path for the run that was meant. */
#include "volume/directory/misnamed.h"

#include "base/suggest.h"
#include "volume/directory/path.h"

#include <dirent.h>
#include <sys/stat.h>

/* A hint is not worth reading a huge directory for. */
enum { MAX_ENTRIES = 10000, MAX_RUNS_TRIED = 100, MAX_FILES_TRIED = 100 };

static bool is_directory(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0 && S_ISDIR(about.st_mode);
}

static bool is_run(const char *path)
{
    DIR *stream = opendir(path);
    bool found = false;
    const struct dirent *entry;
    for (size_t i = 0; stream && !found && i < MAX_FILES_TRIED && (entry = readdir(stream)); i++)
        found = strncmp(entry->d_name, "step-", strlen("step-")) == 0 &&
                strstr(entry->d_name, ".commit.sf");
    if (stream)
        closedir(stream);
    return found;
}

/*
 * Puts in `path` an entry of `folder`, which is "" or ends with a slash, that `fits`: the one
 * nearest to `typed`, or with NULL any.
 */
static bool find_entry(const char *folder, const char *typed, bool (*fits)(const char *),
                       char path[PATH_MAX])
{
    struct sf_suggestion best = {.typed = typed};
    DIR *stream = opendir(*folder ? folder : ".");
    bool found = false;
    const struct dirent *entry;
    for (size_t i = 0; stream && (typed ? i < MAX_ENTRIES : i < MAX_RUNS_TRIED && !found) &&
                       (entry = readdir(stream));
         i++) {
        const char *name = entry->d_name;
        struct sf_suggestion next = best;
        if (typed)
            sf_suggestion_offer(&next, name);
        bool better = !typed || (strcmp(next.nearest, name) == 0 && strcmp(typed, name) != 0);
        char candidate[PATH_MAX];
        if (!better || strspn(name, ".") == strlen(name) ||
            snprintf(candidate, PATH_MAX, "%s%s", folder, name) >= PATH_MAX || !fits(candidate))
            continue;
        memcpy(path, candidate, PATH_MAX);
        best = next;
        found = true;
    }
    if (stream)
        closedir(stream);
    return found;
}

static size_t start_of_last_part(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (size_t)(slash + 1 - path) : 0;
}

static bool find_sibling(const char *path, bool (*fits)(const char *), char found[PATH_MAX])
{
    char folder[PATH_MAX];
    size_t start = start_of_last_part(path);
    snprintf(folder, sizeof folder, "%.*s", (int)start, path);
    return find_entry(folder, path + start, fits, found);
}

/* The mistake is in the first part that is missing. */
static void suggest_spelling(char *path)
{
    for (size_t end = 0; path[end];) {
        end += strspn(path + end, "/");
        end += strcspn(path + end, "/");
        char letter = path[end], meant[PATH_MAX];
        path[end] = '\0';
        bool missing = !is_directory(path);
        bool found = missing && find_sibling(path, is_directory, meant);
        path[end] = letter;
        if (found)
            sf_error_append(" (did you mean %s%s?)", meant, path + end);
        if (missing)
            return;
    }
}

void sf_suggest_directory(const char *location)
{
    char path[PATH_MAX], folder[PATH_MAX];
    if (sf_path_expand(location, path) != SF_OK)
        return;
    size_t start = start_of_last_part(path);
    snprintf(folder, sizeof folder, "%.*s", start > 1 ? (int)start - 1 : 1, start ? path : ".");
    if (!is_directory(path) && is_run(folder))
        sf_error_append(" (did you mean %s?). A location is a whole run; choose a snapshot of it "
                        "by its step",
                        folder);
    else
        suggest_spelling(path);
}

void sf_suggest_run(const char *directory)
{
    char folder[PATH_MAX], meant[PATH_MAX];
    if (is_directory(directory) && snprintf(folder, PATH_MAX, "%s/", directory) < PATH_MAX &&
        (find_entry(folder, NULL, is_run, meant) || find_sibling(directory, is_run, meant)))
        sf_error_append(" (did you mean %s?)", meant);
}
