/* The files of an import, mapped and checked: one file, or the shards that an index names. */
#pragma once

#include "safetensors/header.h"

#include <sys/stat.h>

struct sf_input_file {
    char *path;
    int fd;
    struct stat facts; /* when it was opened */
    uint8_t *bytes;    /* NULL if it is empty */
    struct sf_header header;
};

struct sf_input {
    struct sf_input_file index; /* only while it is being parsed */
    struct sf_input_file *files;
    size_t file_count, capacity;
    struct sf_input_file *others; /* of a model's folder: its config, its tokenizer and so on */
    size_t other_count, other_capacity;
    size_t folder_length; /* what comes before a file's name in their paths */
    char *stem;           /* of the weights' file, such as "model"; NULL unless there are others */
    size_t tensor_count;
    uint64_t bytes;   /* of all tensors */
    json_t *metadata; /* of all files, or NULL if none has any */
};

/* `path` is a safetensors file, an index, or their folder. Close the input after a failure too. */
sf_status sf_input_open(const char *path, struct sf_input *input);

/* Gives back the memory that reading has taken. Other threads may go on reading meanwhile. */
void sf_input_release_pages(const struct sf_input *input);

/* The path of the file that is mapped there, or NULL. If it was cut short, reads get SIGBUS. */
const char *sf_input_path_at(const struct sf_input *input, const void *address);

sf_status sf_input_check_unchanged(const struct sf_input *input);
void sf_input_close(struct sf_input *input);
