/* Flattens every rank's state into paths, each with its tensors or its plain values. */
#include "cli/diff.h"

#include <math.h>

#define PYTHON_START "{\"stillframe\":1,"
#define COMPILE_PREFIX "_orig_mod."
#define DDP_PREFIX "module."
#define MAX_LISTED_BYTES SF_GIB
enum { MAX_PATH_BYTES = 8192 };

struct walk {
    struct side *side;
    const char *key;
    uint32_t rank;
    const struct sf_contents *contents;
    struct sf_fingerprint *fingerprints;
    uint64_t listed_bytes;
    size_t length;
    char path[MAX_PATH_BYTES + sizeof "#18446744073709551615"];
};

static sf_status malformed(const struct walk *walk)
{
    return sf_fail(SF_DAMAGED, "the values of %s are malformed. Run `stillframe verify`",
                   walk->side->location);
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_under_key(const struct walk *walk)
{
    return !*walk->key ||
           (starts_with(walk->path, walk->key) && strchr("/", walk->path[strlen(walk->key)]));
}

struct entry *find_path(const struct side *side, const char *path)
{
    const json_t *number = json_object_get(side->numbers, path);
    return number ? &side->entries[json_integer_value(number)] : NULL;
}

/* The keys 0 and "0" read alike, so a rank's second use of a path gets a number. */
static sf_status find_entry(struct walk *walk, struct entry **found)
{
    struct side *side = walk->side;
    for (size_t use = 2; (*found = find_path(side, walk->path)); use++) {
        if ((*found)->holdings[(*found)->count - 1].rank != walk->rank)
            return SF_OK;
        walk->listed_bytes += sizeof **found + walk->length;
        sprintf(walk->path + walk->length, "#%zu", use);
    }
    walk->listed_bytes += sizeof **found + walk->length;
    if (walk->listed_bytes > MAX_LISTED_BYTES)
        return sf_fail(SF_UNSUPPORTED,
                       "the names in %s pass the limit of 1 GiB. Compare parts "
                       "with --key",
                       side->location);
    SF_TRY(sf_grow(&side->entries, side->count, &side->capacity, sizeof **found));
    *found = &side->entries[side->count++];
    **found = (struct entry){0};
    SF_CHECK_MEMORY(json_object_set_new_nocheck(side->numbers, walk->path,
                                                json_integer((json_int_t)side->count - 1)) == 0);
    return sf_copy_text(walk->path, &(*found)->path);
}

static sf_status hold(struct entry *entry, struct holding holding)
{
    if (entry->count == entry->capacity) {
        struct holding *more = reallocarray(entry->holdings, 2 * entry->count + 1, sizeof holding);
        SF_CHECK_MEMORY(more);
        entry->holdings = more;
        entry->capacity = 2 * entry->count + 1;
    }
    entry->holdings[entry->count++] = holding;
    json_incref(holding.value);
    return SF_OK;
}

static sf_status add_value(struct walk *walk, json_t *value)
{
    struct entry *entry;
    if (!is_under_key(walk))
        return SF_OK;
    SF_TRY(find_entry(walk, &entry));
    /* Ranks mostly agree, and then share one copy. */
    json_t *before = entry->count > 0 ? entry->holdings[entry->count - 1].value : NULL;
    return hold(entry,
                (struct holding){.rank = walk->rank,
                                 .value = before && same_value(before, value) ? before : value});
}

/* Several rows are the shards of one tensor. */
static sf_status add_rows(struct walk *walk, uint64_t first, uint64_t count)
{
    const struct sf_contents *contents = walk->contents;
    struct entry *entry;
    if (first > contents->tensor_count || count > contents->tensor_count - first)
        return malformed(walk);
    if (count == 0 || !is_under_key(walk))
        return SF_OK;
    walk->listed_bytes += (count - 1) * sizeof(struct holding);
    if (walk->listed_bytes > MAX_LISTED_BYTES)
        return malformed(walk);
    SF_TRY(find_entry(walk, &entry));
    for (uint64_t row = first; row < first + count; row++) {
        const struct sf_stored_tensor *stored = &contents->tensors[row];
        bool fills =
            stored->span_bytes > 0 && stored->span_bytes == contents->buffer_bytes[stored->buffer];
        SF_TRY(hold(entry, (struct holding){.rank = walk->rank,
                                            .stored = stored,
                                            .content = walk->fingerprints[row].content,
                                            .fills_buffer = fills}));
    }
    return SF_OK;
}

/* A number that lay on a GPU is stored in a row, and is compared as any other. */
static sf_status add_number(struct walk *walk, uint64_t row)
{
    union {
        float real;
        int32_t integer;
    } number;
    if (row >= walk->contents->tensor_count ||
        walk->contents->tensors[row].span_bytes != sizeof number)
        return malformed(walk);
    if (!is_under_key(walk))
        return SF_OK;
    const struct sf_stored_tensor *stored = &walk->contents->tensors[row];
    struct sf_target target = {stored->buffer, stored->offset_bytes, sizeof number, &number,
                               SF_HOST};
    SF_TRY(sf_reader_rank_read(walk->side->reader, walk->rank, &target, 1));
    bool is_real = strcmp(stored->tensor.dtype, "float32") == 0;
    if (is_real && !isfinite(number.real))
        return add_rows(walk, row, 1);
    json_t *value = is_real ? json_real((double)number.real) : json_integer(number.integer);
    sf_status status = value ? add_value(walk, value) : sf_fail_memory();
    json_decref(value);
    return status;
}

/* ---- Python's tree: see "Values" in docs/reference/format.md ---- */

/* Makes the path that of a child of the one that is `parent` long, less torch.compile's prefix. */
static sf_status enter(struct walk *walk, size_t parent, const char *name)
{
    if (parent + 1 + strlen(name) > MAX_PATH_BYTES)
        return sf_fail(SF_UNSUPPORTED, "a path under \"%.200s\" in %s is longer than %d bytes",
                       walk->path, walk->side->location, MAX_PATH_BYTES);
    char *start = walk->path + parent, *end = start;
    if (parent > 0)
        *end++ = '/';
    for (const char *at = name; *at;)
        if ((at == name || at[-1] == '.') && starts_with(at, COMPILE_PREFIX))
            at += strlen(COMPILE_PREFIX);
        else
            *end++ = *at++;
    *end = '\0';
    walk->length = (size_t)(end - walk->path);
    return SF_OK;
}

/* A key that is not a string reads as JSON. `skip` letters of one that is are left out. */
static sf_status enter_key(struct walk *walk, size_t parent, const json_t *key, size_t skip)
{
    if (json_is_string(key))
        return enter(walk, parent, json_string_value(key) + skip);
    char *text = key ? json_dumps(key, JSON_COMPACT | JSON_ENCODE_ANY) : NULL;
    sf_status status = text ? enter(walk, parent, text) : malformed(walk);
    free(text);
    return status;
}

static bool is_in_ddp(const char *key)
{
    return key && starts_with(key + (starts_with(key, COMPILE_PREFIX) ? strlen(COMPILE_PREFIX) : 0),
                              DDP_PREFIX);
}

static size_t ddp_prefix_of(const char *key)
{
    return (size_t)(strstr(key, DDP_PREFIX) - key) + strlen(DDP_PREFIX);
}

static sf_status visit_rows(struct walk *walk, const json_t *node, uint64_t row)
{
    const json_t *keys = json_object_get(node, "keys"), *inner = json_object_get(node, "inner");
    size_t parent = walk->length;
    bool wrapped = true;
    for (size_t i = 0; i < json_array_size(keys); i++)
        wrapped &= is_in_ddp(json_string_value(json_array_get(keys, i)));
    for (size_t i = 0; i < json_array_size(keys); i++) {
        const json_t *key = json_array_get(keys, i);
        SF_TRY(enter_key(walk, parent, key, wrapped ? ddp_prefix_of(json_string_value(key)) : 0));
        size_t outer = walk->length;
        for (size_t j = 0; j < (inner ? json_array_size(inner) : 1); j++) {
            if (inner)
                SF_TRY(enter_key(walk, outer, json_array_get(inner, j), 0));
            SF_TRY(add_rows(walk, row++, 1));
        }
    }
    return SF_OK;
}

static bool is_one_of(const char *tag, const char *tags)
{
    const char *found = *tag == '$' ? strstr(tags, tag) : NULL;
    return found && found[strlen(tag)] == ' ';
}

/* A list of numbers, such as a generator's state, is one value and not hundreds. */
static bool has_children(const json_t *node)
{
    for (size_t i = 0; i < json_array_size(node); i++)
        if (json_is_object(json_array_get(node, i)) || json_is_array(json_array_get(node, i)))
            return true;
    return json_object_size(node) > 0;
}

/* Jansson has bounded the depth. */
/* NOLINTBEGIN(misc-no-recursion) */

static sf_status visit(struct walk *walk, json_t *node);

static sf_status visit_list(struct walk *walk, const json_t *list, bool of_pairs)
{
    size_t parent = walk->length;
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *item = json_array_get(list, i);
        struct sf_short_text index;
        snprintf(index.text, sizeof index.text, "%zu", i);
        SF_TRY(of_pairs ? enter_key(walk, parent, json_array_get(item, 0), 0)
                        : enter(walk, parent, index.text));
        SF_TRY(visit(walk, of_pairs ? json_array_get(item, 1) : item));
    }
    return SF_OK;
}

static sf_status visit_dict(struct walk *walk, json_t *dict)
{
    size_t parent = walk->length;
    const char *key;
    json_t *value;
    bool wrapped = true;
    json_object_foreach (dict, key, value)
        wrapped &= is_in_ddp(key);
    json_object_foreach (dict, key, value) {
        SF_TRY(enter(walk, parent, key + (wrapped ? ddp_prefix_of(key) : 0)));
        SF_TRY(visit(walk, value));
    }
    return SF_OK;
}

static sf_status visit(struct walk *walk, json_t *node)
{
    if (!node)
        return malformed(walk);
    if (!has_children(node))
        return add_value(walk, node);
    if (json_is_array(node))
        return visit_list(walk, node, false);
    const char *tag = json_object_iter_key(json_object_iter(node));
    json_t *inside = json_object_get(node, tag);
    uint64_t row = json_is_integer(inside) ? (uint64_t)json_integer_value(inside) : UINT64_MAX;
    if (is_one_of(tag, "$tensor $array $bytes_row $bytearray_row "))
        return add_rows(walk, row, 1);
    if (is_one_of(tag, "$number "))
        return add_number(walk, row);
    if (is_one_of(tag, "$boxes "))
        return add_rows(walk, row, (uint64_t)json_integer_value(json_object_get(node, "count")));
    if (is_one_of(tag, "$tensors "))
        return visit_rows(walk, node, row);
    if (is_one_of(tag, "$dict "))
        return visit_list(walk, inside, true);
    if (is_one_of(tag, "$ordered $defaultdict $counter $tuple $deque $fields "))
        return visit(walk, inside);
    return *tag != '$' || is_one_of(tag, "$composite ") ? visit_dict(walk, node)
                                                        : add_value(walk, node);
}

/* NOLINTEND(misc-no-recursion) */

/* A C program's tensors have names, and its values are one text. */
static sf_status visit_names(struct walk *walk)
{
    const struct sf_contents *contents = walk->contents;
    for (size_t row = 0; row < contents->tensor_count; row++) {
        SF_TRY(enter(walk, 0, contents->tensors[row].tensor.name));
        SF_TRY(add_rows(walk, row, 1));
    }
    if (!contents->values || !*contents->values)
        return SF_OK;
    SF_TRY(enter(walk, 0, "values"));
    json_t *text = json_string_nocheck(contents->values);
    sf_status status = text ? add_value(walk, text) : sf_fail_memory();
    json_decref(text);
    return status;
}

static sf_status visit_rank(struct walk *walk)
{
    const char *values = walk->contents->values;
    SF_TRY(sf_reader_rank_fingerprints(walk->side->reader, walk->rank, walk->fingerprints));
    if (!values || !starts_with(values, PYTHON_START))
        return visit_names(walk);
    json_t *document = json_loads(values, JSON_ALLOW_NUL, NULL);
    walk->path[walk->length = 0] = '\0';
    sf_status status = visit(walk, json_object_get(document, "state"));
    json_decref(document);
    return status;
}

sf_status list_entries(struct side *side, const char *key)
{
    struct walk walk = {.side = side, .key = key};
    SF_CHECK_MEMORY(side->numbers = json_object());
    for (; walk.rank < sf_reader_contents(side->reader)->info->ranks; walk.rank++) {
        SF_TRY(sf_reader_rank_contents(side->reader, walk.rank, &walk.contents));
        walk.fingerprints = sf_allocate(walk.contents->tensor_count, sizeof *walk.fingerprints);
        SF_CHECK_MEMORY(walk.fingerprints);
        sf_status status = visit_rank(&walk);
        free(walk.fingerprints);
        SF_TRY(status);
    }
    return SF_OK;
}

void close_side(struct side *side)
{
    for (size_t i = 0; i < side->count; i++) {
        for (size_t j = 0; j < side->entries[i].count; j++)
            json_decref(side->entries[i].holdings[j].value);
        free(side->entries[i].holdings);
        free(side->entries[i].path);
    }
    free(side->entries);
    json_decref(side->numbers);
    free(side->window);
    sf_reader_close(side->reader);
}
