/*
 * A model's folder, which at any moment loads as the old model, as the new one, or not at all.
 *
 * All files are drafted first. Then the old weights go, the new files get their names, and last
 * come those by which a loader finds the weights: STEM.safetensors, or the index of its shards.
 */
#pragma once

#include "safetensors/output.h"

#include <jansson.h>

enum { SF_MAX_FOLDER_FILES = 4096 };

struct sf_folder {
    char *path;
    int fd;
    struct sf_output **drafts;
    size_t draft_count, capacity;
    json_t *names;   /* of the drafts, in their order, and whether each leads to weights */
    json_t *stems;   /* of the weights that are replaced */
    json_t *configs; /* the bytes of the drafts that say which model this is, by name */
};

/* Makes it if it is not there. Close it after a failure too. */
sf_status sf_folder_open(struct sf_folder *folder, const char *typed);

/* Says that the weights of that stem, such as "model", are replaced, in any number of shards. */
sf_status sf_folder_claim(struct sf_folder *folder, const char *stem);

/* Gives a draft's path, and an output to open there, which the folder will publish and close. */
sf_status sf_folder_add(struct sf_folder *folder, const char *name, bool leads_to_weights,
                        char path[PATH_MAX], struct sf_output **output);

sf_status sf_folder_write(struct sf_folder *folder, const char *name, bool leads_to_weights,
                          const char *bytes, size_t size);

/* Refuses if a file that is neither drafted nor claimed would change what is loaded. */
sf_status sf_folder_check_others(const struct sf_folder *folder);

sf_status sf_folder_publish(struct sf_folder *folder);
void sf_folder_close(struct sf_folder *folder);
