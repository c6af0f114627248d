/* Gathers the runs that a search finds, and walks folders within the limits. */
#include "volume/runs.h"

#include "base/log.h"
#include "base/util.h"
#include "volume/directory/directory.h"

static sf_status add(struct sf_run_search *search, const char *name, size_t length, uint64_t bytes,
                     const char *problem)
{
    SF_TRY(sf_grow(&search->runs, search->count, &search->capacity, sizeof *search->runs));
    struct sf_found_run *run = &search->runs[search->count];
    *run = (struct sf_found_run){.name = strndup(name, length), .bytes = bytes};
    SF_CHECK_MEMORY(run->name);
    search->count++;
    return sf_copy_text(problem, &run->problem);
}

sf_status sf_runs_add_below(struct sf_run_search *search, const char *folder, const char *path,
                            uint64_t bytes)
{
    size_t length = strlen(folder);
    if (length > 0 && (strncmp(path, folder, length) != 0 || path[length] != '/'))
        return SF_OK;
    const char *name = path + length + (length > 0);
    if (search->count == 0 || strcmp(search->runs[search->count - 1].name, name) != 0)
        return add(search, name, strlen(name), bytes, NULL);
    search->runs[search->count - 1].bytes += bytes;
    return SF_OK;
}

/* So run9 comes before run10. */
static int run_order(const void *a, const void *b)
{
    return strverscmp(((const struct sf_found_run *)a)->name,
                      ((const struct sf_found_run *)b)->name);
}

void sf_runs_merge(struct sf_run_search *search)
{
    sf_sort(search->runs, search->count, sizeof *search->runs, run_order);
    size_t count = 0;
    for (size_t i = 0; i < search->count; i++) {
        struct sf_found_run run = search->runs[i];
        if (count == 0 || run_order(&search->runs[count - 1], &run) != 0) {
            search->runs[count++] = run;
            continue;
        }
        search->runs[count - 1].bytes += run.bytes;
        free(run.name);
        free(run.problem);
    }
    search->count = count;
}

void sf_runs_free(struct sf_run_search *search)
{
    for (size_t i = 0; i < search->count; i++) {
        free(search->runs[i].name);
        free(search->runs[i].problem);
    }
    free(search->runs);
}

/* ---- Walking ---- */

static sf_status count_entry(struct sf_run_search *search)
{
    return ++search->entry_count <= SF_MAX_FOLDER_ENTRIES
               ? SF_OK
               : sf_fail(SF_CANCELLED, "it has too many files");
}

static sf_status queue(struct sf_run_search *search, char *path)
{
    sf_status status = path ? sf_grow(&search->folders, search->folder_count,
                                      &search->folder_capacity, sizeof path)
                            : sf_fail_memory();
    if (status == SF_OK)
        search->folders[search->folder_count++] = path;
    else
        free(path);
    return status;
}

sf_status sf_runs_note_folder(struct sf_run_search *search, const char *name)
{
    SF_TRY(count_entry(search));
    /* Hidden folders hold other programs' files, or a file server's old copies of the runs. */
    if (!*name || *name == '.' || strcmp(name, "lost+found") == 0)
        return SF_OK;
    size_t depth = 0;
    for (const char *at = search->folder; *at; at++)
        depth += *at == '/';
    search->too_deep |= depth == SF_MAX_FOLDER_DEPTH;
    search->too_wide |= search->folder_count > SF_MAX_FOLDERS;
    return depth == SF_MAX_FOLDER_DEPTH || search->too_wide
               ? SF_OK
               : queue(search, sf_join(search->folder, name, "/"));
}

sf_status sf_runs_note_file(struct sf_run_search *search, const char *name, uint64_t bytes)
{
    char segment[SF_SEGMENT_NAME_BYTES];
    if ((sf_segment_of_file(name, true, segment) || sf_segment_of_file(name, false, segment)) &&
        search->is_of_run(segment)) {
        search->is_run = true;
        search->bytes += bytes;
    }
    return count_entry(search);
}

/* One folder that cannot be listed does not hide the rest. */
static sf_status conclude_folder(struct sf_run_search *search, sf_status status)
{
    size_t length = strlen(search->folder);
    if (length == 0 || status == SF_CANCELLED || status == SF_UNREACHABLE || status == SF_NO_MEMORY)
        return status;
    if (status == SF_NOT_FOUND || (status == SF_OK && !search->is_run))
        return SF_OK;
    return add(search, search->folder, length - 1, search->bytes,
               status == SF_OK ? NULL : sf_error_message());
}

sf_status sf_runs_walk(struct sf_run_search *search,
                       sf_status (*read)(void *context, const char *folder,
                                         struct sf_run_search *search),
                       void *context)
{
    sf_status status = queue(search, strdup(""));
    for (size_t i = 0; status == SF_OK && i < search->folder_count; i++) {
        search->folder = search->folders[i];
        search->is_run = false;
        search->bytes = 0;
        status = conclude_folder(search, read(context, search->folder, search));
    }
    if (search->too_deep)
        sf_warn("folders over %d levels down were not searched for runs. Name one that is nearer",
                SF_MAX_FOLDER_DEPTH);
    if (search->too_wide || status == SF_CANCELLED)
        sf_warn(
            "the search for runs stopped at %d %s, so some may be missing. Name a smaller folder",
            search->too_wide ? SF_MAX_FOLDERS : SF_MAX_FOLDER_ENTRIES,
            search->too_wide ? "folders" : "files");
    while (search->folder_count > 0)
        free(search->folders[--search->folder_count]);
    free(search->folders);
    *search = (struct sf_run_search){.is_of_run = search->is_of_run,
                                     .runs = search->runs,
                                     .count = search->count,
                                     .capacity = search->capacity,
                                     .incomplete = search->incomplete || search->too_deep ||
                                                   search->too_wide || status == SF_CANCELLED};
    return status == SF_CANCELLED ? SF_OK : status;
}
