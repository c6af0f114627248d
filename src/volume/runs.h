/* Finds the runs below a location that is no run itself. It only reads. */
#pragma once

#include "volume/volume.h"

enum { SF_MAX_FOLDER_DEPTH = 8, SF_MAX_FOLDERS = 20000, SF_MAX_FOLDER_ENTRIES = 1 << 22 };

struct sf_found_run {
    char *name;     /* its path below the location */
    char *problem;  /* if it is a folder that cannot be listed; else NULL */
    uint64_t bytes; /* of its files, with all their copies */
};

/* Start with {.is_of_run = ...}, and free it after a failure too. */
struct sf_run_search {
    bool (*is_of_run)(const char *segment);
    struct sf_found_run *runs;
    size_t count, capacity;
    bool incomplete; /* it has warned of a limit, or of an absent member */

    /* For sf_runs_walk(): the folders that it has come upon, and the one that it is reading. */
    char **folders;
    size_t folder_count, folder_capacity, entry_count;
    const char *folder;
    bool too_deep, too_wide, is_run;
    uint64_t bytes;
};

/* Sorts them by name. It finds the kind of location in the table in kinds.c. */
sf_status sf_runs_find(const char *location, struct sf_run_search *search);
void sf_runs_free(struct sf_run_search *search);

/* The location of a run that was found; malloc'd, or NULL. */
char *sf_runs_location(const char *location, const char *name);

/* ---- For each kind of volume ---- */

/* Takes a run that is named from the top, if it lies below `folder`, which may be "". */
sf_status sf_runs_add_below(struct sf_run_search *search, const char *folder, const char *path,
                            uint64_t bytes);

/* Sorts the runs, and makes one of those that have the same name. */
void sf_runs_merge(struct sf_run_search *search);

/* Has `read` go through one folder after another. Their paths are "", or end with a slash. */
sf_status sf_runs_walk(struct sf_run_search *search,
                       sf_status (*read)(void *context, const char *folder,
                                         struct sf_run_search *search),
                       void *context);

/* `read` calls one of these for each entry, and returns any failure. */
sf_status sf_runs_note_folder(struct sf_run_search *search, const char *name);
sf_status sf_runs_note_file(struct sf_run_search *search, const char *name, uint64_t bytes);
