/* Tensors' names, as JSON and people need them. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

bool sf_is_utf8(const char *text);

/*
 * Whether NAME: TENSOR in a file's metadata means that they are tied. Only for a name like a
 * submodule's, since a plain word such as "format" may have a tensor's name as its value by chance.
 */
bool sf_may_name_tie(const char *name);

struct sf_names_text {
    char text[3072];
};

/* The first keys of an object, with their values that are text: "a, b (why) and 7 more". */
struct sf_names_text sf_format_names(json_t *names);
