/*
 * What a snapshot holds for a transformers or PEFT model beside its tensors: its files, and a plan
 * of its weights. See "Pretrained models" in docs/reference/format.md.
 */
#pragma once

#include "base/util.h"
#include "safetensors/wholes.h"

#define SF_PRETRAINED_RECORD "pretrained"
#define SF_CONFIG_FILE "config.json"
#define SF_TOKENIZER_FILE "tokenizer_config.json"
#define SF_MODEL_STEM "model"
#define SF_ADAPTER_STEM "adapter_model"
#define SF_WEIGHTS_ENDING ".safetensors"
#define SF_INDEX_ENDING ".safetensors.index.json"
#define SF_MAX_MODEL_FILE_BYTES (256 * SF_MIB)
enum { SF_MAX_MODEL_FILES = 1024 };

/* The other fields are borrowed from the record. */
struct sf_pretrained {
    json_t *record;     /* NULL if the snapshot has no such model under the key */
    const char *key;    /* the entry of the state that holds it */
    const char *prefix; /* of its tensors' names, if it is a submodule there */
    const char *stem;   /* of its weights' file, if it has no plan */
    const json_t *plan; /* the number of the tensor that holds that, or NULL */
    json_t *files;      /* by name, the number of the tensor that holds each; or NULL */
};

/* Whether the snapshot describes any such model. */
bool sf_has_pretrained(sf_reader *reader);

/* Finds the one that `key` names, or with no key the snapshot's own. Free after a failure too. */
sf_status sf_pretrained_find(sf_reader *reader, const char *key, struct sf_pretrained *model);
void sf_pretrained_free(struct sf_pretrained *model);

/* Marks what the models among `wholes` keep from that dtype, and fails if one does not say. */
sf_status sf_pretrained_keep_float32(sf_reader *reader, const struct sf_dtype *dtype,
                                     struct sf_wholes *wholes);

/* Reads a file or the plan. The caller frees `bytes`, which end with an extra zero. */
sf_status sf_pretrained_read(sf_reader *reader, const json_t *number, char **bytes, size_t *size);

/* Whether it is relative, short and shallow, and has no part that is empty or starts with a dot. */
bool sf_is_model_file_name(const char *name);
