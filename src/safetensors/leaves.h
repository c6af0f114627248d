/* Names one rank's tensors as a state_dict would, from its stored tree or a C program's names. */
#pragma once

#include "base/error.h"

#include <jansson.h>

#define SF_DEFAULT_KEY "model"

/* In the values of an imported snapshot: {"metadata": null, or a list of pairs}. */
#define SF_IMPORT_RECORD "safetensors"

struct sf_leaf {
    char *name;
    const struct sf_stored_tensor *stored; /* NULL for what is not a plain tensor */
    bool composite; /* with no `stored`: a sparse or quantised tensor, and not a plain value */
    bool follows;   /* another shard of the same tensor as the leaf before */
};

struct sf_leaves {
    struct sf_leaf *items;
    size_t count, capacity;
    bool found;       /* whether the state has the key */
    json_t *beside;   /* its keys are the entries that were passed over on the way there */
    json_t *imported; /* the record of an import, or NULL */
    bool unwrapped;   /* whether names lost a prefix of torch.compile or DDP */
};

/* The values that Python stored; NULL if they are a C program's, or malformed. */
json_t *sf_document_of(const struct sf_contents *contents);

/* `key` is a path such as "optim/state", or "" for all. Free the leaves after a failure too. */
sf_status sf_leaves_list(const struct sf_contents *contents, const char *key,
                         struct sf_leaves *leaves);
void sf_leaves_free(struct sf_leaves *leaves);
