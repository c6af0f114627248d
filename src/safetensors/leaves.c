/* Walks the tree that Python stored, and gives each tensor its dotted name. */
#include "safetensors/leaves.h"

#include "base/util.h"
#include "safetensors/header.h"

#define PYTHON_START "{\"stillframe\":1,"
#define COMPILE_PREFIX "_orig_mod."
#define DDP_PREFIX "module."
enum { MAX_NAME_BYTES = 8192 };

struct walk {
    const struct sf_contents *contents;
    struct sf_leaves *leaves;
    const char *key;
    size_t listed_bytes;
    size_t length;
    char name[MAX_NAME_BYTES + 1];
};

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static sf_status malformed(void)
{
    return sf_fail(SF_DAMAGED, "its values are malformed");
}

static sf_status count_name(struct walk *walk, size_t length)
{
    walk->listed_bytes += length + sizeof(struct sf_leaf);
    return walk->listed_bytes <= SF_MAX_HEADER_BYTES
               ? SF_OK
               : sf_fail(SF_UNSUPPORTED, "its names pass the limit of 100 MB. Export parts of it "
                                         "with --key");
}

static sf_status add_leaf(struct walk *walk, const char *name, struct sf_leaf leaf)
{
    struct sf_leaves *leaves = walk->leaves;
    SF_TRY(count_name(walk, strlen(name)));
    SF_TRY(sf_grow(&leaves->items, leaves->count, &leaves->capacity, sizeof leaf));
    SF_TRY(sf_copy_text(name, &leaf.name));
    leaves->items[leaves->count++] = leaf;
    return SF_OK;
}

/* Notes an entry that is not under the key. `rest` is what is left of the key at this depth. */
static sf_status pass_over(struct walk *walk, const char *rest, const char *entry, size_t length)
{
    char path[MAX_NAME_BYTES];
    snprintf(path, sizeof path, "%.*s%.*s", (int)(rest - walk->key), walk->key, (int)length, entry);
    SF_TRY(count_name(walk, strlen(path)));
    return json_object_set_new_nocheck(walk->leaves->beside, path, json_null()) == 0
               ? SF_OK
               : sf_fail_memory();
}

/* ---- Python's tree: see "Values" in docs/reference/format.md ---- */

/* A value in the tree. With `keys` and no `json`, a dict of consecutive tensors. */
struct node {
    json_t *json;
    const json_t *keys, *inner;
    uint64_t row; /* of the first tensor; with neither `json` nor `keys`, this is that tensor */
};

static const char *tag_of(json_t *json)
{
    const char *key = json_object_iter_key(json_object_iter(json));
    return key && *key == '$' ? key : "";
}

static bool is_one_of(const char *tag, const char *first, const char *second, const char *third)
{
    return strcmp(tag, first) == 0 || strcmp(tag, second) == 0 || strcmp(tag, third) == 0;
}

/* Jansson has bounded the depth of all that follows. */
/* NOLINTBEGIN(misc-no-recursion) */

static bool holds_tensors(json_t *json)
{
    if (is_one_of(tag_of(json), "$tensor", "$array", "$tensors") || json_object_get(json, "$boxes"))
        return true;
    for (size_t i = 0; i < json_array_size(json); i++)
        if (holds_tensors(json_array_get(json, i)))
            return true;
    const char *key;
    json_t *value;
    json_object_foreach (json, key, value)
        if (holds_tensors(value))
            return true;
    return false;
}

/* `rest` is what is left of the key, or NULL under it. */
static sf_status visit(struct walk *walk, struct node node, const char *rest);

static sf_status visit_entry(struct walk *walk, const char *entry, struct node node,
                             const char *rest)
{
    size_t length = strlen(entry), before = walk->length;
    if (rest && strcmp(rest, entry) == 0) {
        walk->leaves->found = true;
        /* This is the name of what is found here, if that is no container. */
        snprintf(walk->name, sizeof walk->name, "%s", entry);
        return visit(walk, node, NULL);
    }
    if (rest)
        return starts_with(rest, entry) && rest[length] == '/'
                   ? visit(walk, node, rest + length + 1)
                   : pass_over(walk, rest, entry, length);
    if (before + 1 + length > MAX_NAME_BYTES)
        return sf_fail(SF_UNSUPPORTED,
                       "a name under \"%.200s\" is longer than %d bytes. Export other parts with "
                       "--key",
                       walk->name, MAX_NAME_BYTES);
    walk->length += (size_t)sprintf(walk->name + before, "%s%s", before > 0 ? "." : "", entry);
    sf_status status = visit(walk, node, NULL);
    walk->name[walk->length = before] = '\0';
    return status;
}

/* An enum reads as its name. Any other key that is not a string, such as an optimizer's number for
 * a parameter, reads as JSON. */
static sf_status visit_keyed(struct walk *walk, const json_t *key, struct node node,
                             const char *rest)
{
    if (!key)
        return malformed();
    if (json_object_get(key, "$enum") && json_object_get(key, "name"))
        key = json_object_get(key, "name");
    if (json_is_string(key))
        return visit_entry(walk, json_string_value(key), node, rest);
    char *text = json_dumps(key, JSON_COMPACT | JSON_ENCODE_ANY);
    sf_status status = text ? visit_entry(walk, text, node, rest) : sf_fail_memory();
    free(text);
    return status;
}

static sf_status visit_rows(struct walk *walk, struct node node, const char *rest)
{
    size_t each = node.inner ? json_array_size(node.inner) : 1;
    for (size_t i = 0; i < json_array_size(node.keys); i++)
        SF_TRY(visit_keyed(walk, json_array_get(node.keys, i),
                           (struct node){.keys = node.inner, .row = node.row + i * each}, rest));
    return SF_OK;
}

static sf_status visit_items(struct walk *walk, json_t *json, const char *rest)
{
    for (size_t i = 0; i < json_array_size(json); i++) {
        struct sf_short_text index;
        snprintf(index.text, sizeof index.text, "%zu", i);
        SF_TRY(visit_entry(walk, index.text, (struct node){.json = json_array_get(json, i)}, rest));
    }
    const char *key;
    json_t *value;
    json_object_foreach (json, key, value)
        SF_TRY(visit_entry(walk, key, (struct node){.json = value}, rest));
    return SF_OK;
}

static sf_status visit_pairs(struct walk *walk, const json_t *pairs, const char *rest)
{
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i);
        if (json_array_size(pair) != 2)
            return malformed();
        SF_TRY(visit_keyed(walk, json_array_get(pair, 0),
                           (struct node){.json = json_array_get(pair, 1)}, rest));
    }
    return SF_OK;
}

static sf_status add_boxes(struct walk *walk, const json_t *first, const json_t *count)
{
    uint64_t row = (uint64_t)json_integer_value(first), rows = (uint64_t)json_integer_value(count);
    if (!json_is_integer(first) || row >= walk->contents->tensor_count || rows == 0 ||
        rows > walk->contents->tensor_count - row)
        return malformed();
    for (uint64_t i = 0; i < rows; i++) {
        const struct sf_stored_tensor *stored = &walk->contents->tensors[row + i];
        if (rows > 1 && !stored->tensor.global_shape)
            return malformed();
        SF_TRY(add_leaf(walk, walk->name, (struct sf_leaf){.stored = stored, .follows = i > 0}));
    }
    return SF_OK;
}

static sf_status visit_tagged(struct walk *walk, json_t *json, const char *tag, const char *rest)
{
    json_t *value = json_object_get(json, tag);
    if (is_one_of(tag, "$tensor", "$array", "$tensors")) {
        struct node rows = {.row = (uint64_t)json_integer_value(value)};
        bool many = strcmp(tag, "$tensors") == 0;
        if (many) {
            rows.keys = json_object_get(json, "keys");
            rows.inner = json_object_get(json, "inner");
        }
        return json_is_integer(value) && (!many || json_is_array(rows.keys))
                   ? visit(walk, rows, rest)
                   : malformed();
    }
    if (strcmp(tag, "$boxes") == 0)
        return rest ? SF_OK : add_boxes(walk, value, json_object_get(json, "count"));
    if (strcmp(tag, "$dict") == 0)
        return visit_pairs(walk, value, rest);
    if (is_one_of(tag, "$ordered", "$defaultdict", "$counter") ||
        is_one_of(tag, "$tuple", "$deque", "$fields"))
        return visit(walk, (struct node){.json = value}, rest);
    return rest ? SF_OK : add_leaf(walk, walk->name, (struct sf_leaf){.composite = true});
}

static sf_status visit(struct walk *walk, struct node node, const char *rest)
{
    if (node.keys)
        return visit_rows(walk, node, rest);
    if (!node.json && node.row >= walk->contents->tensor_count)
        return malformed();
    if (!node.json)
        return rest ? SF_OK
                    : add_leaf(walk, walk->name,
                               (struct sf_leaf){.stored = &walk->contents->tensors[node.row]});
    if (!rest && !holds_tensors(node.json))
        return add_leaf(walk, walk->name, (struct sf_leaf){0});
    const char *tag = tag_of(node.json);
    return *tag ? visit_tagged(walk, node.json, tag, rest) : visit_items(walk, node.json, rest);
}

/* NOLINTEND(misc-no-recursion) */

static bool is_pythons(const struct sf_contents *contents)
{
    return contents->values && starts_with(contents->values, PYTHON_START);
}

json_t *sf_document_of(const struct sf_contents *contents)
{
    return is_pythons(contents) ? json_loads(contents->values, JSON_ALLOW_NUL, NULL) : NULL;
}

static sf_status list_tree(struct walk *walk)
{
    json_t *document = sf_document_of(walk->contents);
    json_t *state = json_object_get(document, "state");
    walk->leaves->imported = json_incref(json_object_get(document, SF_IMPORT_RECORD));
    /* A state that is one bare tensor gets this name. */
    strcpy(walk->name, "tensor");
    sf_status status =
        state ? visit(walk, (struct node){.json = state}, *walk->key ? walk->key : NULL)
              : malformed();
    json_decref(document);
    return status;
}

/* ---- A C program's names, in which a key is what comes before a slash ---- */

static sf_status list_names(struct walk *walk)
{
    size_t length = strlen(walk->key);
    for (size_t i = 0; i < walk->contents->tensor_count; i++) {
        const struct sf_stored_tensor *stored = &walk->contents->tensors[i];
        const char *name = stored->tensor.name;
        if (length > 0 && !(starts_with(name, walk->key) && strchr("/", name[length]))) {
            SF_TRY(pass_over(walk, walk->key, name, strcspn(name, "/")));
            continue;
        }
        walk->leaves->found = true;
        SF_TRY(add_leaf(walk, length > 0 && name[length] ? name + length + 1 : name,
                        (struct sf_leaf){.stored = stored}));
    }
    const char *values = walk->contents->values;
    return length == 0 && values && *values ? add_leaf(walk, "values", (struct sf_leaf){0}) : SF_OK;
}

/* ---- Wrappers' prefixes ---- */

static void cut(struct sf_leaves *leaves, char *at, size_t length)
{
    memmove(at, at + length, strlen(at + length) + 1);
    leaves->unwrapped = true;
}

static bool is_in_ddp(const struct sf_leaves *leaves)
{
    for (size_t i = 0; i < leaves->count; i++)
        if (!starts_with(leaves->items[i].name, DDP_PREFIX))
            return false;
    return true;
}

/* torch.compile may wrap any submodule. A "module" that has siblings is the model's own. */
static void unwrap(struct sf_leaves *leaves)
{
    for (size_t i = 0; i < leaves->count; i++) {
        char *name = leaves->items[i].name;
        for (char *at = name; (at = strstr(at, COMPILE_PREFIX));)
            if (at == name || at[-1] == '.')
                cut(leaves, at, strlen(COMPILE_PREFIX));
            else
                at++;
    }
    if (is_in_ddp(leaves))
        for (size_t i = 0; i < leaves->count; i++)
            cut(leaves, leaves->items[i].name, strlen(DDP_PREFIX));
}

sf_status sf_leaves_list(const struct sf_contents *contents, const char *key,
                         struct sf_leaves *leaves)
{
    *leaves = (struct sf_leaves){.found = !*key, .beside = json_object()};
    struct walk walk = {.contents = contents, .leaves = leaves, .key = key};
    SF_TRY(is_pythons(contents) ? list_tree(&walk) : list_names(&walk));
    /* What was imported goes out as it came in. */
    if (!leaves->imported)
        unwrap(leaves);
    return SF_OK;
}

void sf_leaves_free(struct sf_leaves *leaves)
{
    for (size_t i = 0; i < leaves->count; i++)
        free(leaves->items[i].name);
    free(leaves->items);
    json_decref(leaves->beside);
    json_decref(leaves->imported);
    *leaves = (struct sf_leaves){0};
}
