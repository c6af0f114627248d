/* Collects the names that a snapshot holds. */
#include "store/state_keys.h"

#include "base/util.h"
#include "store/manifest.h"

#include <jansson.h>

static sf_status add(struct sf_state_keys *keys, const char *name, size_t length)
{
    SF_TRY(sf_grow(&keys->digests, keys->count, &keys->capacity, sizeof *keys->digests));
    keys->digests[keys->count++] = sf_digest_of(name, length).low;
    return SF_OK;
}

/* An entry such as a scheduler has no tensor, and shows only in the values that Python stores. */
static sf_status add_values(struct sf_state_keys *keys, const char *values)
{
    json_t *document = json_loads(values, 0, NULL);
    json_t *state = json_object_get(document, "state");
    sf_status status = SF_OK;
    for (void *at = json_object_iter(state); at && status == SF_OK;
         at = json_object_iter_next(state, at)) {
        const char *name = json_object_iter_key(at);
        if (*name == '$')
            break;
        status = add(keys, name, strcspn(name, "/"));
    }
    json_decref(document);
    return status;
}

static sf_status add_manifest(struct sf_state_keys *keys, const struct sf_manifest *manifest)
{
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const struct sf_tensor *tensor = &manifest->tensors[i].tensor;
        SF_TRY(add(keys, tensor->name, strcspn(tensor->name, "/")));
        if (strstr(tensor->dtype, "float"))
            SF_TRY(add(keys, tensor->name, strlen(tensor->name)));
    }
    return add_values(keys, manifest->values);
}

static int digest_order(const void *a, const void *b)
{
    return SF_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

sf_status sf_state_keys_add(struct sf_state_keys *keys, struct sf_volume *volume,
                            const struct sf_commit *commit)
{
    const struct sf_manifest_link *link = commit->manifests;
    struct sf_manifest manifest;
    size_t size, count = 0;
    sf_status status = sf_manifest_read(volume, &link->name, &link->digest, &manifest, &size);
    if (status == SF_OK)
        status = add_manifest(keys, &manifest);
    sf_manifest_free(&manifest);
    sf_sort(keys->digests, keys->count, sizeof *keys->digests, digest_order);
    for (size_t i = 0; i < keys->count; i++)
        if (count == 0 || keys->digests[i] != keys->digests[count - 1])
            keys->digests[count++] = keys->digests[i];
    keys->count = count;
    return status == SF_DAMAGED || status == SF_NOT_FOUND ? SF_OK : status;
}
